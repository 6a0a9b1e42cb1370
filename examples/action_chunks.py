"""Imitation of a demonstrator who hesitates, by chunks of actions and by one action at a time.

A hand in a plane must touch a cup, and then carry it to a saucer. The demonstrator rests for a few
steps after picking the cup up, as people do, and nothing in the observation says for how long.
Where the hand rests, the commonest next action is to rest on. A chunk sees past the pause.
The absolute error, as in ACT, fits the median action. The squared error fits the mean, which moves.

python examples/action_chunks.py [--seeds 3] [--updates 2000]
"""

import argparse

import numpy as np
import torch
from torch import nn

import relive

SPEED, REACH, TIME_LIMIT = 0.1, 0.1, 100
DEMONSTRATIONS, TESTS = 200, 500
HISTORY, CHUNK = [-1, 0], 16
LOSSES = {"absolute": torch.abs, "squared": torch.square}


class Tables:
    """Many copies of the task, side by side."""

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self.hand, self.cup, self.saucer = rng.uniform(-1, 1, (3, count, 2))
        self.holds = np.zeros(count, bool)

    def observe(self) -> np.ndarray:
        parts = self.cup - self.hand, self.saucer - self.hand, self.holds
        return np.column_stack(parts).astype(np.float32)

    def step(self, action: np.ndarray) -> np.ndarray:
        """Moves the hands, and returns which cups are on their saucers."""
        self.hand += SPEED * action.clip(-1, 1)
        self.holds |= np.linalg.norm(self.cup - self.hand, axis=1) < REACH
        self.cup[self.holds] = self.hand[self.holds]
        return self.holds & (np.linalg.norm(self.saucer - self.hand, axis=1) < REACH)


def demonstrate(seed: int) -> relive.Buffer:
    """Records all tables at once, so consecutive ids belong to different episodes."""
    rng, buffer = np.random.default_rng(seed), relive.Buffer(DEMONSTRATIONS * TIME_LIMIT, seed=seed)
    tables, busy = Tables(DEMONSTRATIONS, rng), np.arange(DEMONSTRATIONS)
    pause = rng.integers(4, 9, DEMONSTRATIONS)
    while len(busy):
        obs = tables.observe()
        way = np.where(tables.holds[:, None], tables.saucer, tables.cup) - tables.hand
        action = way / np.linalg.norm(way, axis=1, keepdims=True).clip(SPEED)
        action = (action + rng.normal(0, 0.2, action.shape)).clip(-1, 1).astype(np.float32)
        action[tables.holds & (pause > 0)] = 0
        pause -= tables.holds
        done = tables.step(action)
        step = obs, action, done * 1.0, tables.observe(), done, np.zeros_like(done)
        buffer.add_batch(*(value[busy] for value in step), streams=busy)
        busy = busy[~done[busy]]
    return buffer


def train(buffer: relive.Buffer, chunk: int, loss: str, updates: int) -> nn.Module:
    policy = nn.Sequential(
        nn.Flatten(),
        nn.Linear(5 * len(HISTORY), 64),
        nn.ReLU(),
        nn.Linear(64, 64),
        nn.ReLU(),
        nn.Linear(64, 2 * chunk),
        nn.Unflatten(1, (chunk, 2)),
    )
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        batch = buffer.sample(128, offsets={"obs": HISTORY, "action": range(chunk)}).to_torch()
        errors = LOSSES[loss](policy(batch.obs) - batch.action)  # (128, chunk, 2)
        optimizer.zero_grad()
        errors[~batch.is_pad["action"]].mean().backward()  # not the actions past an episode's end
        optimizer.step()
        schedule.step()
    return policy


@torch.no_grad()
def success_rate(policy: nn.Module, seed: int) -> float:
    """Plays each chunk to its end before it asks for another."""
    tables = Tables(TESTS, np.random.default_rng([seed, 1]))
    history = [tables.observe()] * len(HISTORY)  # the first one repeats, as it does in a batch
    succeeded, plan = np.zeros(TESTS, bool), []
    for _ in range(TIME_LIMIT):
        plan = plan or list(policy(torch.from_numpy(np.stack(history, 1))).unbind(1))
        succeeded |= tables.step(plan.pop(0).numpy())
        history = [*history[1:], tables.observe()]
    return float(succeeded.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Imitation with and without action chunks.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=2000)
    options = parser.parse_args()
    torch.set_num_threads(1)

    for loss in LOSSES:
        for chunk in (CHUNK, 1):
            results = []
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                policy = train(demonstrate(seed), chunk, loss, options.updates)
                results.append(success_rate(policy, seed))
            rates = ", ".join(f"{rate:.0%}" for rate in results)
            print(f"{loss} error, chunks of {chunk}: succeeds in {rates}", flush=True)


if __name__ == "__main__":
    main()
