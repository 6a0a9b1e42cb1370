"""A population that learns from one buffer, against the same agents each learning alone.

Eight tabular Q-learners, each with its own step size and exploration, cross the 4 x 4 frozen lake.
Only the goal pays, and few episodes get there. With one buffer, the first agent to get there
teaches all the others. Each takes as many steps and updates either way.

python examples/population.py [--steps 400] [--seeds 10]
"""

import argparse

import gymnasium as gym
import numpy as np

import relive
from relive.integrations.gymnasium import record

AGENTS, GAMMA = 8, 0.95


def lake() -> gym.Env:
    return gym.make("FrozenLake-v1", is_slippery=False)


class Agent:
    def __init__(self, buffer: relive.Buffer, rng: np.random.Generator) -> None:
        self.buffer, self.rng, self.q = buffer, rng, np.zeros((16, 4))
        self.step_size, self.epsilon = rng.uniform(0.2, 0.8, 2)
        self.env = record(lake(), buffer)  # with a writer of its own, so episodes never mix
        self.obs, _ = self.env.reset()

    def step(self) -> None:
        values = self.q[self.obs] * (self.rng.random() > self.epsilon)
        action = self.rng.choice(np.flatnonzero(values == values.max()))
        obs, _, terminated, truncated, _ = self.env.step(action)
        self.obs = self.env.reset()[0] if terminated or truncated else obs

        batch = self.buffer.sample(64, gamma=GAMMA)
        target = relive.td_target(batch, self.q[batch.next_obs].max(axis=1))
        self.q[batch.obs, batch.action] += self.step_size * (
            target - self.q[batch.obs, batch.action]
        )

    def reaches_the_goal(self) -> bool:
        env = lake()
        obs, done = env.reset()[0], False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(self.q[obs].argmax())
            done = terminated or truncated
        return reward == 1


def success_rate(shared: bool, steps: int, seed: int) -> float:
    rng, common = np.random.default_rng(seed), relive.Buffer(100_000, seed=seed)
    buffers = [common if shared else relive.Buffer(100_000, seed=seed + i) for i in range(AGENTS)]
    agents = [Agent(buffer, rng) for buffer in buffers]
    for _ in range(steps):
        for agent in agents:
            agent.step()
    return float(np.mean([agent.reaches_the_goal() for agent in agents]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare one shared buffer with one for each.")
    parser.add_argument("--steps", type=int, default=400, help="for each agent")
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    for name, shared in (("one buffer", True), ("a buffer each", False)):
        rate = np.mean([success_rate(shared, options.steps, seed) for seed in range(options.seeds)])
        print(f"{name}: {rate:.0%} of the agents reach the goal")


if __name__ == "__main__":
    main()
