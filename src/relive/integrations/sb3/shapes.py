"""Brings the values that SB3's buffers take and hold into the shapes of relive's fields."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import relive
from relive._util.casting import FLOAT32, Array, same_but_for_unit_axes, to_array, to_dtype

TIME_LIMIT = "TimeLimit.truncated"


def fit_step(step: dict[str, Any], fields: dict[str, Any], count: int) -> dict[str, Any]:
    """Reshapes each value to `count` rows. A value that can't be is left for `add` to refuse."""
    action = to_field("action", step["action"], fields["action"].dtype)
    shape = count, *fields["action"].shape
    flat_forms = [(count, math.prod(shape[1:])), (math.prod(shape),)]  # samples hold it flat
    if any(same_but_for_unit_axes(action.shape, form) for form in flat_forms):
        action = action.reshape(shape)
    return step | {
        "obs": _fit_obs("obs", step["obs"], fields["obs"], count),
        "next_obs": _fit_obs("next_obs", step["next_obs"], fields["obs"], count),
        "action": _fit("action", action, shape[1:], count),
        "reward": _fit_scalars("reward", to_field("reward", step["reward"], FLOAT32), count),
        "terminated": fit_done(step["terminated"], count),
    }


def to_field(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Casts to a field's dtype at once, so that no integer in a list is rounded unnoticed."""
    return to_dtype(name, value, to_array(name, value), dtype)


def split_done(done: Any, infos: Any, count: int) -> tuple[Array, Array]:
    """Splits SB3's `done` into `terminated` and `truncated`."""
    if type(done) is not np.ndarray or done.dtype.kind != "b" or done.shape != (count,):
        done = fit_done(done, count)
    if len(infos) != count:
        infos = fit_infos(infos, count)
    truncated = np.array([info.get(TIME_LIMIT, False) for info in infos], bool)
    return done > truncated, truncated


def fit_done(done: Any, count: int) -> Array:
    done = _fit_scalars("done", done, count)
    if done.shape != (count,):
        raise relive.SchemaError(f"done: expected shape {(count,)}, got {done.shape}")
    return as_bools("done", done)


def as_bools(name: str, values: Array) -> Array:
    flags: Array = values != 0
    if (wrong := values[flags != values]).size:
        raise relive.SchemaError(f"{name}: expected 0 or 1, got {wrong[0]}")
    return flags


def fit_infos(infos: Any, count: int) -> list[Any]:
    if len(infos) not in (1, count):
        raise _for_other_envs("infos", len(infos), count)
    return list(infos) * (count // len(infos))


def _fit_obs(name: str, obs: Any, fields: Any, count: int) -> Any:
    if not isinstance(fields, dict):
        return _fit(name, to_field(name, obs, fields.dtype), fields.shape, count)
    if not isinstance(obs, Mapping) or obs.keys() != fields.keys():
        return obs
    return {key: _fit_obs(f"{name}[{key!r}]", obs[key], fields[key], count) for key in fields}


def _fit_scalars(name: str, value: Any, count: int) -> Array:
    """A number for each env. As in SB3, a single number serves all envs."""
    array = to_array(name, value)
    return array.reshape(1).repeat(count) if array.size == 1 else _fit(name, array, (), count)


def _fit(name: str, value: Any, shape: tuple[int, ...], count: int) -> Array:
    """Adds or drops axes of size 1. Any other reshape could scramble an image's channels."""
    array = to_array(name, value)
    if same_but_for_unit_axes(array.shape, (count, *shape)):
        return array.reshape(count, *shape)
    if array.ndim and same_but_for_unit_axes(array.shape[1:], shape):
        raise _for_other_envs(name, len(array), count)
    return array


def _for_other_envs(name: str, given: int, count: int) -> relive.SchemaError:
    return relive.SchemaError(
        f"{name}: got values for {given} envs, and the buffer has n_envs={count}. To change the "
        "number of envs, copy the steps into a new buffer with extend_from"
    )
