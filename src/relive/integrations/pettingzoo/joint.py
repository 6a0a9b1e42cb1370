"""Writes the steps of all agents as one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relive import Schema
from relive._util.nests import map_leaves
from relive.integrations._internal import add_in_mid_episode
from relive.integrations.gymnasium.copies import map_nest
from relive.integrations.gymnasium.recording import after_a_cut, as_next, writer_of
from relive.integrations.pettingzoo.agents import (
    Agent,
    Agents,
    Move,
    Outcome,
    Percept,
    checked_copy,
    zeros_like,
)


class Scene(NamedTuple):
    """What a reset or a step has shown."""

    percepts: dict[Agent, Percept]
    state: dict[str, Any]  # empty, or the global state under its name


class JointSteps:
    EXTRAS = ("alive", "next_alive")

    def __init__(self, agents: Agents, buffer: Any, env: Any) -> None:
        self._agents, self._buffer, self._env, self._writer = agents, buffer, env, writer_of(buffer)
        self._blanks = {name: map_leaves(_zeros, agents.fields[name]) for name in ("obs", "action")}
        self._have_moved: set[Agent] = set()  # in this episode
        self._state_fields = {}
        if hasattr(env, "state_space"):
            schema = Schema.from_example(0, 0, state=env.state_space)
            self._state_fields["state"] = schema.fields["state"]

    def state(self) -> dict[str, Any]:
        fields = self._state_fields
        return dict(checked_copy(fields, {"state": self._env.state()})) if fields else {}

    def add(
        self,
        scenes: tuple[Scene, Scene],
        moves: dict[Agent, Move],
        outcomes: dict[Agent, Outcome],
        rewards: Mapping[Agent, Any],
        attached: dict[str, Any],
    ) -> None:
        agents, (before, after) = self._agents, scenes
        next_alive = [agent in moves and not outcomes[agent].terminated for agent in agents.numbers]
        finished = {a for a, end in outcomes.items() if end.terminated or end.truncated}
        is_over = finished.issuperset(self._env.agents)  # some envs still list finished agents
        self._have_moved.update(moves)
        goes_on = not is_over and self._must_stop_windows(outcomes)
        values = (
            self._by_agent("obs", {agent: seen.obs for agent, seen in before.percepts.items()}),
            self._by_agent("action", {agent: move.action for agent, move in moves.items()}),
            [rewards.get(agent, 0.0) for agent in agents.numbers],
            self._by_agent("obs", {agent: seen.obs for agent, seen in after.percepts.items()}),
            is_over and not any(next_alive),
            goes_on or (is_over and any(next_alive)),
        )
        extras = dict(
            alive=np.array([agent in moves for agent in agents.numbers]),
            next_alive=np.array(next_alive),
            **before.state | self._infos(agents.obs_keys, before.percepts),
            **as_next(after.state | self._infos(agents.obs_keys, after.percepts)),
            **self._infos(agents.step_keys, outcomes),
            **attached,
        )
        if goes_on:
            add_in_mid_episode(self._writer, values, extras)
        else:
            self._writer.add(*values, **extras)

    def _must_stop_windows(self, outcomes: dict[Agent, Outcome]) -> bool:
        """Whether an agent is truncated while others go on, or comes back after it had left.

        A window that went on would bootstrap the first from nothing, and give the second's earlier
        life the rewards of its next.
        """
        present = set(self._env.agents)
        staying = {a for a, end in outcomes.items() if not (end.terminated or end.truncated)}
        surviving = {agent for agent, end in outcomes.items() if not end.terminated}
        return bool(surviving - (staying & present) or (present & self._have_moved) - staying)

    def end_episodes(self) -> None:
        self._writer.end_episode()
        self._have_moved.clear()

    def cut_episodes(self) -> None:
        self._writer = after_a_cut(self._writer, self._buffer)
        self._have_moved.clear()

    def close(self) -> None:
        self._writer.close()

    def _by_agent(self, name: str, values: dict[Agent, Any]) -> dict[Any, Any]:
        keys = self._agents.keys
        return {**self._blanks[name], **{keys[agent]: value for agent, value in values.items()}}

    def _infos(
        self, keys: tuple[str, ...], parts: Mapping[Agent, Percept | Outcome]
    ) -> dict[str, Any]:
        found = {key: {agent: part.info[key] for agent, part in parts.items()} for key in keys}
        for key in found.keys() - self._blanks.keys():
            self._blanks[key] = self._blank_infos(key, found[key])
        return {key: self._by_agent(key, values) for key, values in found.items()}

    def _blank_infos(self, key: str, present: dict[Agent, Any]) -> Any:
        """Zeros for each agent's value of an info key, shaped like those that `present` has."""
        if (schema := self._buffer.schema) and key in schema.extras:
            return map_leaves(_zeros, schema.fields[key])
        blanks, example = {}, next(iter(present.values()))
        for agent, name in self._agents.keys.items():
            blanks[name] = map_nest(zeros_like, present.get(agent, example))
            actions = getattr(self._env.action_space(agent), "n", None)
            if key == "action_mask" and agent not in present and actions is not None:
                blanks[name] = np.zeros(actions, blanks[name].dtype)
        return blanks


def _zeros(field: Any) -> Any:
    if field.ragged:
        return field.convert("" if field.dtype == object else [], ())
    return np.zeros(field.shape, field.dtype)
