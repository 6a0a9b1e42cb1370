"""Records an env whose agents take turns."""

from collections.abc import Iterable
from typing import Any

from pettingzoo.utils.wrappers import BaseWrapper

from relive import Batch
from relive.integrations.gymnasium.recording import AFTER_FAILURE, attachable
from relive.integrations.pettingzoo.agents import Agent, Agents, Move, Percept
from relive.integrations.pettingzoo.streams import AgentStreams

VANISHED = (
    "an agent left the game without a last turn, so its last move and that move's reward can't "
    "be recorded. If a wrapper ends games, apply record outside it"
)


class RecordedAECEnv(BaseWrapper):  # type: ignore[misc]
    """What `record` returns for an `AECEnv`.

    A move is stored when its agent's next turn comes, or as soon as the game is over.
    """

    def __init__(
        self, env: Any, buffer: Any, step_info: Iterable[str] = (), obs_info: Iterable[str] = ()
    ) -> None:
        super().__init__(env)
        self._agents = Agents(env, step_info, obs_info, AgentStreams.EXTRAS)
        self._streams = AgentStreams(self._agents, buffer)
        self._attached: dict[str, Any] = {}
        self._open_moves: dict[Agent, tuple[Move, dict[str, Any]]] = {}
        self._percept: Percept | None = None  # of the agent whose turn it is, once known
        # The policy must see what is stored, and a second look at a noisy env would differ.
        self._unseen: dict[Agent, Any] = {}
        self._roster: list[Agent] = []  # `env.agents`, as of the last turn
        self._present: set[Agent] = set()  # the same, for a quick search
        self._has_gap = False  # whether a move may have been lost; only a reset clears it
        self._failed_turn: tuple[Agent, Percept | None] | None = None  # whose `env.step` raised

    def attach(self, **extras: Any) -> None:
        """Stores these values from the policy with the next move. Call it before every move."""
        self._attached |= attachable(extras, self._agents.names)

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        return self.env.agent_iter(max_iter)

    def observe(self, agent: Agent) -> Any:
        return self._unseen.pop(agent) if agent in self._unseen else self.env.observe(agent)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._store_last_moves()
        if self._has_gap:
            self._streams.cut_episodes()
        else:
            self._streams.end_episodes()
        self._has_gap, self._failed_turn = True, None
        self.env.reset(seed=seed, options=options)
        self._begin_turn()
        self._has_gap = False

    def step(self, action: Any) -> None:
        agent = self.env.agent_selection
        self._recover()
        if self._has_gap:
            raise RuntimeError(AFTER_FAILURE)
        if self._percept is None:  # the env was reset before it was wrapped, or the agent is done
            self._has_gap = True
            self._begin_turn()
            self._has_gap = False
        percept, moves = self._percept, {}
        if percept is not None and not self._is_done(agent):
            moves[agent] = Move(percept, self._agents.action(agent, action)), self._attached
        self._has_gap, self._percept, self._unseen = True, None, {}
        try:
            self.env.step(action)
        except Exception:
            self._failed_turn = agent, percept
            raise
        self._open_moves |= moves
        self._attached = {}
        self._begin_turn()
        self._has_gap = False

    def close(self) -> None:
        try:
            self._store_last_moves()
        finally:
            self._streams.close()
            self.env.close()

    def _is_done(self, agent: Agent) -> bool:
        return bool(self.env.terminations.get(agent) or self.env.truncations.get(agent))

    def _recover(self) -> None:
        """Goes on after a move that the env has refused, if the turn is plainly still the same."""
        if self._failed_turn is None:
            return
        (agent, before), self._failed_turn = self._failed_turn, None
        if agent != self.env.agent_selection or agent not in self.env.agents:
            return
        if before is not None:
            now = self._agents.percept(agent, self.env.observe(agent), before.info)
            if Batch({"obs": now.obs}) != Batch({"obs": before.obs}):
                return
        self._percept, self._has_gap = before, False

    def _begin_turn(self) -> None:
        self._settle_departures()
        if (agent := self.env.agent_selection) not in self._present:
            return
        is_done = self._is_done(agent)
        obs = self._unseen[agent] = self.env.observe(agent)
        if agent in self._open_moves:
            self._percept = self._complete(agent, obs)
        elif not is_done:
            self._percept = self._agents.percept(agent, obs, self.env.infos[agent])
        # A loop may stop here. While anyone can still move, a finished agent may yet be rewarded.
        if is_done and self._open_moves and all(map(self._is_done, self._roster)):
            self._complete_finished()

    def _settle_departures(self) -> None:
        """Stores the open moves of agents that have left without a last turn."""
        if self.env.agents == self._roster:
            return
        self._roster = list(self.env.agents)
        self._present = set(self._roster)
        for agent in [agent for agent in self._open_moves if agent not in self._present]:
            if agent in self.env._cumulative_rewards:
                self._complete(agent, self._observe_as_at_turn(agent))
                self._streams.end_episode(agent)  # it may have left without a flag
            elif agent in self._streams.writers:
                raise RuntimeError(f"{agent!r}: {VANISHED}")
            else:
                del self._open_moves[agent]

    def _complete(self, agent: Agent, obs: Any) -> Percept:
        env, agents, info = self.env, self._agents, self.env.infos.get(agent, {})
        move, attached = self._open_moves.pop(agent)
        if self._is_done(agent) or agent not in self._present:
            percept = agents.final_percept(agent, obs, info, move.before)
        else:
            percept = agents.percept(agent, obs, info)
        # The reward that `last()` gives: all since the agent's move.
        reward = env._cumulative_rewards[agent]
        flags = env.terminations.get(agent), env.truncations.get(agent)
        self._streams.add(
            agent, move, agents.outcome(agent, percept, reward, flags, info), attached
        )
        return percept

    def _complete_finished(self) -> None:
        for agent in list(filter(self._is_done, self._open_moves)):
            self._complete(agent, self._observe_as_at_turn(agent))

    def _observe_as_at_turn(self, agent: Agent) -> Any:
        """What the agent would see at its last turn. Out of turn, many games give an empty mask."""
        owner = self.env
        while "agent_selection" not in vars(owner) and isinstance(owner, BaseWrapper):
            owner = owner.env
        if "agent_selection" not in vars(owner):
            return self.env.observe(agent)
        selected = owner.agent_selection
        try:
            owner.agent_selection = agent
            return self.env.observe(agent)
        finally:
            owner.agent_selection = selected

    def _store_last_moves(self) -> None:
        """Stores finished agents' open moves, and drops the others', which have no outcome."""
        try:
            self._recover()
            if self._open_moves and not self._has_gap:
                self._has_gap = True
                self._settle_departures()
                self._complete_finished()
                self._has_gap = False
        finally:
            self._open_moves, self._percept, self._unseen = {}, None, {}
