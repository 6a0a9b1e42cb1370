"""DQN on MiniGrid's GoToDoor, where only the mission's words say which of four doors is meant.

python examples/minigrid_missions.py [--seed 0]
"""

import argparse
import copy
import time
from functools import cache
from typing import Any

import gymnasium as gym
import minigrid
import numpy as np
import torch
from torch import Tensor, nn

import relive
from relive.integrations.gymnasium import record

gym.register_envs(minigrid)
ENVS, VIEW, WORDS = 16, 5, {"": 0}
ACTIONS = np.array([0, 1, 2, 6])  # left, right, forward and done


@cache
def tokens_of(mission: str) -> list[int]:
    return [WORDS.setdefault(word, len(WORDS)) for word in mission.split()]


class Network(nn.Module):
    def __init__(self, reads: bool) -> None:
        super().__init__()
        self.reads, self.words = reads, nn.Embedding(32, 6)
        nn.init.normal_(self.words.weight, std=0.1)
        self.head = nn.Sequential(
            nn.Linear(3 * VIEW**2, 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, 4),
        )

    def forward(self, obs: dict[str, Any]) -> Tensor:
        kind, colour, _ = torch.as_tensor(obs["image"]).long().flatten(1, 2).unbind(-1)
        tokens = torch.from_numpy(np.array([tokens_of(text) for text in obs["mission"]]))
        wanted = self.words(tokens * self.reads).sum(1)  # how well each colour fits the words
        is_door, is_wall = kind == 4, kind == 2
        return self.head(torch.cat([is_door, is_wall, is_door * wanted.gather(1, colour)], 1))


def make_envs() -> gym.vector.VectorEnv:
    options = {"agent_view_size": VIEW, "max_steps": 20, "vectorization_mode": "sync"}
    return gym.make_vec("MiniGrid-GoToDoor-5x5-v0", ENVS, **options)


@torch.no_grad()
def act(network: Network, obs: Any, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    best = network(obs).argmax(1).numpy()
    return ACTIONS[np.where(rng.random(ENVS) < epsilon, rng.integers(4, size=ENVS), best)]


def train(seed: int, steps: int, reads: bool) -> Network:
    torch.manual_seed(seed)
    buffer, rng, network = (
        relive.Buffer(50_000, seed=seed),
        np.random.default_rng(seed),
        Network(reads),
    )
    envs, target = record(make_envs(), buffer), copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    obs, _ = envs.reset(seed=seed * ENVS)
    for step in range(steps):
        obs = envs.step(act(network, obs, max(0.1, 1 - 2 * step / steps), rng))[0]
        batch = buffer.sample(128, gamma=0.9).to_torch()  # the missions stay strings
        with torch.no_grad():
            goal = relive.td_target(batch, target(batch.next_obs).amax(1))
        values = network(batch.obs).gather(1, batch.action.clamp(max=3)[:, None])[:, 0]
        optimizer.zero_grad()
        (values - goal).square().mean().backward()
        optimizer.step()
        if step % 50 == 0:
            target.load_state_dict(network.state_dict())
    return network


def success_rate(network: Network, steps: int) -> float:
    envs, rng, wins, episodes = make_envs(), np.random.default_rng(0), 0, 0
    obs, _ = envs.reset(seed=10**6)
    for _ in range(steps):
        obs, reward, terminated, truncated, _ = envs.step(act(network, obs, 0.02, rng))
        wins, episodes = wins + np.sum(reward > 0), episodes + np.sum(terminated | truncated)
    return wins / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description="Train DQN to follow MiniGrid's missions.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2500, help="of all envs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name, reads in (("With the mission", True), ("Without it", False)):
        start = time.perf_counter()
        rate = success_rate(train(options.seed, options.steps, reads), options.steps // 10)
        print(f"{name}: {rate:.0%} success, after {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
