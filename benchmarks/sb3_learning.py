"""Trains SB3 agents from SB3's own buffer and from relive's, with the RL Zoo's settings.

It takes most of an hour, so `make bench` leaves it out:

    .venv/bin/python -m benchmarks.sb3_learning [dqn] [sac] [her]
"""

import sys
import time
from typing import Any

import gymnasium_robotics  # noqa: F401 (registers FetchReach)
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from relive.integrations.sb3 import HerReplayBuffer, ReplayBuffer

DQN = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
HER = {
    "learning_rate": 1e-3,
    "learning_starts": 1000,
    "gamma": 0.95,
    "policy_kwargs": {"net_arch": [64, 64], "n_critics": 1},
}
TASKS: dict[str, tuple[Any, ...]] = {
    "dqn": (sb3.DQN, "CartPole-v1", 50_000, DQN, None, ReplayBuffer),
    "sac": (sb3.SAC, "Pendulum-v1", 20_000, {"learning_rate": 1e-3}, None, ReplayBuffer),
    "her": (sb3.SAC, "FetchReach-v4", 20_000, HER, sb3.HerReplayBuffer, HerReplayBuffer),
}


def main() -> None:
    torch.set_num_threads(1)
    for task in sys.argv[1:] or TASKS:
        algorithm, name, steps, settings, *kinds = TASKS[task]
        for seed in range(3):
            for label, kind in zip(("stock", "relive"), kinds, strict=True):
                env = make_vec_env(name, seed=seed)
                env = VecNormalize(env, gamma=HER["gamma"]) if task == "her" else env
                policy = "MultiInputPolicy" if task == "her" else "MlpPolicy"
                model = algorithm(policy, env, replay_buffer_class=kind, seed=seed, **settings)
                start = time.process_time()
                model.learn(steps)
                speed = steps / (time.process_time() - start)
                env.training = False  # freezes VecNormalize
                env.seed(1000)
                score, _ = evaluate_policy(model, env, n_eval_episodes=20)
                print(
                    f"{name} seed {seed} {label:<7}return {score:8.2f} {speed:6.0f} steps/s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
