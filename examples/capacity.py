"""Learning against capacity: tabular Q-learning on the slippery frozen lake, from random play.

A small buffer replays a few lucky or unlucky steps over and over. A large one is slow to forget,
which matters here because the goal and a hole swap places halfway through.

python examples/capacity.py [--seeds 10] [--plot capacity.png]
"""

import argparse

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

import relive
from relive.integrations.gymnasium import record

LAKES = ["SFFF", "FHFH", "FFFH", "HFFG"], ["SFFF", "FHFH", "FFFH", "GFFH"]
STEPS, GAMMA, STEP_SIZE = 15_000, 0.9, 0.05  # steps on each lake


def true_q(env: gym.Env) -> np.ndarray:
    """By value iteration on the lake's own table of outcomes."""
    outcomes, q = env.unwrapped.P, np.zeros((16, 4))
    for _ in range(100):
        for state, action in np.ndindex(16, 4):
            terms = (
                p * (r + GAMMA * q[to].max() * (not end))
                for p, to, r, end in outcomes[state][action]
            )
            q[state, action] = sum(terms)
    return q


def errors_after_each_lake(capacity: int, seed: int) -> list[float]:
    buffer, q, errors = relive.Buffer(capacity, seed=seed), np.zeros((16, 4)), []
    for lake in LAKES:
        env = record(gym.make("FrozenLake-v1", desc=lake), buffer)
        env.reset(seed=seed)
        for step, action in enumerate(np.random.default_rng(seed).integers(4, size=STEPS)):
            if any(env.step(action)[2:4]):
                env.reset()
            if step % 4 == 0:
                batch = buffer.sample(256, gamma=GAMMA)
                target = batch.reward + batch.discount * q[batch.next_obs].max(axis=1)
                q[batch.obs, batch.action] += STEP_SIZE * (target - q[batch.obs, batch.action])
        errors.append(float(np.abs(q - true_q(env)).mean()))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description="Plot the error in Q against the capacity.")
    parser.add_argument(
        "--capacities", type=int, nargs="+", default=[10, 100, 1000, 3000, 10_000, 30_000]
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", default="capacity.png")
    options = parser.parse_args()

    runs = [
        [errors_after_each_lake(c, seed) for seed in range(options.seeds)]
        for c in options.capacities
    ]
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for errors, label in zip(np.transpose(runs), ("before the change", "after it"), strict=True):
        axes.semilogx(options.capacities, errors.mean(0), marker="o", label=label)
        axes.fill_between(options.capacities, errors.min(0), errors.max(0), alpha=0.2)
    axes.set(xlabel="capacity", ylabel="mean absolute error in Q", ylim=(0, None))
    axes.set_title("Frozen lake: mean and range over seeds")
    axes.legend()
    figure.savefig(options.plot, dpi=120)
    for capacity, (before, after) in zip(options.capacities, np.mean(runs, axis=1), strict=True):
        print(f"capacity {capacity:>6,}: error {before:.4f}, and {after:.4f} after the change")


if __name__ == "__main__":
    main()
