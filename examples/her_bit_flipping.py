"""Bit flipping, from "Hindsight Experience Replay" (Andrychowicz et al., 2017, section 3.1).

Action i flips bit i. The agent has n steps to turn a random start into a random goal, and gets -1
for each step that doesn't. With more than about 13 bits it never succeeds by chance, so plain DQN
has nothing to learn from. Hindsight pretends that what it did reach was the goal.

python examples/her_bit_flipping.py [--bits 20] [--tuned] [--seconds 300] [--plot FILE]
"""

import argparse
import copy
import time
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import relive

GAMMA = 0.98
EPISODES, UPDATES = 16, 40  # in each cycle
EPSILON = 0.2
SOLVED = 0.98  # the success rate at which training stops


class Settings(NamedTuple):
    batch_size: int
    target_rate: float
    # Advantage learning (Bellemare et al., 2016) lowers an action's target by this share of its gap
    # to the best. With many bits, noise would otherwise hide which flips are the good ones.
    gap_share: float
    # Episodes begin with two steps and gain one every ten cycles, so that the first goals are near.
    grows: bool


PAPER = Settings(batch_size=128, target_rate=0.05, gap_share=0, grows=False)
TUNED = Settings(batch_size=256, target_rate=0.2, gap_share=0.9, grows=True)


def reached(achieved: np.ndarray, desired: np.ndarray, info: Any = None) -> np.ndarray:
    return (achieved == desired).all(axis=1)


def reward(achieved: np.ndarray, desired: np.ndarray, info: Any = None) -> np.ndarray:
    return reached(achieved, desired) - 1.0


class Network(nn.Module):
    """One hidden layer of 256, as in the paper, with a dueling head."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, 1 + bits))

    def forward(self, obs: dict[str, Any]) -> torch.Tensor:
        bits = np.hstack([obs["achieved_goal"], obs["desired_goal"]])
        out = self.layers(torch.from_numpy(bits * np.float32(2) - 1))
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)


@torch.no_grad()
def play(
    q: Network,
    bits: int,
    episodes: int,
    steps: int,
    rng: np.random.Generator,
    buffer: relive.Buffer | None,
) -> float:
    """Plays episodes side by side, and returns the success rate. With a buffer it explores."""
    state, goal = rng.random((2, episodes, bits)) < 0.5
    playing = np.arange(episodes)
    for t in range(steps):
        obs = {"achieved_goal": state, "desired_goal": goal}
        action = q(obs).argmax(1).numpy()
        if buffer is not None:
            explore = rng.random(len(action)) < EPSILON
            action[explore] = rng.integers(bits, size=explore.sum())
        state = state ^ (np.arange(bits) == action[:, None])
        won = reached(state, goal)
        if buffer is not None:
            next_obs, out_of_time = obs | {"achieved_goal": state}, ~won & (t == steps - 1)
            buffer.add_batch(obs, action, won - 1.0, next_obs, won, out_of_time, streams=playing)
        state, goal, playing = state[~won], goal[~won], playing[~won]
    return 1 - len(playing) / episodes


def train(
    bits: int,
    settings: Settings,
    hindsight: relive.Hindsight | None,
    cycles: int,
    seconds: float,
    seed: int,
) -> dict[int, float]:
    """Returns the success rate by the number of cycles done."""
    torch.manual_seed(seed)
    rng, buffer = np.random.default_rng(seed), relive.Buffer(1_000_000, seed=seed)
    q = Network(bits)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=1e-3, fused=True)
    curve, deadline = {}, time.perf_counter() + seconds

    for cycle in (progress := tqdm(range(1, cycles + 1), unit="cycle", disable=None)):
        steps = min(2 + cycle // 10, bits) if settings.grows else bits
        play(q, bits, EPISODES * bits // steps, steps, rng, buffer)
        for _ in range(UPDATES):
            batch = buffer.sample(settings.batch_size, gamma=GAMMA, hindsight=hindsight)
            tensors = batch.to_torch()
            taken = tensors.action[:, None]
            with torch.no_grad():
                future = target(batch.next_obs).gather(1, q(batch.next_obs).argmax(1, True))[:, 0]
                wanted = relive.td_target(tensors, future).clamp(-1 / (1 - GAMMA), 0)
                if settings.gap_share:
                    values = target(batch.obs)
                    wanted -= settings.gap_share * (values.amax(1) - values.gather(1, taken)[:, 0])
            value = q(batch.obs).gather(1, taken)[:, 0]
            optimizer.zero_grad()
            nn.functional.mse_loss(value, wanted).backward()
            optimizer.step()
        for follower, leader in zip(target.parameters(), q.parameters(), strict=True):
            follower.data.lerp_(leader.data, settings.target_rate)

        if cycle % 25 == 0 or cycle == cycles:
            curve[cycle] = play(q, bits, 500, bits, rng, None)
            progress.set_postfix(success=curve[cycle])
            if curve[cycle] >= SOLVED or time.perf_counter() > deadline:
                break
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description="DQN on bit flipping, with and without hindsight.")
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--tuned", action="store_true", help="settings for more than 60 bits")
    parser.add_argument("--cycles", type=int, default=100_000, help="the most for each agent")
    parser.add_argument("--seconds", type=float, default=300, help="the most for each agent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="her_bit_flipping.png")
    options = parser.parse_args()
    torch.set_num_threads(1)

    figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
    hindsight = relive.Hindsight(reward, strategy="future", ratio=0.8, terminated_fn=reached)
    cycles, settings = options.cycles, TUNED if options.tuned else PAPER
    for name, relabelling in (("DQN with hindsight", hindsight), ("plain DQN", None)):
        start = time.perf_counter()
        curve = train(options.bits, settings, relabelling, cycles, options.seconds, options.seed)
        cycles = max(curve)  # plain DQN gets as much experience
        print(
            f"{name}: {curve[cycles]:.0%} success after {cycles:,} cycles "
            f"and {time.perf_counter() - start:.0f} s",
            flush=True,
        )
        axes.plot(list(curve), list(curve.values()), label=name)
    axes.set(xlabel=f"cycles of {UPDATES} updates", ylabel="success rate", ylim=(-0.03, 1.03))
    axes.set_title(f"Bit flipping with {options.bits} bits")
    axes.legend()
    figure.savefig(options.plot, dpi=120)


if __name__ == "__main__":
    main()
