"""Records an env whose agents take turns."""

from collections.abc import Iterable
from typing import Any

from pettingzoo.utils.wrappers import BaseWrapper

from relive.errors import warn
from relive.integrations.gymnasium.recording import attachable
from relive.integrations.pettingzoo.agents import Agent, Agents, Move, Percept
from relive.integrations.pettingzoo.streams import AgentStreams

VANISHED = (
    "an agent left the game without a last turn, so its last move and that move's reward aren't "
    "recorded. If a wrapper ends games, apply record outside it"
)


class RecordedAECEnv(BaseWrapper):  # type: ignore[misc]
    """What `record` returns for an `AECEnv`. A step is stored when its agent's next turn comes."""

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

    def attach(self, **extras: Any) -> None:
        """Stores these values from the policy with the next move. Call it before every move."""
        self._attached |= attachable(extras, self._agents.names)

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        return self.env.agent_iter(max_iter)

    def observe(self, agent: Agent) -> Any:
        return self._unseen.pop(agent) if agent in self._unseen else self.env.observe(agent)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._end_game()
        self.env.reset(seed=seed, options=options)
        self._begin_turn()

    def step(self, action: Any) -> None:
        agent = self.env.agent_selection
        if self._percept is None:  # the env was reset before it was wrapped, or a call has failed
            self._begin_turn()
        percept, moves = self._percept, {}
        if percept is not None and not self._is_done(agent):
            moves[agent] = Move(percept, self._agents.action(agent, action)), self._attached
        self._percept, self._unseen = None, {}
        self.env.step(action)
        self._open_moves |= moves
        self._attached = {}
        self._begin_turn()

    def close(self) -> None:
        try:
            self._end_game()
        finally:
            self._streams.close()
            self.env.close()

    def _is_done(self, agent: Agent) -> bool:
        return bool(self.env.terminations.get(agent) or self.env.truncations.get(agent))

    def _begin_turn(self) -> None:
        self._settle_departures()
        if (agent := self.env.agent_selection) in self.env.agents:
            obs = self._unseen[agent] = self.env.observe(agent)
            if agent in self._open_moves:
                self._percept = self._complete(agent, obs)
            elif not self._is_done(agent):
                self._percept = self._agents.percept(agent, obs, self.env.infos[agent])

    def _settle_departures(self) -> None:
        """Stores or drops the open moves of agents that have left without a last turn."""
        for agent in [agent for agent in self._open_moves if agent not in self.env.agents]:
            if self._is_done(agent) and agent in self.env._cumulative_rewards:
                self._complete(agent, self.env.observe(agent))
            else:
                del self._open_moves[agent]
                self._streams.end_episode(agent)
                warn(VANISHED)

    def _complete(self, agent: Agent, obs: Any) -> Percept:
        env, agents, info = self.env, self._agents, self.env.infos.get(agent, {})
        move, attached = self._open_moves.pop(agent)
        try:
            if self._is_done(agent):
                percept = agents.final_percept(agent, obs, info, move.before)
            else:
                percept = agents.percept(agent, obs, info)
            # The reward that `last()` gives: all since the agent's move.
            reward = env._cumulative_rewards[agent]
            flags = env.terminations[agent], env.truncations[agent]
            outcome = agents.outcome(agent, percept, reward, flags, info)
            self._streams.add(agent, move, outcome, attached)
        except BaseException:
            self._streams.end_episode(agent)  # no window may bridge the lost step
            raise
        return percept

    def _end_game(self) -> None:
        """Stores finished agents' open moves, since a loop may stop before their last turns."""
        self._percept, self._unseen = None, {}
        try:
            self._settle_departures()
            for agent in list(filter(self._is_done, self._open_moves)):
                self._complete(agent, self.env.observe(agent))
        finally:
            self._open_moves = {}
            self._streams.end_episodes()
