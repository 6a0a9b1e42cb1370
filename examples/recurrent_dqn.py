"""Recurrent DQN from prioritized sequences, with burn-in and stored state, in the manner of R2D2.

The task needs memory. An episode's first observation shows a cue, left or right. After a corridor
of 4 to 10 blank steps the agent must name it, for a reward of 1 or -1. The same agent with its
state wiped at every step can only guess.

python examples/recurrent_dqn.py [--rounds 300] [--seed 0]
"""

import argparse
import copy

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import relive

GAMMA = 0.95
HIDDEN = 32
BURN_IN, LENGTH = 3, 8  # shorter than the longest episodes, so the stored state matters
LONGEST = 10


class Network(nn.Module):
    def __init__(self, remembers: bool) -> None:
        super().__init__()
        self.remembers = remembers
        self.cell, self.head = nn.GRUCell(2, HIDDEN), nn.Linear(HIDDEN, 2)

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        state = self.cell(obs, state * self.remembers)
        return self.head(state), state

    def unroll(self, batch: relive.Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Q at `obs` and at `next_obs`, and the state before each step, all `(B, T, ...)`."""
        values, states, state = [], [], batch.state[:, 0]
        for t in range(BURN_IN + LENGTH):
            # Padding before an episode's start must leave no trace in the state.
            states.append(state := torch.where(batch.is_first[:, t, None], 0, state))
            with torch.set_grad_enabled(t >= BURN_IN and torch.is_grad_enabled()):
                value, state = self(batch.obs[:, t], state)
            values.append(value)
        after = torch.stack([*states[1:], state], 1)
        next_values, _ = self(batch.next_obs.flatten(0, 1), after.flatten(0, 1))
        return torch.stack(values, 1), next_values.view(*after.shape[:2], 2), torch.stack(states, 1)


@torch.no_grad()
def play(
    q: Network, episodes: int, rng: np.random.Generator, buffer: relive.Buffer | None
) -> float:
    """Plays episodes side by side, and returns the share answered right. A buffer adds noise."""
    cue, corridor = rng.integers(2, size=episodes), rng.integers(4, LONGEST + 1, size=episodes)

    def observe(t: int) -> np.ndarray:
        return np.stack([(2 * cue - 1) * (t == 0), corridor == t], 1).astype(np.float32)

    state, right = torch.zeros(episodes, HIDDEN), 0
    for t in range(LONGEST + 1):
        values, next_state = q(torch.from_numpy(observe(t)), state)
        action = values.argmax(1).numpy()
        if buffer is not None:
            action = np.where(rng.random(episodes) < 0.2, rng.integers(2, size=episodes), action)
        asked, live = corridor == t, np.flatnonzero(corridor >= t)
        reward = asked * np.where(action == cue, 1, -1)
        if buffer is not None:
            step = observe(t), action, reward, observe(t + 1), asked, np.zeros(episodes, bool)
            buffer.add_batch(*(part[live] for part in step), streams=live, state=state[live])
        state, right = next_state, right + (reward > 0).sum()
    return right / episodes


def train(remembers: bool, rounds: int, seed: int) -> float:
    torch.manual_seed(seed)
    rng, q = np.random.default_rng(seed), Network(remembers)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), lr=3e-3)
    buffer = relive.Buffer(20_000, sampler=relive.Prioritized(alpha=0.9, beta=0.6), seed=seed)

    for _ in tqdm(range(rounds), unit="round", disable=None):
        play(q, 16, rng, buffer)
        for _ in range(4):
            batch = buffer.sample_sequences(64, LENGTH, burn_in=BURN_IN, gamma=GAMMA).to_torch()
            values, _, states = q.unroll(batch)
            with torch.no_grad():
                wanted = relive.td_target(batch, target.unroll(batch)[1].amax(2))
            errors = (wanted - values.gather(2, batch.action[..., None])[..., 0])[:, BURN_IN:]
            valid = batch.valid[:, BURN_IN:]
            optimizer.zero_grad()
            ((batch.weight[:, None] * errors**2)[valid]).mean().backward()
            optimizer.step()

            buffer.update_priorities(batch.anchor_id, relive.sequence_priority(errors, valid))
            buffer.update(batch.id, state=states)  # fresher than the states that were stored
        for follower, leader in zip(target.parameters(), q.parameters(), strict=True):
            follower.data.lerp_(leader.data, 0.2)
    return play(q, 2000, rng, None)


def main() -> None:
    parser = argparse.ArgumentParser(description="DQN with and without memory on a recall task.")
    parser.add_argument("--rounds", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name, remembers in (("with memory", True), ("without memory", False)):
        print(f"{name}: {train(remembers, options.rounds, options.seed):.0%} right", flush=True)


if __name__ == "__main__":
    main()
