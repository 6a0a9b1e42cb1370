"""Stable-Baselines3's DQN on CartPole-v1, with prioritized, 3-step replay.

python examples/sb3_dqn.py [--steps 50000]
"""

import argparse

import torch
from stable_baselines3.common.evaluation import evaluate_policy

from relive.integrations.sb3 import PrioritizedDQN

parser = argparse.ArgumentParser(description="Train a prioritized DQN on CartPole-v1.")
parser.add_argument("--steps", type=int, default=50_000)
torch.set_num_threads(1)

# For plain replay, keep SB3's DQN and pass it replay_buffer_class=ReplayBuffer.
model = PrioritizedDQN(
    "MlpPolicy",
    "CartPole-v1",
    n_steps=3,
    learning_rate=2.3e-3,
    batch_size=64,
    learning_starts=1000,
    train_freq=256,
    gradient_steps=128,
    target_update_interval=10,
    exploration_fraction=0.16,
    policy_kwargs={"net_arch": [256, 256]},
    seed=0,
).learn(parser.parse_args().steps)
print(f"Mean return {evaluate_policy(model, model.get_env(), 20)[0]:.1f} over 20 episodes.")
