"""What is known of an env's agents, and checked copies of their values."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relive import Schema, SchemaError
from relive._util.casting import to_array
from relive._util.nests import map_leaves
from relive.integrations._internal import STEP_KEYS, convert_step
from relive.integrations.gymnasium.copies import map_nest, snapshot
from relive.integrations.gymnasium.recording import info_keys

Agent: TypeAlias = Hashable


class Percept(NamedTuple):
    """An agent's observation, and its values of `obs_info`."""

    obs: Any
    info: dict[str, Any]


class Move(NamedTuple):
    before: Percept
    action: Any


class Outcome(NamedTuple):
    after: Percept
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]  # the values of `step_info`


class Agents:
    def __init__(
        self, env: Any, step_info: Iterable[str], obs_info: Iterable[str], extras: Iterable[str]
    ) -> None:
        if not hasattr(env, "possible_agents"):
            raise TypeError("record lays agents out by env.possible_agents, which this env lacks")
        self.numbers = {agent: number for number, agent in enumerate(env.possible_agents)}
        # Each agent's key in a batch.
        self.keys = {a: a if type(a) in (str, int) else str(a) for a in self.numbers}
        self.fields = Schema.from_example(
            {key: env.observation_space(agent) for agent, key in self.keys.items()},
            {key: env.action_space(agent) for agent, key in self.keys.items()},
        ).fields
        taken = *STEP_KEYS, *extras
        self.step_keys, self.obs_keys, self.names = info_keys(step_info, obs_info, taken)

    def require_known(self, agents: Iterable[Agent], where: str) -> None:
        for agent in agents:
            if agent not in self.numbers:
                raise SchemaError(
                    f"{where}: unknown agent {agent!r}, expected one of {list(self.numbers)}"
                )

    def entries(self, where: str, values: Any, agents: Iterable[Agent]) -> dict[Agent, Any]:
        """Picks these agents' entries from a user's dict, which may hold other agents too."""
        if not isinstance(values, Mapping):
            raise SchemaError(f"{where}: expected a dict by agent, got {type(values).__name__}")
        self.require_known(values, where)
        return {agent: entry(where, values, agent) for agent in agents}

    def action(self, agent: Agent, action: Any) -> Any:
        return self._copy("action", agent, action)

    def percept(self, agent: Agent, obs: Any, info: Mapping[str, Any]) -> Percept:
        return Percept(self._copy("obs", agent, obs), _from_info(agent, info, self.obs_keys))

    def final_percept(
        self, agent: Agent, obs: Any, info: Mapping[str, Any], before: Percept
    ) -> Percept:
        """An agent's last percept. A key that `info` lacks, often the action mask, gets zeros."""
        return self.percept(agent, obs, {**map_nest(zeros_like, before.info), **info})

    def outcome(
        self,
        agent: Agent,
        after: Percept,
        reward: Any,
        flags: tuple[Any, Any],
        info: Mapping[str, Any],
    ) -> Outcome:
        reward = to_array(f"reward of {agent!r}", reward).copy()
        if not np.isfinite(reward).all():  # checked now, before any agent's step is stored
            raise SchemaError(f"reward of {agent!r}: expected finite values, got {reward}")
        extras = _from_info(agent, info, self.step_keys)
        return Outcome(after, reward, bool(flags[0]), bool(flags[1]), extras)

    def _copy(self, name: str, agent: Agent, value: Any) -> Any:
        self.require_known([agent], name)
        key = self.keys[agent]
        return checked_copy({name: {key: self.fields[name][key]}}, {name: {key: value}})[name][key]


def checked_copy(fields: dict[str, Any], values: dict[str, Any]) -> Any:
    arrays = convert_step(fields, values, ())
    return map_leaves(lambda field: arrays[field] if field.ragged else arrays[field].copy(), fields)


def entry(where: str, values: Mapping[Agent, Any], agent: Agent) -> Any:
    if agent not in values:
        raise SchemaError(f"{where}: nothing for agent {agent!r}, only for {list(values)}")
    return values[agent]


def zeros_like(value: Any) -> Any:
    return type(value)() if type(value) in (float, str) else np.zeros_like(to_array("info", value))


def _from_info(agent: Agent, info: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    for key in keys:
        if key not in info:
            raise SchemaError(f"{key}: missing from the info of {agent!r}, which has {list(info)}")
    return {key: snapshot(info[key]) for key in keys}
