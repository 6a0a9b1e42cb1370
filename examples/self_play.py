"""One DQN plays both sides of tic-tac-toe, and then a player who moves at random.

python examples/self_play.py [--seed 0]
"""

import argparse
import copy
import time
from typing import Any

import numpy as np
import pettingzoo
import torch
from torch import Tensor, nn

import relive
from relive.integrations.pettingzoo import record


def legal_values(network: nn.Module, obs: dict[str, Any]) -> Tensor:
    board, mask = (torch.as_tensor(obs[key]) for key in ("observation", "action_mask"))
    return network(board.flatten(-3).float()).masked_fill(mask == 0, -torch.inf)


@torch.no_grad()
def play(
    env: Any, network: nn.Module, epsilons: list[float], rng: np.random.Generator
) -> list[int]:
    """One game, in which each side explores at its own rate. Returns their results."""
    env.reset()
    results = {}
    for agent in env.agent_iter():
        obs, results[agent], terminated, truncated, _ = env.last()
        if terminated or truncated:
            env.step(None)
        elif rng.random() < epsilons[env.possible_agents.index(agent)]:
            env.step(rng.choice(obs["action_mask"].nonzero()[0]))
        else:
            env.step(int(legal_values(network, obs).argmax()))
    return [results[agent] for agent in env.possible_agents]


def train(seed: int, games: int) -> nn.Module:
    buffer, rng = relive.Buffer(50_000, seed=seed), np.random.default_rng(seed)
    # A step runs to the same side's next turn, so a move that loses has the reward of -1.
    env = record(pettingzoo.make("aec", "classic/tictactoe-v3"), buffer)
    network = nn.Sequential(
        nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 9)
    )
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)
    for game in range(games):
        play(env, network, [max(0.3, 1 - 3 * game / games)] * 2, rng)
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - game / games)
        batch = buffer.sample(256, gamma=0.95).to_torch()
        with torch.no_grad():
            goal = relive.td_target(batch, legal_values(target, batch.next_obs).amax(1))
        values = legal_values(network, batch.obs).gather(1, batch.action[:, None])[:, 0]
        optimizer.zero_grad()
        (values - goal).square().mean().backward()
        optimizer.step()
        if game % 100 == 0:
            target.load_state_dict(network.state_dict())
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description="Train DQN on tic-tac-toe, by self-play.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--games", type=int, default=10_000)
    parser.add_argument("--tests", type=int, default=1000, help="games on each side")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)

    start = time.perf_counter()
    network = train(options.seed, options.games)
    env, rng = pettingzoo.make("aec", "classic/tictactoe-v3"), np.random.default_rng(options.seed)
    results = np.array(
        [play(env, network, [side, 1 - side], rng)[side] for side in (0, 1) * options.tests]
    )
    print(
        f"Against a random player it loses {np.mean(results < 0):.1%} and wins "
        f"{np.mean(results > 0):.1%} of {len(results):,} games, after "
        f"{time.perf_counter() - start:.0f} s."
    )


if __name__ == "__main__":
    main()
