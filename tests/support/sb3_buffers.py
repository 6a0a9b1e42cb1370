"""Fills SB3's buffers and the adapters with the same steps, whose values tell them apart."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from relive.integrations.sb3 import HerReplayBuffer

LINE, CHOICE, GRID = spaces.Box(0, 999, (3,)), spaces.Discrete(999), spaces.Box(0, 999, (2, 2))
GOALS = spaces.Dict(observation=LINE, achieved_goal=CHOICE, desired_goal=CHOICE)


def values_of(space, at):
    if isinstance(space, spaces.Dict):
        return {key: values_of(child, at) for key, child in space.items()}
    return np.multiply.outer(at, np.ones(space.shape)).astype(space.dtype)


def row(buffer, t):
    """Step t of each env, at 100 env + 2 t. An episode of env e takes 3 + e steps."""
    envs = np.arange(buffer.n_envs)
    at, done = 100 * envs + 2 * t, (t + 1) % (3 + envs) == 0
    infos = [
        {"TimeLimit.truncated": bool(ended and t % 2), "at": int(place)}
        for ended, place in zip(done, at, strict=True)
    ]
    obs, next_obs = (values_of(buffer.observation_space, x) for x in (at, at + 2 - done))
    return [obs, next_obs, values_of(buffer.action_space, at), np.float32(at), done, infos]


def filled(buffer, times):
    for t in times:
        buffer.add(*row(buffer, t))
    return buffer


class Judge(BitFlippingEnv):
    """A relabelled step's reward comes from the step's info."""

    def compute_reward(self, achieved, desired, infos):
        assert achieved.shape == desired.shape == (len(infos), 1)
        return np.float32([info["at"] for info in infos])


def hindsight(kind=HerReplayBuffer, size=20, n_envs=2, **options):
    env = make_vec_env(Judge)
    return kind(size, GOALS, CHOICE, env, "cpu", n_envs, **{"copy_info_dict": True, **options})
