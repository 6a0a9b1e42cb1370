"""Writes each agent's steps to a stream of its own."""

from collections.abc import Mapping
from typing import Any

from relive import SchemaError
from relive._util.nests import map_leaves
from relive.integrations.gymnasium.recording import as_next, writer_of
from relive.integrations.pettingzoo.agents import Agent, Agents, Move, Outcome


class AgentStreams:
    EXTRAS = ("agent",)

    def __init__(self, agents: Agents, buffer: Any) -> None:
        given = buffer if isinstance(buffer, Mapping) else dict.fromkeys(agents.numbers, buffer)
        buffers = agents.entries("buffer", given, agents.numbers)
        if isinstance(buffer, Mapping):
            buffers = {agent: own for agent, own in buffers.items() if own is not None}
        first_users: dict[int, Agent] = {}
        for agent, own in buffers.items():
            _require_same_spaces(agents, first_users.setdefault(id(own), agent), agent)
        self._numbers, self._buffers = agents.numbers, buffers
        self._open_writers()

    def add(self, agent: Agent, move: Move, outcome: Outcome, attached: dict[str, Any]) -> None:
        if agent in self.writers:
            (before, action), (after, reward, terminated, truncated, info) = move, outcome
            number, extras = self._numbers[agent], before.info | as_next(after.info) | info
            step = before.obs, action, reward, after.obs, terminated, truncated
            self.writers[agent].add(*step, stream=number, agent=number, **extras, **attached)

    def end_episode(self, agent: Agent) -> None:
        if agent in self.writers:
            self.writers[agent].end_episode(self._numbers[agent])

    def end_episodes(self) -> None:
        for writer in set(self.writers.values()):
            writer.end_episode()

    def cut_episodes(self) -> None:
        """For open episodes that have lost a step, and so must not be whole."""
        self.close()
        self._open_writers()

    def close(self) -> None:
        for writer in set(self.writers.values()):
            writer.close()

    def _open_writers(self) -> None:
        distinct = {id(buffer): buffer for buffer in self._buffers.values()}
        writers = {key: writer_of(buffer) for key, buffer in distinct.items()}
        self.writers = {agent: writers[id(own)] for agent, own in self._buffers.items()}


def _require_same_spaces(agents: Agents, one: Agent, other: Agent) -> None:
    for name in ("obs", "action"):
        mine, theirs = (agents.fields[name][agents.keys[agent]] for agent in (one, other))
        if map_leaves(repr, mine) != map_leaves(repr, theirs):
            raise SchemaError(
                f"{name}: agents {one!r} and {other!r} share a buffer, but have {mine} and "
                f"{theirs}. Pass a dict with a buffer for each agent"
            )
