"""VDN (Sunehag et al., 2017) on simple_spread, from padded episodes of joint steps.

python examples/vdn_spread.py [--seed 0]
"""

import argparse
import copy
import time
from typing import Any

import numpy as np
import torch
from mpe2 import simple_spread_v4
from torch import Tensor, nn

import relive
from relive.integrations.pettingzoo import record

ACTIONS = 5


def action_values(network: nn.Module, obs: dict[str, Any]) -> Tensor:
    """`(..., agents, actions)`, from one network that all agents share."""
    return network(torch.stack([torch.as_tensor(own) for own in obs.values()], -2))


@torch.no_grad()
def play(env: Any, network: nn.Module, epsilon: float, rng: np.random.Generator) -> float:
    """One episode. Returns the mean of the agents' returns."""
    obs, total = env.reset(seed=int(rng.integers(2**31)))[0], 0.0
    while env.agents:
        best = action_values(network, obs).argmax(-1).numpy()
        actions = np.where(
            rng.random(len(obs)) < epsilon, rng.integers(ACTIONS, size=len(obs)), best
        )
        obs, rewards, *_ = env.step(dict(zip(obs, actions, strict=True)))
        total += np.mean(list(rewards.values()))
    return total


def team_loss(network: nn.Module, target: nn.Module, batch: relive.Batch) -> Tensor:
    with torch.no_grad():
        best = action_values(network, batch.next_obs).argmax(-1, keepdim=True)
        later = action_values(target, batch.next_obs).gather(-1, best)[..., 0]
        goals = relive.td_target(batch, later * batch.next_alive)  # one for each agent
    actions = torch.stack(list(batch.action.values()), -1)
    values = action_values(network, batch.obs).gather(-1, actions[..., None])[..., 0]
    return (values * batch.alive - goals).sum(-1)[batch.valid].square().mean()


def train(seed: int, episodes: int) -> nn.Module:
    buffer, rng = relive.Buffer(100_000, seed=seed), np.random.default_rng(seed)
    env = record(simple_spread_v4.parallel_env(), buffer)
    network = nn.Sequential(
        nn.Linear(18, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ACTIONS)
    )
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 2e-3, fused=True)
    for episode in range(episodes):
        play(env, network, max(0.1, 1 - 2 * episode / episodes), rng)
        for _ in range(4):
            batch = buffer.sample_padded_episodes(16, replace=True, n_step=3, gamma=0.85)
            optimizer.zero_grad()
            team_loss(network, target, batch.to_torch()).backward()
            optimizer.step()
        if episode % 10 == 0:
            target.load_state_dict(network.state_dict())
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description="Train VDN on simple_spread.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=1500)
    parser.add_argument("--tests", type=int, default=200, help="episodes")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)

    start = time.perf_counter()
    network, env = train(options.seed, options.episodes), simple_spread_v4.parallel_env()
    learned, at_random = (
        np.mean(
            [play(env, network, epsilon, np.random.default_rng(n)) for n in range(options.tests)]
        )
        for epsilon in (0, 1)
    )
    print(
        f"Mean return {learned:.1f}, where random play gets {at_random:.1f} from the same starts, "
        f"after {time.perf_counter() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
