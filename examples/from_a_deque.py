"""The deque buffer that tutorials write by hand, and the same two methods over relive.

python examples/from_a_deque.py
"""

import random
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

import relive


class DequeMemory:
    def __init__(self, capacity: int) -> None:
        self.steps: deque[tuple[Any, ...]] = deque(maxlen=capacity)

    def push(self, *step: Any) -> None:
        self.steps.append(step)

    def sample(self, count: int) -> list[np.ndarray]:
        return [np.array(column) for column in zip(*random.sample(self.steps, count), strict=True)]


class ReliveMemory:
    def __init__(self, capacity: int) -> None:
        self.buffer = relive.Buffer(capacity, sampler=relive.Uniform(replace=False))
        self.push = self.buffer.add

    def sample(self, count: int) -> list[np.ndarray]:
        batch = self.buffer.sample(count)
        return [
            batch[key] for key in ("obs", "action", "reward", "next_obs", "terminated", "truncated")
        ]


memories, env = (DequeMemory(100), ReliveMemory(100)), gym.make("CartPole-v1")
obs, _ = env.reset(seed=0)
for _ in range(250):
    next_obs, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
    for memory in memories:
        memory.push(obs, action, reward, next_obs, terminated, truncated)
    obs = env.reset()[0] if terminated or truncated else next_obs

old, new = (np.unique(np.column_stack(memory.sample(100)), axis=0) for memory in memories)
print(f"Both hold {'the same' if np.array_equal(old, new) else 'different'} {len(new)} steps.")
