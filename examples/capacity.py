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
STEPS, GAMMA, STEP_SIZE = 30_000, 0.95, 0.2  # steps on each lake


def quality(env: gym.Env, policy: np.ndarray) -> float:
    """The policy's value at the start as a share of the best, from the lake's table of outcomes."""
    moves, rewards = np.zeros((16, 4, 16)), np.zeros((16, 4))
    for at in np.ndindex(16, 4):
        for chance, to, reward, ended in env.unwrapped.P[at[0]][at[1]]:
            moves[at][to] += chance * (not ended)
            rewards[at] += chance * reward
    value, best = np.zeros((2, 16))
    for _ in range(200):
        value = (rewards + GAMMA * moves @ value)[np.arange(16), policy]
        best = (rewards + GAMMA * moves @ best).max(axis=1)
    return float(value[0] / best[0])


def quality_after_each_lake(capacity: int, seed: int) -> list[float]:
    buffer, q, results = relive.Buffer(capacity, seed=seed), np.zeros((16, 4)), []
    for lake in LAKES:
        env = record(gym.make("FrozenLake-v1", desc=lake), buffer)
        env.reset(seed=seed)
        for step, action in enumerate(np.random.default_rng(seed).integers(4, size=STEPS)):
            if any(env.step(action)[2:4]):
                env.reset()
            if step % 50 == 0:
                batch = buffer.sample(2048, gamma=GAMMA)
                target = relive.td_target(batch, q.max(axis=1)[batch.next_obs])
                pair = batch.obs * 4 + batch.action
                errors = np.bincount(pair, target - q.flat[pair], 64)
                q += STEP_SIZE * (errors / np.bincount(pair, minlength=64).clip(1)).reshape(16, 4)
        results.append(quality(env, q.argmax(axis=1)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Plot the quality of the policy against the capacity."
    )
    parser.add_argument(
        "--capacities", type=int, nargs="+", default=[30, 300, 3000, 10_000, 30_000, 60_000]
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", default="capacity.png")
    options = parser.parse_args()

    runs = [
        [quality_after_each_lake(c, seed) for seed in range(options.seeds)]
        for c in options.capacities
    ]
    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for shares, label in zip(np.transpose(runs), ("before the change", "after it"), strict=True):
        axes.semilogx(options.capacities, shares.mean(0), marker="o", label=label)
        axes.fill_between(options.capacities, shares.min(0), shares.max(0), alpha=0.2)
    axes.set(xlabel="capacity", ylabel="value, as a share of the best", ylim=(0, None))
    axes.set_title("Frozen lake: mean and range over seeds")
    axes.legend()
    figure.savefig(options.plot, dpi=120)
    for capacity, (before, after) in zip(options.capacities, np.mean(runs, axis=1), strict=True):
        print(
            f"capacity {capacity:>6,}: {before:.0%} of the best, and {after:.0%} after the change"
        )


if __name__ == "__main__":
    main()
