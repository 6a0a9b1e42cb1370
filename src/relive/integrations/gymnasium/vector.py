"""Records a vector env."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from relive import SchemaError
from relive._util.casting import Array
from relive._util.nests import leaves
from relive.integrations import Recordable
from relive.integrations._internal import try_add_where
from relive.integrations.gymnasium import resets
from relive.integrations.gymnasium.host import AutoresetMode, VectorEnv, VectorWrapper, gym
from relive.integrations.gymnasium.recording import AFTER_FAILURE, Recording, as_next
from relive.integrations.gymnasium.rows import as_mask, episodes_go_on, pick_rows, with_final_obs
from relive.integrations.gymnasium.vector_info import merge, read_columns


class RecordedVectorEnv(Recording, VectorWrapper):
    """What `record` returns for a `VectorEnv`. Env i writes to stream i."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        buffer: Recordable,
        step_info: Iterable[str] = (),
        obs_info: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise ValueError(
                "record needs every env to step together, so batch_size must equal num_envs. "
                "Otherwise call buffer.add_batch(..., streams=info['env_id']) yourself"
            )
        self._mode = resets.autoreset_mode(env)
        self._resets_in_same_step = self._mode is AutoresetMode.SAME_STEP
        self._resets_in_next_step = self._mode is AutoresetMode.NEXT_STEP
        spaces = env.single_observation_space, env.single_action_space
        self._start(buffer, spaces, step_info, obs_info, (env.num_envs,))
        has_text = any(field.dtype.kind == "O" for field in leaves(self._obs_fields))
        if has_text and getattr(env.unwrapped, "shared_memory", False):
            raise ValueError(
                "an AsyncVectorEnv reads text from its shared memory only once, and then returns "
                "the same string for ever: build it with shared_memory=False"
            )
        self._running = self._everyone = np.ones(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # read first: the env removes it
        if mask is not None:
            mask = as_mask("reset_mask", mask).copy()
        if self._running is None and mask is not None and not mask.all():
            raise gym.error.ResetNeeded(f"{AFTER_FAILURE}, with no reset_mask")
        before, running = self._obs, self._begin_call()
        obs, info = self.env.reset(seed=seed, options=options)
        if not isinstance(info, Mapping):
            raise TypeError("record needs info as a dict: put it inside DictInfoToList")
        self._obs = self._copy.of_space(self._obs_fields, obs)
        if mask is None or before is None or mask.all():
            was_reset = self._everyone
            self._writer.end_episode()
            self._obs_extras = read_columns(self._copy, info, self._obs_keys, was_reset)
        else:
            was_reset = resets.were_reset(self.env, mask, before, self._obs)
            self._restart(was_reset, info)
        self._running = resets.running_after_reset(self.env, self._mode, running, was_reset)
        self._has_gap = False
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        taken, extras = self._begin_step(actions)
        before, is_real = self._obs, self._begin_call()
        obs, reward, terminated, truncated, info = self.env.step(actions)
        goes_on = episodes_go_on(terminated, truncated)
        after = self._obs = self._copy.of_space(self._obs_fields, obs)
        if self._obs_keys:
            self._obs_extras = read_columns(self._copy, info, self._obs_keys, self._everyone)
        self._running = goes_on if self._resets_in_next_step else self._everyone
        if self._step_keys or self._obs_keys:
            extras |= self._extras_from(info, is_real, ~goes_on)
        if self._resets_in_same_step and np.count_nonzero(goes_on) < len(goes_on):
            after = with_final_obs(self._obs_fields, after, info, goes_on)
        step = before, taken, reward, after, terminated, truncated
        if not try_add_where(self._writer, step, extras, is_real):
            self._write(step, extras, is_real)
        self._has_gap = False
        return obs, reward, terminated, truncated, info

    def close(self, **options: Any) -> None:
        self._writer.close()
        self.env.close(**options)

    def __del__(self) -> None:
        """Gymnasium 1.1 would close the env here, even one that `record` had just refused."""

    def _write(self, step: tuple[Any, ...], extras: dict[str, Any], is_real: Array) -> None:
        streams = is_real.nonzero()[0]
        if len(streams) == len(is_real):
            self._writer.add_batch(*step, **extras)
        elif len(streams):
            real_rows = pick_rows(step, extras, streams, len(is_real))
            self._writer.add_batch(**real_rows, streams=streams)

    def _restart(self, was_reset: Array, info: dict[str, Any]) -> None:
        """Ends the episodes of the envs that were reset, and takes their new `obs_info`."""
        for stream in np.flatnonzero(was_reset).tolist():
            self._writer.end_episode(stream)
        if was_reset.any():
            fresh = read_columns(self._copy, info, self._obs_keys, was_reset)
            self._obs_extras = merge(self._copy, was_reset, fresh, self._obs_extras)

    def _extras_from(self, info: dict[str, Any], is_real: Array, done: Array) -> dict[str, Any]:
        """The extras from a step's info, which a same-step reset moves to `final_info`."""
        if not is_real.any():
            return {}
        if not (self._resets_in_same_step and done.any()):
            columns = read_columns(self._copy, info, self._step_keys, is_real)
            return as_next(self._obs_extras) | columns
        keys = self._step_keys + self._obs_keys
        if "final_info" not in info:
            raise SchemaError(
                f"{keys[0]}: this env drops the last step's info when it resets in the same step. "
                "Use next-step autoreset"
            )
        columns = read_columns(self._copy, info["final_info"], keys, done)
        if not done.all():
            columns = merge(self._copy, done, columns, read_columns(self._copy, info, keys, ~done))
        of_next_obs = {key: columns.pop(key) for key in self._obs_keys}
        return as_next(of_next_obs) | columns
