"""A parallel env in which agents join late, die early or run out of time, with unequal spaces."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv


class Arena(ParallelEnv):
    """It overwrites the arrays that it has handed out, and gives no mask to a finished agent."""

    metadata, render_mode = {"name": "arena_v0", "is_parallelizable": True}, None

    def __init__(self, joins_at=2):
        self.possible_agents, self.joins_at = ["scout", "tank", "medic"], joins_at
        line = Box(-99, 99, (2,), np.float32)
        self.observation_spaces = {
            "scout": line,
            "tank": Dict(near=Box(-99, 99, (3,), np.float32)),
            "medic": line,
        }
        self.action_spaces = {"scout": Discrete(2), "tank": Discrete(3), "medic": Discrete(4)}
        self.state_space = Box(0, 99, (1,), np.int64)
        self.arrays = {
            a: np.zeros(3 if a == "tank" else 2, np.float32) for a in self.possible_agents
        }
        self.rng = np.random.default_rng(0)

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def state(self):
        return np.array([self.time])

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, self.possible_agents[: 2 + (self.joins_at == 0)]
        return self.look(self.agents)

    def step(self, actions):
        self.time += 1
        fates = {a: self.rng.choice(["on"] * 6 + ["dies", "times out"]) for a in self.agents}
        if self.time == self.joins_at:
            fates["medic"] = "on"
        self.agents = [agent for agent, fate in fates.items() if fate == "on"]
        obs, infos = self.look(fates)
        rewards = {a: float(actions[a] + self.time) if a in actions else 0.0 for a in fates}
        flags = ({a: fate == end for a, fate in fates.items()} for end in ("dies", "times out"))
        return obs, rewards, *flags, infos

    def look(self, agents):
        obs, infos = {}, {agent: {"hits": self.time / 2} for agent in agents}
        for agent in agents:
            array = self.arrays[agent]
            array[:] = self.rng.integers(1, 99, len(array))
            obs[agent] = {"near": array} if agent == "tank" else array
            if agent in self.agents:
                mask = np.ones(self.action_spaces[agent].n, np.int8)
                mask[self.time % len(mask)] = 0
                infos[agent]["action_mask"] = mask
        return obs, infos
