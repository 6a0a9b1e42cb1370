"""Records a PettingZoo environment's steps into a buffer."""

from collections.abc import Iterable, Mapping
from typing import Any

from relive._util import arguments
from relive.errors import needs
from relive.integrations import Recordable

with needs("pettingzoo", "pettingzoo"):
    from pettingzoo import AECEnv, ParallelEnv

from relive.integrations.pettingzoo.parallel import RecordedParallelEnv
from relive.integrations.pettingzoo.turns import RecordedAECEnv

__all__ = ["RecordedAECEnv", "RecordedParallelEnv", "record"]


def record(
    env: Any,
    buffer: Recordable | Mapping[Any, Recordable | None],
    *,
    per_agent: bool | None = None,
    step_info: Iterable[str] = (),
    obs_info: Iterable[str] = (),
) -> RecordedParallelEnv | RecordedAECEnv:
    """Wraps `env` so that its steps land in `buffer`, in the dtypes of its spaces.

    A parallel env gives **joint steps**. `obs` and `action` are dicts by agent, and `reward` is a
    vector in the order of `possible_agents`. The bool vectors `alive` and `next_alive` tell who
    acted, and who acted and didn't terminate. `state` and `next_state` are there if the env has a
    `state_space`. The episode ends when no agent is left.

    Otherwise **each agent is a stream**, with its position as the extra `agent`. In a turn-based
    env, a step runs from an agent's move to its next turn, with all the reward it got meanwhile.

    Args:
        env: A `ParallelEnv` or an `AECEnv`, with `possible_agents`.
        buffer: Where the steps go. For streams, it may be a dict with every agent's buffer, or
            None for one that isn't recorded.
        per_agent: Whether each agent is a stream. By default only if it must be.
        step_info: Keys of an agent's `info` that describe a step. Each is an extra.
        obs_info: Keys that describe an observation, such as `action_mask`. Each gives two extras:
            `action_mask` and `next_action_mask`.

    Raises:
        SchemaError: A space can't be stored, or agents with different spaces share a buffer.
    """
    if not isinstance(env, AECEnv | ParallelEnv):
        raise TypeError(f"expected a PettingZoo ParallelEnv or AECEnv, got {type(env).__name__}")
    needs_streams = isinstance(env, AECEnv) or isinstance(buffer, Mapping)
    per_agent = needs_streams if per_agent is None else arguments.boolean("per_agent", per_agent)
    if needs_streams and not per_agent:
        raise ValueError(
            "per_agent=False means joint steps: those need a parallel env, and one buffer"
        )
    if isinstance(env, AECEnv):
        return RecordedAECEnv(env, buffer, step_info, obs_info)
    return RecordedParallelEnv(env, buffer, per_agent, step_info, obs_info)
