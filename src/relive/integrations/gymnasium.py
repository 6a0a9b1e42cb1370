"""Records a Gymnasium environment's steps into a buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from relive import Buffer, Schema, SchemaError
from relive.errors import needs, warn

with needs("gymnasium", "gymnasium"):
    import gymnasium as gym
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

if TYPE_CHECKING:
    from relive.integrations.ray import RemoteBuffer

__all__ = ["RecordedEnv", "RecordedVectorEnv", "record"]


@overload
def record(
    env: gym.Env[Any, Any],
    buffer: Buffer | RemoteBuffer,
    *,
    step_info: Iterable[str] = (),
    obs_info: Iterable[str] = (),
) -> RecordedEnv: ...
@overload
def record(
    env: VectorEnv[Any, Any, Any],
    buffer: Buffer | RemoteBuffer,
    *,
    step_info: Iterable[str] = (),
    obs_info: Iterable[str] = (),
) -> RecordedVectorEnv: ...
def record(
    env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any],
    buffer: Buffer | RemoteBuffer,
    *,
    step_info: Iterable[str] = (),
    obs_info: Iterable[str] = (),
) -> RecordedEnv | RecordedVectorEnv:
    """Wraps `env` so that each real step lands in `buffer`, with its true final observation.

    A vector env may use any autoreset mode. Steps that only reset an env are not stored. The
    wrapper has a writer of its own, so any number of them can share a buffer.

    Args:
        env: An `Env` or a `VectorEnv`. What is stored is what this env gives and takes.
        buffer: Where the steps go.
        step_info: Keys of `info` that describe a step, such as `is_success`. Each is an extra.
        obs_info: Keys of `info` that describe an observation, such as `action_mask`. Each gives
            two extras: `action_mask` for `obs`, and `next_action_mask` for `next_obs`.

    Raises:
        SchemaError: A space can't be stored.
    """
    if isinstance(env, VectorEnv):
        return RecordedVectorEnv(env, buffer, step_info, obs_info)
    if isinstance(env, gym.Env):
        return RecordedEnv(env, buffer, step_info, obs_info)
    raise TypeError(f"expected a Gymnasium Env or VectorEnv, got {type(env).__name__}")


class _Recording:
    """What the two wrappers share. An observation is kept with its `obs_info`, as one state."""

    def _start(
        self,
        buffer: Buffer | RemoteBuffer,
        spaces: tuple[gym.Space[Any], gym.Space[Any]],
        step_info: Iterable[str],
        obs_info: Iterable[str],
    ) -> None:
        Schema.from_spaces(*spaces)  # refuses a space now, not at the first step
        self._obs_space, self._act_space = spaces
        self._step_keys, self._obs_keys = _keys(step_info), _keys(obs_info)
        if both := set(self._step_keys) & set(self._obs_keys):
            raise ValueError(f"{sorted(both)} can't be in both step_info and obs_info")
        if not hasattr(buffer, "writer"):
            cures = {"tuple": ": unpack it", "Mixture": ": record into one of its members"}
            kind = type(buffer).__name__
            raise TypeError(f"expected a buffer, got a {kind}{cures.get(kind, '')}")
        self._writer = buffer.writer()
        self._state: dict[str, Any] | None = None
        self._attached: dict[str, Any] = {}

    def attach(self, **extras: Any) -> None:
        """Stores these values from the policy, such as `log_prob`, with the next step.

        For a vector env, each has a row for every env. Call it before every `step`.
        """
        for name in extras.keys() & {
            "obs",
            "action",
            "reward",
            "next_obs",
            "terminated",
            "truncated",
        }:
            raise SchemaError(f"{name}: this comes from the step itself, and can't be attached")
        self._attached |= _map(_snapshot, extras)

    def _begin_step(self, action: Any) -> dict[str, Any]:
        """The part of a step that is known before it is taken."""
        if self._state is None:
            raise gym.error.ResetNeeded("call reset() on the recorded env before step()")
        attached, self._attached = self._attached, {}
        return {**self._state, "action": _copy(self._act_space, action), **attached}


class RecordedEnv(_Recording, gym.Wrapper[Any, Any, Any, Any]):
    """What `record` returns for an `Env`."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        buffer: Buffer | RemoteBuffer,
        step_info: Iterable[str] = (),
        obs_info: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        self._start(buffer, (env.observation_space, env.action_space), step_info, obs_info)
        self._finished, self._skipped = False, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._writer.end_episode()
        self._state, self._finished = self._observe(obs, info), False
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self._begin_step(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        # A step on a finished env is no experience: under the Autoreset wrapper, it is the reset.
        is_real, self._finished = not self._finished, bool(terminated or truncated)
        self._skipped = 0 if is_real else self._skipped + 1
        if self._skipped == 2:
            warn("this env's episode has ended, so its steps aren't recorded until it is reset")
        try:
            self._state = self._observe(obs, info)
            if is_real:
                step |= {f"next_{key}": value for key, value in self._state.items()}
                step |= {key: _from_info(info, key) for key in self._step_keys}
                self._writer.add(**step, reward=reward, terminated=terminated, truncated=truncated)
        except BaseException:
            self._writer.end_episode()  # no window may bridge the lost step
            raise
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        self._writer.close()
        self.env.close()

    def _observe(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        state = {key: deepcopy(_from_info(info, key)) for key in self._obs_keys}
        return {"obs": _copy(self._obs_space, obs), **state}


class RecordedVectorEnv(_Recording, VectorWrapper[Any, Any, Any, Any, Any]):
    """What `record` returns for a `VectorEnv`. Env i writes to stream i."""

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        buffer: Buffer | RemoteBuffer,
        step_info: Iterable[str] = (),
        obs_info: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise ValueError(
                "record needs every env to step together, so batch_size must equal num_envs. "
                "Otherwise call buffer.add_batch(..., streams=info['env_id']) yourself"
            )
        self._resets_in_same_step = _autoreset_mode(env) is AutoresetMode.SAME_STEP
        spaces = env.single_observation_space, env.single_action_space
        self._start(buffer, spaces, step_info, obs_info)
        self._everyone = np.ones(env.num_envs, bool)
        self._running = self._everyone  # the envs whose next step is a real one

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # read first: the env removes it
        obs, info = self.env.reset(seed=seed, options=options)
        if not isinstance(info, Mapping):
            raise TypeError("record needs info as a dict: put it inside DictInfoToList")
        if mask is None or self._state is None:
            self._state, self._running = self._observe(obs, info, self._everyone), self._everyone
            self._writer.end_episode()
            return obs, info
        # Some envs ignore the mask, and reset everything.
        was_reset = mask | _rows_differ(self._state["obs"], _copy(self._obs_space, obs))
        self._state = _merge(was_reset, self._observe(obs, info, was_reset), self._state)
        self._running = self._running | was_reset
        for stream in np.flatnonzero(was_reset).tolist():
            self._writer.end_episode(stream)
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        step = self._begin_step(actions)
        obs, reward, terminated, truncated, info = self.env.step(actions)
        is_real, done = self._running, np.logical_or(terminated, truncated)
        if not self._resets_in_same_step:
            self._running = ~done
        try:
            after = self._state = self._observe(obs, info, self._everyone)
            step_info = self._read_info(info, self._step_keys, is_real, done)
            if self._resets_in_same_step and done.any():
                after = {"obs": self._with_final_obs(after["obs"], info["final_obs"], done)}
                after |= self._read_info(info, self._obs_keys, is_real, done)
            step |= {f"next_{key}": value for key, value in after.items()} | step_info
            step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
            self._write(step, is_real)
        except BaseException:
            self._writer.end_episode()  # no window may bridge the lost step
            raise
        return obs, reward, terminated, truncated, info

    def close(self, **options: Any) -> None:
        self._writer.close()
        self.env.close(**options)

    def _write(self, step: dict[str, Any], is_real: Any) -> None:
        if is_real.all():
            self._writer.add_batch(**step)
        elif is_real.any():
            streams = np.flatnonzero(is_real)
            rows = {
                name: _pick_rows(name, nest, streams, self.num_envs) for name, nest in step.items()
            }
            self._writer.add_batch(**rows, streams=streams)

    def _observe(self, obs: Any, info: dict[str, Any], needed: Any) -> dict[str, Any]:
        state = {key: _column(info, key, needed) for key in self._obs_keys}
        return {"obs": _copy(self._obs_space, obs), **state}

    def _read_info(
        self, info: dict[str, Any], keys: tuple[str, ...], is_real: Any, done: Any
    ) -> dict[str, Any]:
        """The values that the step itself gave. A same-step reset moves them to `final_info`."""
        if not keys or not is_real.any():
            return {}
        if not (self._resets_in_same_step and done.any()):
            return {key: _column(info, key, is_real) for key in keys}
        if "final_info" not in info:
            raise SchemaError(
                f"{keys[0]}: this env drops the last step's info when it resets in the same step. "
                "Use next-step autoreset"
            )
        final = {key: _column(info["final_info"], key, done) for key in keys}
        if done.all():
            return final
        return dict(_merge(done, final, {key: _column(info, key, ~done) for key in keys}))

    def _with_final_obs(self, obs: Any, final_obs: Any, done: Any) -> Any:
        """`final_obs[i]` is env i's observation, whether in an object array or ALE's dense one."""
        obs = _copy(self._obs_space, obs)
        for row in np.flatnonzero(done):
            _map(lambda rows, final, row=row: rows.__setitem__(row, final), obs, final_obs[row])
        return obs


def _autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first, because envs of one class may share their metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            "this vector env doesn't say when it resets: set env.metadata['autoreset_mode']"
        )
    return AutoresetMode(mode)


def _keys(keys: Iterable[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def _copy(space: gym.Space[Any], value: Any) -> Any:
    """Envs and policies reuse their arrays. In a space of floats, other numbers take its dtype."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _copy(child, value[key]) for key, child in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_copy(*pair) for pair in zip(space.spaces, value, strict=True))
    if hasattr(value, "clone"):  # a torch tensor, perhaps on another device
        value = value.numpy(force=True)
    array = np.array(value)
    # Otherwise a first action of `[0]` would settle the dtype as an integer.
    takes_dtype = array.dtype.kind != "f" or not hasattr(value, "dtype")
    if takes_dtype and space.dtype is not None and space.dtype.kind == "f":
        return array.astype(space.dtype)
    return array


def _snapshot(value: Any) -> Any:
    """A recurrent state, for one, may be updated in place before the step."""
    return value.detach().clone() if hasattr(value, "clone") else deepcopy(value)


def _from_info(info: Mapping[str, Any], key: str) -> Any:
    if key not in info:
        raise SchemaError(f"{key}: missing from info, which has {list(info)}")
    return info[key]


def _column(info: Mapping[str, Any], key: str, needed: Any) -> Any:
    """A copy of a vector env's values for one key, which the `needed` envs must have given."""
    values = _from_info(info, key)
    if (missing := needed & ~info.get(f"_{key}", needed)).any():
        raise SchemaError(f"{key}: missing from the info of env {missing.argmax()}")
    if isinstance(values, Mapping):
        masks = {f"_{name}" for name in values}
        return {name: _column(values, name, needed) for name in values if name not in masks}
    # Gymnasium falls back on an object array for lists, and for NumPy's bool scalars.
    if values.dtype == object:
        stand_in = values[needed.argmax()]
        return np.array([v if need else stand_in for v, need in zip(values, needed, strict=True)])
    return values.copy()


def _map(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    if isinstance(nest, Mapping):
        return {key: _map(function, nest[key], *(other[key] for other in others)) for key in nest}
    if isinstance(nest, tuple):
        return tuple(_map(function, *group) for group in zip(nest, *others, strict=True))
    return function(nest, *others)


def _merge(mask: Any, where_true: Any, where_false: Any) -> Any:
    return _map(lambda a, b: np.where(mask, a.T, b.T).T, where_true, where_false)


def _rows_differ(a: Any, b: Any) -> Any:
    differences: list[list[bool]] = []

    def compare(rows: Any, others: Any) -> None:
        differences.append([x.tobytes() != y.tobytes() for x, y in zip(rows, others, strict=True)])

    _map(compare, a, b)
    return np.any(differences, axis=0)


def _pick_rows(name: str, nest: Any, streams: Any, num_envs: int) -> Any:
    def pick(rows: Any) -> Any:
        if name == "priority" and np.ndim(rows) == 0:
            return rows
        if np.shape(rows)[:1] != (num_envs,):
            raise SchemaError(f"{name}: expected {num_envs} rows, got shape {np.shape(rows)}")
        return [rows[stream] for stream in streams] if isinstance(rows, list) else rows[streams]

    return _map(pick, nest)
