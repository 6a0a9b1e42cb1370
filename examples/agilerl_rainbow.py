"""An AgileRL population of Rainbow agents on one prioritized, 3-step memory.

python examples/agilerl_rainbow.py [--steps 20000]
"""

import argparse

import gymnasium as gym
from agilerl.algorithms import RainbowDQN
from agilerl.training.train_off_policy import train_off_policy

from relive.integrations.agilerl import MultiStepReplayBuffer, PrioritizedReplayBuffer

parser = argparse.ArgumentParser(description="Train a Rainbow population on CartPole-v1.")
parser.add_argument("--steps", type=int, default=20_000)
steps = parser.parse_args().steps

memory = PrioritizedReplayBuffer(100_000, alpha=0.6)
n_step_memory = MultiStepReplayBuffer(100_000, n_step=3, gamma=0.99)
env = n_step_memory.watch(gym.make_vec("CartPole-v1", 8, "sync"))  # leaves out the reset steps

spaces = env.single_observation_space, env.single_action_space
population = RainbowDQN.population(2, *spaces, n_step=3, gamma=0.99, lr=1e-3, learn_step=4)
options = {"max_steps": steps, "evo_steps": steps // 2, "n_step_memory": n_step_memory}
_, fitness = train_off_policy(env, "CartPole-v1", "Rainbow DQN", population, memory, **options)
print(f"Fitness of each agent: {fitness}")
