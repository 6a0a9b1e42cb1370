"""DQN on a combination lock, whose ring turns over many times between two successes.

python examples/rare_success.py [--capacity 1000] [--seeds 5]

Only ten right digits in a row pay, which chance finds once in 10,240 steps. All three agents have
the same room for steps, and one gives a tenth of that to an `Archive` of its best episodes.
"""

import argparse
import copy
import itertools

import matplotlib.pyplot as plt
import numpy as np
import torch
from tqdm import tqdm

import relive

AGENTS = ("uniform", "prioritized", "archive")
GAMMA, TEMPERATURE, BATCH_SIZE, EPISODES_PER_TARGET = 0.95, 0.1, 64, 10


def play(values: np.ndarray, code: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """One episode by softmax. A state is twice the position, plus 1 once a digit was wrong."""
    choices = (values / TEMPERATURE + rng.gumbel(size=values.shape)).argmax(1)
    states = [0]
    for position, digit in enumerate(code):
        states.append(2 * position + 2 + (states[-1] % 2 or choices[states[-1]] != digit))
    is_last = np.arange(len(code)) == len(code) - 1
    return {
        "obs": np.array(states[:-1]),
        "action": choices[states[:-1]],
        "reward": is_last * (states[-1] % 2 == 0),
        "next_obs": np.array(states[1:]),
        "terminated": is_last,
        "truncated": np.zeros_like(is_last),
    }


def train(agent: str, seed: int, capacity: int, digits: int, episodes: int) -> np.ndarray:
    """Whether each episode opened the lock."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    code, all_states = rng.integers(2, size=digits), torch.eye(2 * digits + 2)
    network = torch.nn.Sequential(
        torch.nn.Linear(len(all_states), 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
    )
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 2e-3)

    sampler = relive.Prioritized() if agent == "prioritized" else relive.Uniform()
    in_archive = capacity // 10 if agent == "archive" else 0
    source = buffer = relive.Buffer(capacity - in_archive, sampler=sampler, seed=seed)
    if in_archive:
        archive = relive.Archive(in_archive, score=lambda episode: episode.reward.sum(), seed=seed)
        source = relive.Mixture({"recent": (buffer, 0.75), "best": (archive, 0.25)}, seed=seed)

    successes = np.zeros(episodes, bool)
    for number in range(episodes):
        episode = play(network(all_states).detach().numpy(), code, rng)
        successes[number] = episode["reward"].any()
        buffer.extend(**episode)
        if in_archive:
            archive.collect(buffer)
        batch = source.sample(BATCH_SIZE, gamma=GAMMA).to_torch()
        with torch.no_grad():
            wanted = relive.td_target(batch, target(all_states).amax(1)[batch.next_obs])
        errors = network(all_states)[batch.obs, batch.action] - wanted
        optimizer.zero_grad()
        (batch.weight * errors**2).mean().backward()
        optimizer.step()
        if agent == "prioritized":
            buffer.update_priorities(batch.id, errors)
        if number % EPISODES_PER_TARGET == 0:
            target.load_state_dict(network.state_dict())
    return successes


def plot(rates: dict[str, np.ndarray], steps: np.ndarray, path: str) -> None:
    figure, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    for agent, by_seed in rates.items():
        (line,) = axes.plot(steps, by_seed.mean(0), label=agent, linewidth=2)
        axes.plot(steps, by_seed.T, color=line.get_color(), alpha=0.25, linewidth=0.8)
    axes.set(xlabel="steps", ylabel="share of episodes that open the lock")
    axes.set_title("A rare success: the mean, and each seed")
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Compare an archive with plain and prioritized replay."
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--capacity", type=int, default=1000)
    parser.add_argument("--digits", type=int, default=10)
    parser.add_argument("--hundreds", type=int, default=25, help="of episodes, for each run")
    parser.add_argument("--plot", default="rare_success.png")
    options = parser.parse_args()
    torch.set_num_threads(1)

    runs = list(itertools.product(AGENTS, range(options.seeds)))
    results = [
        train(*run, options.capacity, options.digits, 100 * options.hundreds)
        for run in tqdm(runs, disable=None)
    ]
    by_hundred = np.reshape(results, (len(AGENTS), options.seeds, -1, 100)).mean(-1)
    rates = dict(zip(AGENTS, by_hundred, strict=True))
    steps = 100 * options.digits * np.arange(1, options.hundreds + 1)
    plot(rates, steps, options.plot)
    for agent, by_seed in rates.items():
        solved = (steps[seed >= 0.9] for seed in by_seed)
        print(f"{agent:<12}" + "".join(f"{at[0]:>9,}" if len(at) else "    never" for at in solved))
    print(f"Steps until 90% of episodes succeed, by seed. The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
