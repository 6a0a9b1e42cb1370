"""Records a Gymnasium environment's steps into a buffer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, overload

from relive.integrations import Recordable
from relive.integrations.gymnasium.host import VectorEnv, gym
from relive.integrations.gymnasium.single import RecordedEnv
from relive.integrations.gymnasium.vector import RecordedVectorEnv

__all__ = ["RecordedEnv", "RecordedVectorEnv", "record"]


@overload
def record(
    env: gym.Env[Any, Any],
    buffer: Recordable,
    *,
    step_info: Iterable[str] = (),
    obs_info: Iterable[str] = (),
) -> RecordedEnv: ...
@overload
def record(
    env: VectorEnv[Any, Any, Any],
    buffer: Recordable,
    *,
    step_info: Iterable[str] = (),
    obs_info: Iterable[str] = (),
) -> RecordedVectorEnv: ...
def record(
    env: gym.Env[Any, Any] | VectorEnv[Any, Any, Any],
    buffer: Recordable,
    *,
    step_info: Iterable[str] = (),
    obs_info: Iterable[str] = (),
) -> RecordedEnv | RecordedVectorEnv:
    """Wraps `env` so that each real step lands in `buffer`, with its true final observation.

    A vector env may use any autoreset mode. Steps that only reset an env are not stored. The
    wrapper has a writer of its own, so any number of them can share a buffer.

    A `reset` in mid-episode makes the episode whole. Closing or dropping the wrapper cuts it.

    Args:
        env: An `Env` or a `VectorEnv`. What is stored is what this env gives and takes.
        buffer: Where the steps go: a `Buffer` or a `RemoteBuffer`.
        step_info: Keys of `info` that describe a step, such as `is_success`. Each is an extra.
        obs_info: Keys of `info` that describe an observation, such as `action_mask`. Each gives
            two extras: `action_mask` for `obs`, and `next_action_mask` for `next_obs`.

    Raises:
        SchemaError: A space can't be stored, or a key has the name of another field.
    """
    if isinstance(env, VectorEnv):
        return RecordedVectorEnv(env, buffer, step_info, obs_info)
    if isinstance(env, gym.Env):
        return RecordedEnv(env, buffer, step_info, obs_info)
    raise TypeError(f"expected a Gymnasium Env or VectorEnv, got {type(env).__name__}")
