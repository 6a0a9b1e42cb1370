"""DQN on CartPole-v1 from a relive buffer: vector envs, priorities and 3-step returns.

python examples/dqn_cartpole.py [--seed 0] [--plot dqn_cartpole.png]
"""

import argparse
import copy
import time

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import relive
from relive.integrations.gymnasium import record

ENVS = 8
GAMMA = 0.99
WARM_UP = 1_000  # steps before learning starts
EXPLORE = 10_000  # steps over which epsilon falls
EVALUATE_EVERY = 2_000
SOLVED, PERFECT = 475, 500  # mean returns over 20 greedy episodes


class Agent:
    """Double DQN with a slowly following target network."""

    def __init__(self, seed: int, width: int = 128) -> None:
        torch.manual_seed(seed)
        self.rng = np.random.default_rng(seed)
        self.q = nn.Sequential(
            nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)
        )
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), lr=1e-3, fused=True)

    @torch.no_grad()
    def act(self, obs: np.ndarray, epsilon: float = 0.0) -> np.ndarray:
        greedy = self.q(torch.from_numpy(obs)).argmax(1).numpy()
        explore = self.rng.random(len(obs)) < epsilon
        return np.where(explore, self.rng.integers(2, size=len(obs)), greedy)

    def learn(self, batch: relive.Batch) -> torch.Tensor:
        """Takes one gradient step on a batch of tensors, and returns its TD errors."""
        with torch.no_grad():
            best = self.q(batch.next_obs).argmax(1, keepdim=True)
            # This already allows for terminations, time limits and short windows.
            target = relive.td_target(batch, self.target(batch.next_obs).gather(1, best))
        value = self.q(batch.obs).gather(1, batch.action[:, None])[:, 0]
        losses = nn.functional.huber_loss(value, target, reduction="none")
        self.optimizer.zero_grad()
        (batch.weight * losses).mean().backward()
        self.optimizer.step()
        for follower, leader in zip(self.target.parameters(), self.q.parameters(), strict=True):
            follower.data.lerp_(leader.data, 0.01)
        return target - value


def evaluate(agent: Agent, seed: int, episodes: int = 20) -> float:
    envs = gym.make_vec("CartPole-v1", episodes)
    obs, _ = envs.reset(seed=seed)
    returns, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(agent.act(obs))
        returns += reward * running
        running &= ~(terminated | truncated)
    return float(returns.mean())


def train(seed: int, max_steps: int) -> tuple[Agent, dict[int, float]]:
    """Returns the agent, and its evaluations by the number of steps taken."""
    buffer = relive.Buffer(100_000, sampler=relive.Prioritized(alpha=0.6), seed=seed)
    envs = record(gym.make_vec("CartPole-v1", ENVS), buffer)  # each step now lands in the buffer
    agent, curve = Agent(seed), {}
    obs, _ = envs.reset(seed=seed)

    with tqdm(total=max_steps, unit="step", disable=None) as progress:
        for steps in range(ENVS, max_steps + 1, ENVS):
            obs, *_ = envs.step(agent.act(obs, epsilon=max(0.05, 1 - steps / EXPLORE)))
            for _ in range(2 if steps >= WARM_UP else 0):
                beta = 0.4 + 0.6 * steps / max_steps
                batch = buffer.sample(128, n_step=3, gamma=GAMMA, beta=beta).to_torch()
                buffer.update_priorities(batch.id, agent.learn(batch))

            progress.update(ENVS)
            if steps % EVALUATE_EVERY == 0:
                curve[steps] = evaluate(agent, seed=seed + steps)
                progress.set_postfix(mean_return=curve[steps])
                if list(curve.values())[-3:] == [PERFECT] * 3:  # thrice in a row is no fluke
                    break
    return agent, curve


def plot(curve: dict[int, float], path: str) -> None:
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    axes.plot(list(curve), list(curve.values()), marker="o")
    axes.axhline(SOLVED, color="gray", linestyle="--", label="solved")
    axes.set(xlabel="environment steps", ylabel="mean return of 20 episodes", ylim=(0, 520))
    axes.set_title("DQN on CartPole-v1, prioritized and 3-step")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train DQN on CartPole-v1.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-steps", type=int, default=200_000)
    parser.add_argument("--plot", default="dqn_cartpole.png")
    options = parser.parse_args()
    torch.set_num_threads(1)

    start = time.perf_counter()
    agent, curve = train(options.seed, options.max_steps)
    seconds = time.perf_counter() - start
    plot(curve, options.plot)
    print(
        f"Mean return {evaluate(agent, seed=options.seed + 1):.1f} over 20 fresh episodes, after "
        f"{max(curve, default=0):,} steps and {seconds:.0f} s. The curve is in {options.plot}."
    )


if __name__ == "__main__":
    main()
