"""Hindsight batches and sequences, on 200,000 steps."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import rlox
import torch
import torchrl.data
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict

import relive
from benchmarks.bare import gathering
from benchmarks.data import ACTION, OBS, Steps, make_steps
from benchmarks.peers import BATCH, NumpyRing, TorchRl
from benchmarks.timing import Work, at_most, lead_over, race, show

SIZE = 200_000
WIDTHS = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}


class FetchShapes(gym.Env[Any, Any]):
    """FetchPush's spaces and sparse reward, without the simulator."""

    observation_space = gym.spaces.Dict(
        {key: gym.spaces.Box(0, 1, (width,), np.float64) for key, width in WIDTHS.items()}
    )
    action_space = gym.spaces.Box(0, 1, (4,), np.float32)

    def compute_reward(self, achieved: Any, desired: Any, info: Any) -> Any:
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def goal_steps(size: int, episode: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    states = {key: rng.random((size + 1, width)) for key, width in WIDTHS.items()}
    obs = {key: rows[:-1] for key, rows in states.items()}
    next_obs = {key: rows[1:] for key, rows in states.items()}
    truncated = np.arange(1, size + 1) % episode == 0
    return (
        obs,
        rng.random((size, 4), np.float32),
        -np.ones(size),
        next_obs,
        truncated & False,
        truncated,
    )


def our_hindsight(size: int = SIZE, episode: int = 50, n_step: int = 1) -> Work:
    buffer = relive.Buffer(size, seed=0)
    buffer.extend(*goal_steps(size, episode))
    hindsight = relive.Hindsight(FetchShapes().compute_reward)
    return lambda: buffer.sample(BATCH, n_step=n_step, gamma=0.98, hindsight=hindsight)


def sb3_hindsight() -> Work:
    env = DummyVecEnv([FetchShapes])
    buffer = HerReplayBuffer(SIZE, env.observation_space, env.action_space, env, device="cpu")
    obs, action, reward, next_obs, _, done = goal_steps(SIZE, 50)
    for t in range(SIZE):
        before, after = ({key: rows[t : t + 1] for key, rows in o.items()} for o in (obs, next_obs))
        buffer.add(before, after, action[t : t + 1], reward[t : t + 1], done[t : t + 1], [{}])
    return lambda: buffer.sample(BATCH)


def filled(buffer: Any, data: Steps) -> Any:
    """Fills one of rlox's buffers of episodes, which take a step at a time."""
    for obs, action, reward, next_obs, terminated, truncated in zip(*data, strict=True):
        buffer.push(obs, next_obs, action, float(reward), bool(terminated), bool(truncated))
    return buffer


def rlox_hindsight() -> Work:
    """It has less to do: its observations are flat float32, and its one reward is built in."""
    data = Steps(*goal_steps(SIZE, 50))
    obs, next_obs = (
        np.hstack([*one.values()], dtype=np.float32) for one in (data.obs, data.next_obs)
    )
    buffer = rlox.HERBuffer(SIZE, 31, 4, 3, achieved_goal_start=25, desired_goal_start=28)
    filled(buffer, data._replace(obs=obs, next_obs=next_obs))
    seeds = itertools.count()
    return lambda: buffer.sample(BATCH, seed=next(seeds))


def hindsight() -> None:
    ours = our_hindsight()
    times = race(
        {
            "relive": ours,
            "relive, 3-step": our_hindsight(n_step=3),
            "rlox": rlox_hindsight(),
            "SB3": sb3_hindsight(),
            "(a bare gather)": gathering(SIZE, 516, BATCH),
        }
    )
    show("a hindsight batch of 256, reward function included", times)
    lead_over(times, ["rlox", "SB3"], 1)
    lead_over(times, ["SB3"], 15)

    times = race(
        {
            "episodes of 50": ours,
            "episodes of 5,000": our_hindsight(episode=5000),
            "2,000,000 steps": our_hindsight(size=10 * SIZE),
        }
    )
    show("the same, by episode length and size", times)
    base, long_episodes, large = times.values()
    at_most("episodes 100 times as long", long_episodes / base, 2)
    at_most("ten times the steps", large / base, 2)


def sequences() -> None:
    data = make_steps(SIZE)
    ours = relive.Buffer(SIZE, seed=0)
    ours.extend(*data)
    sampler = torchrl.data.SliceSampler(slice_len=64, traj_key="episode", cache_values=True)
    theirs = torchrl.data.ReplayBuffer(
        storage=torchrl.data.LazyTensorStorage(SIZE), sampler=sampler, batch_size=32 * 64
    )
    episode = torch.arange(SIZE) // 1000
    theirs.extend(TensorDict(TorchRl.prepare(data) | {"episode": episode}, [SIZE]))
    in_rust, seeds = filled(rlox.SequenceReplayBuffer(SIZE, OBS, ACTION), data), itertools.count()
    times = race(
        {
            "relive": lambda: ours.sample_sequences(32, 64, pad=False),
            "rlox": lambda: in_rust.sample_sequences(32, 64, next(seeds)),
            "NumPy ring": NumpyRing(data).sampling_sequences(32, 64),
            "TorchRL": theirs.sample,
            "(a bare gather)": gathering(SIZE, 166, 32, run=64),
        }
    )
    show("32 full sequences of 64 steps", times)
    lead_over(times, ["rlox", "NumPy ring", "TorchRL"], 1)
    lead_over(times, ["TorchRL"], 10)


def arrival_rows() -> None:
    buffer = relive.Buffer(SIZE, seed=0)
    buffer.extend(*make_steps(SIZE, episode=200))
    for count, length in ((16, 64), (256, 4)):
        draw = partial(buffer.sample_sequences, count, length, cross_episodes=length > 4, pad=False)
        times = race({"plain": draw, "arrival": partial(draw, align="arrival")})
        show(f"{count} full sequences of {length} rows", times)
        at_most("arrival rows against plain ones", times["arrival"] / times["plain"], 1.2)


def padded_episodes() -> None:
    rng = np.random.default_rng(0)
    ends = rng.integers(20, 61, SIZE // 40).cumsum()
    data = make_steps(ends[-1])._replace(truncated=np.isin(np.arange(1, ends[-1] + 1), ends))
    buffer = relive.Buffer(len(data.obs), seed=0)
    buffer.extend(*data)
    episodes = list(zip(*(np.split(column, ends[:-1]) for column in data), strict=True))

    def from_a_list(join: Callable[[Any, int], Any]) -> list[Any]:
        drawn = [episodes[index] for index in rng.choice(len(episodes), 32, replace=False)]
        lengths = np.array([len(episode[0]) for episode in drawn])
        width = int(lengths.max())
        valid = np.arange(width) < lengths[:, None]
        return [valid, *(join(arrays, width) for arrays in zip(*drawn, strict=True))]

    def pad_and_stack(arrays: Any, width: int) -> Any:
        return np.stack(
            [np.pad(a, [(0, width - len(a))] + [(0, 0)] * (a.ndim - 1)) for a in arrays]
        )

    def fill_zeros(arrays: Any, width: int) -> Any:
        result = np.zeros((len(arrays), width, *arrays[0].shape[1:]), arrays[0].dtype)
        for row, array in enumerate(arrays):
            result[row, : len(array)] = array
        return result

    times = race(
        {
            "relive": lambda: buffer.sample_padded_episodes(32),
            "np.pad and np.stack": lambda: from_a_list(pad_and_stack),
            "slices of np.zeros": lambda: from_a_list(fill_zeros),
        }
    )
    show("32 padded episodes of 20 to 60 steps", times)
    lead_over(times, ["np.pad and np.stack"], 5)


if __name__ == "__main__":
    hindsight()
    sequences()
    arrival_rows()
    padded_episodes()
