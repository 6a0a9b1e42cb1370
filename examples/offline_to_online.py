"""Learns CartPole offline from a log in CSV, and then goes on online with a `Mixture`.

python examples/offline_to_online.py [--seed 0]
"""

import argparse
import csv
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from dqn_cartpole import GAMMA, Agent, evaluate

import relive
from relive.integrations.gymnasium import record
from relive.io import read

ENVS = 8


def write_log(path: Path, seed: int, episodes: int = 150) -> None:
    """A clumsy controller's episodes, as a home-made logger would write them."""
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    with path.open("w", newline="") as file:
        log = csv.writer(file)
        log.writerow(["episode", *(f"state_{n}" for n in range(4)), "action", "reward", "done"])
        for episode in range(episodes):
            obs, done = env.reset(seed=1000 * seed + episode)[0], False
            while not done:
                action = int(obs[2] + obs[3] > 0) if rng.random() < 0.3 else int(rng.integers(2))
                next_obs, reward, terminated, truncated, _ = env.step(action)
                log.writerow([episode, *obs, action, reward, done := terminated or truncated])
                obs = next_obs


def main() -> None:
    parser = argparse.ArgumentParser(description="Train DQN on a CSV log, and then online.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=2000, help="in each of the two phases")
    options = parser.parse_args()
    seed = options.seed
    torch.set_num_threads(1)

    envs = gym.make_vec("CartPole-v1", ENVS, vectorization_mode="sync")
    schema = relive.Schema.from_spaces(envs.single_observation_space, envs.single_action_space)
    with tempfile.TemporaryDirectory() as folder:
        write_log(path := Path(folder, "log.csv"), seed)
        # `done` alone doesn't tell a fall from a timeout, and the time limit does.
        logged, report = read(
            path, keys={"obs": "state"}, max_episode_steps=500, schema=schema, seed=seed
        )
    print(report)
    print(f"The log's mean return is {logged.episodes().total_reward.mean():.0f}.")

    agent = Agent(seed)
    for _ in range(options.updates):
        agent.learn(logged.sample(128, n_step=3, gamma=GAMMA).to_torch())
    print(f"Offline, the agent reaches {evaluate(agent, 10**6):.0f}.")

    online = relive.Buffer(50_000, seed=seed)
    both = relive.Mixture({"logged": (logged, 0.5), "online": (online, 0.5)}, seed=seed)
    envs = record(envs, online)
    obs, _ = envs.reset(seed=seed)
    for _ in range(options.updates):
        obs = envs.step(agent.act(obs, 0.05))[0]
        agent.learn(both.sample(128, n_step=3, gamma=GAMMA).to_torch())
    print(f"After {len(online):,} steps online, it reaches {evaluate(agent, 10**6):.0f}.")


if __name__ == "__main__":
    main()
