"""Records an env whose agents act at once."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper

from relive.integrations.gymnasium.recording import AFTER_FAILURE, attachable
from relive.integrations.pettingzoo.agents import Agent, Agents, Move, Outcome, Percept, entry
from relive.integrations.pettingzoo.joint import JointSteps, Scene
from relive.integrations.pettingzoo.streams import AgentStreams


class RecordedParallelEnv(BaseParallelWrapper):  # type: ignore[misc]
    """What `record` returns for a `ParallelEnv`."""

    def __init__(
        self,
        env: Any,
        buffer: Any,
        per_agent: bool = False,
        step_info: Iterable[str] = (),
        obs_info: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        states = ("state", "next_state") if hasattr(env, "state_space") else ()
        extras = AgentStreams.EXTRAS if per_agent else (*JointSteps.EXTRAS, *states)
        agents = self._agents = Agents(env, step_info, obs_info, extras)
        self._sink = AgentStreams(agents, buffer) if per_agent else JointSteps(agents, buffer, env)
        self._attached: dict[str, Any] = {}
        self._scene: Scene | None = None  # None before a reset, during a call and after a failure
        self._was_reset = self._has_gap = False

    def attach(self, **extras: Any) -> None:
        """Stores these values from the policy with the next step. Call it before every `step`.

        If each agent is a stream, each value is a dict by agent, or one number for all of them.
        """
        self._attached |= attachable(extras, self._agents.names)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._scene, self._was_reset = None, True
        if self._has_gap:
            self._sink.cut_episodes()
        else:
            self._sink.end_episodes()
        self._has_gap = False
        obs, infos = self.env.reset(seed=seed, options=options)
        self._scene = self._look(obs, infos, {})
        return obs, infos

    def step(self, actions: Mapping[Agent, Any]) -> Any:
        if not self._was_reset:
            raise RuntimeError("call reset() on the recorded env before step()")
        agents, sink, before = self._agents, self._sink, self._scene
        if before is None:
            raise RuntimeError(AFTER_FAILURE)
        given = agents.entries("action", actions, self.env.agents)
        taken = {agent: agents.action(agent, action) for agent, action in given.items()}
        attached = self._attached
        if isinstance(sink, AgentStreams):
            recorded = taken.keys() & sink.writers.keys()
            attached = {
                name: agents.entries(name, _by_agent(value, recorded), recorded)
                for name, value in attached.items()
            }
        if self._has_gap:
            sink.cut_episodes()

        self._scene, self._attached, self._has_gap = None, {}, True
        obs, rewards, terminations, truncations, infos = result = self.env.step(actions)
        moves = {agent: Move(before.percepts[agent], action) for agent, action in taken.items()}
        after = self._scene = self._look(obs, infos, moves)
        outcomes = {
            agent: agents.outcome(
                agent,
                after.percepts[agent],
                rewards.get(agent, 0.0),
                (terminations.get(agent, False), truncations.get(agent, False)),
                infos.get(agent, {}),
            )
            for agent in moves
        }
        if isinstance(sink, AgentStreams):
            self._add_to_streams(sink, moves, outcomes, attached)
        elif moves:
            sink.add((before, after), moves, outcomes, rewards, attached)
        self._has_gap = False
        return result

    def close(self) -> None:
        self._sink.close()
        self.env.close()

    def _look(self, obs: Any, infos: Any, moves: dict[Agent, Move]) -> Scene:
        """The scene of the present agents, and of agents that have just made their last move."""
        agents = self._agents
        percepts: dict[Agent, Percept] = {
            agent: agents.percept(agent, entry("obs", obs, agent), infos.get(agent, {}))
            for agent in self.env.agents
        }
        for agent in moves.keys() - percepts.keys():
            final = entry("obs", obs, agent), infos.get(agent, {})
            percepts[agent] = agents.final_percept(agent, *final, moves[agent].before)
        return Scene(percepts, self._sink.state() if isinstance(self._sink, JointSteps) else {})

    def _add_to_streams(
        self,
        streams: AgentStreams,
        moves: dict[Agent, Move],
        outcomes: dict[Agent, Outcome],
        attached: dict[str, Any],
    ) -> None:
        remaining = set(self.env.agents)
        for agent, move in moves.items():
            own = {name: values.get(agent) for name, values in attached.items()}
            streams.add(agent, move, outcomes[agent], own)
            if agent not in remaining:  # it may have left without a flag
                streams.end_episode(agent)


def _by_agent(value: Any, agents: Iterable[Agent]) -> Any:
    is_one_number = isinstance(value, Real) or getattr(value, "shape", None) == ()
    return dict.fromkeys(agents, value) if is_one_number else value
