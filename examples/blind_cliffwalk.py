"""Blind Cliffwalk, from "Prioritized Experience Replay" (Schaul et al., 2016, section 3).

A chain of n states has one right action in each. The wrong one ends the episode, and only the last
right one pays. The buffer holds all 2^n action sequences, so one step in about 2^(n+1) has a
reward. The question is how many single-step updates Q-learning needs under each sampler.

python examples/blind_cliffwalk.py [--largest 12] [--seeds 10] [--plot blind_cliffwalk.png]
"""

import argparse
import itertools

import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

import relive

# The paper gives no settings for this task. One update at a time needs no importance weights.
SAMPLERS = {
    "uniform": relive.Uniform(),
    "proportional": relive.Prioritized(alpha=0.6, beta=0, eps=1e-4),
    "rank-based": relive.RankPrioritized(alpha=0.7, beta=0),
}
STEP_SIZE = 0.25


def right_action(state: int) -> int:
    return state % 2


def fill(buffer: relive.Buffer, n: int, rng: np.random.Generator) -> None:
    for actions in rng.permutation(list(itertools.product((0, 1), repeat=n))).tolist():
        for state, action in enumerate(actions):
            right, last = action == right_action(state), state == n - 1
            buffer.add(
                state, action, int(right and last), (state + 1) % n, last or not right, False
            )
            if not right:
                break


def updates_to_converge(name: str, n: int, seed: int) -> int:
    """Linear Q-learning on one-hot features and a constant, until the squared error is 1e-3."""
    rng, gamma = np.random.default_rng(seed), 1 - 1 / n
    buffer = relive.Buffer(2 ** (n + 1) - 2, sampler=SAMPLERS[name], seed=seed)
    fill(buffer, n, rng)
    true_q = np.zeros((n, 2))
    for state in range(n):
        true_q[state, right_action(state)] = gamma ** (n - 1 - state)
    weights, bias = rng.normal(0, 0.1, (n, 2)), rng.normal(0, 0.1)

    updates = 0
    while ((weights + bias - true_q) ** 2).mean() >= 1e-3:
        batch = buffer.sample(1, gamma=gamma)
        taken = batch.obs[0], batch.action[0]
        target = relive.td_target(batch, weights[batch.next_obs].max(1) + bias)[0]
        error = target - (weights[taken] + bias)
        weights[taken] += STEP_SIZE * error
        bias += STEP_SIZE * error
        if name != "uniform":
            buffer.update_priorities(batch.id, error)
        updates += 1
    return updates


def plot(sizes: list[int], results: dict[str, np.ndarray], path: str) -> None:
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    stored = [2 ** (n + 1) - 2 for n in sizes]
    for name, updates in results.items():
        axes.loglog(stored, np.median(updates, axis=1), marker="o", label=name)
        axes.fill_between(stored, updates.min(axis=1), updates.max(axis=1), alpha=0.2)
    axes.set(xlabel="steps in the buffer", ylabel="updates to converge")
    axes.set_title("Blind Cliffwalk: median and range over seeds")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare samplers on Blind Cliffwalk.")
    parser.add_argument("--largest", type=int, default=12, help="the longest chain")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--plot", default="blind_cliffwalk.png")
    options = parser.parse_args()

    sizes = list(range(2, options.largest + 1, 2))
    runs = list(itertools.product(SAMPLERS, sizes, range(options.seeds)))
    updates = np.array([updates_to_converge(*run) for run in tqdm(runs, disable=None)])
    results = dict(zip(SAMPLERS, updates.reshape(len(SAMPLERS), len(sizes), -1), strict=True))
    plot(sizes, results, options.plot)

    print(" n" + "".join(f"{name:>22}" for name in SAMPLERS))
    for row, n in enumerate(sizes):
        medians = [np.median(results[name][row]) for name in SAMPLERS]
        print(f"{n:>2}" + "".join(f"{m:>14,.0f} ({medians[0] / m:4.1f}x)" for m in medians))
    print(f"Median updates, and the gain over uniform. The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
