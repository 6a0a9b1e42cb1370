"""A recurrent model of CartPole, trained on arrival rows, that foresees how an episode ends.

It sees no velocities, and so has to infer them from the rows before.

python examples/world_model.py [--seed 0]
"""

import argparse
import time

import gymnasium as gym
import torch
from torch import Tensor, nn

import relive
from relive.integrations.gymnasium import record

ENVS, HIDDEN, BURN_IN = 64, 64, 4
UNITS = torch.tensor([0.1, 0.05])  # of the cart's position and the pole's angle


def collect(seed: int, steps: int) -> relive.Buffer:
    buffer = relive.Buffer(steps, seed=seed)
    envs = record(gym.make_vec("CartPole-v1", ENVS, vectorization_mode="sync"), buffer)
    envs.reset(seed=seed)
    envs.action_space.seed(seed)
    while len(buffer) < steps:
        envs.step(envs.action_space.sample())
    return buffer


def positions(batch: relive.Batch) -> Tensor:
    return batch.obs[..., ::2] / UNITS


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.GRU(5, HIDDEN, batch_first=True)
        self.head = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 3))

    def forward(self, batch: relive.Batch) -> tuple[Tensor, Tensor]:
        """The positions and the logit of termination, for each row but the first.

        A row has the action that led to it, so that goes with the observation of the row before.
        """
        seen, push = positions(batch)[:, :-1], 2 * batch.action[:, 1:, None] - 1
        marks = torch.stack([batch.valid, batch.is_first], -1)[:, :-1]
        outputs = self.head(self.memory(torch.cat([seen, push, marks], -1))[0])
        return seen + outputs[..., :2], 10 * outputs[..., 2]


def train(buffer: relive.Buffer, updates: int) -> Model:
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    options = {"length": 8, "burn_in": BURN_IN, "align": "arrival", "device": "cpu"}
    with buffer.batches(64, **options) as batches:
        for update, batch in zip(range(updates), batches, strict=False):
            (guess, logit), rows = model(batch), batch[:, 1:]
            errors = (guess - positions(rows)).square().sum(-1)
            surprise = nn.functional.binary_cross_entropy_with_logits(
                logit, rows.terminated.float(), reduction="none"
            )
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - update / updates)
            optimizer.zero_grad()
            scored = (rows.id >= 0)[:, BURN_IN - 1 :]  # nothing leads to a front row
            (10 * errors + surprise)[:, BURN_IN - 1 :][scored].mean().backward()
            optimizer.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small world model on CartPole.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=3000)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)

    start = time.perf_counter()
    model = train(collect(options.seed, 30_000), options.updates)
    fresh = collect(options.seed + 1000, 10_000)
    batch = fresh.get_sequences(fresh.ids(), 1, burn_in=8, align="arrival").to_torch()
    batch = batch[batch.id[:, -1] >= 0]
    with torch.no_grad():
        guess, logit = (output[:, -1] for output in model(batch))
    ends, foreseen = batch.terminated[:, -1], logit > 0
    before, final = positions(batch)[ends, -2:].unbind(1)
    error = (guess[ends] - final).norm(dim=1).mean() / (before - final).norm(dim=1).mean()
    print(
        f"Of {int(ends.sum())} fresh terminations it foresees {foreseen[ends].float().mean():.0%}, "
        f"and {ends[foreseen].float().mean():.0%} of its alarms are true. Its error in the final "
        f"observation is {error:.1%} of the last step's move, after "
        f"{time.perf_counter() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
