"""Records a single env."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from relive.integrations import Recordable
from relive.integrations.gymnasium.copies import snapshot
from relive.integrations.gymnasium.host import AutoresetMode, gym
from relive.integrations.gymnasium.recording import Recording, as_next, from_info


class RecordedEnv(Recording, gym.Wrapper[Any, Any, Any, Any]):
    """What `record` returns for an `Env`."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        buffer: Recordable,
        step_info: Iterable[str] = (),
        obs_info: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        self._start(buffer, (env.observation_space, env.action_space), step_info, obs_info)
        self._autoreset = _autoreset_wrapper(env)

    @property
    def spec(self) -> gym.envs.registration.EnvSpec | None:  # type: ignore[override]
        """The wrapped env's spec. `gym.make` couldn't rebuild this wrapper without its buffer."""
        return self.env.spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._begin_call()
        obs, info = self.env.reset(seed=seed, options=options)
        self._writer.end_episode()
        self._observe(obs, info)
        self._running, self._has_gap = True, False
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        taken, extras = self._begin_step(action)
        before, only_resets = self._obs, self._next_step_only_resets()
        self._begin_call()
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._observe(obs, info)
        self._running = not (terminated or truncated)
        if only_resets:
            self._writer.end_episode()  # a wrapper may have hidden the flags
        else:
            if self._step_keys or self._obs_keys:
                extras |= as_next(self._obs_extras)
                extras |= {key: from_info(info, key) for key in self._step_keys}
            self._writer.add(before, taken, reward, self._obs, terminated, truncated, **extras)
        self._has_gap = False
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self._writer.close()
        self.env.close()

    def _observe(self, obs: Any, info: dict[str, Any]) -> None:
        self._obs = self._copy.of_space(self._obs_fields, obs)
        if self._obs_keys:
            self._obs_extras = {key: snapshot(from_info(info, key)) for key in self._obs_keys}

    def _next_step_only_resets(self) -> bool:
        if self._autoreset is not None and self._autoreset.autoreset:
            return True
        if self._running:
            return False
        # Not from the metadata: a vector env may write its mode into a dict that all envs share.
        mode = getattr(self.env.unwrapped, "autoreset_mode", None)
        return mode in (AutoresetMode.NEXT_STEP, AutoresetMode.NEXT_STEP.value)


def _autoreset_wrapper(env: gym.Env[Any, Any]) -> gym.wrappers.Autoreset[Any, Any] | None:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return env
        env = env.env
    return None
