"""Calls whose cost could outgrow their job, each at its usual size and at ten times that."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import relive
from benchmarks.timing import Work, at_most, race, show


def filling(buffer: relive.Buffer, steps: int, episode: int) -> Work:
    obs, zeros = np.arange(steps + 1, dtype=np.float32), np.zeros(steps, bool)
    ends = np.arange(1, steps + 1) % episode == 0
    return partial(buffer.extend, obs[:-1], zeros, np.ones(steps), obs[1:], ends, zeros)


def returns_to_go(steps: int) -> Work:
    buffer = relive.Buffer(steps)
    filling(buffer, steps, steps)()
    return partial(buffer.get_episode, 0, n_step=steps, gamma=0.999)


def ranked_adds(capacity: int) -> Work:
    buffer = relive.Buffer(capacity, sampler=relive.RankPrioritized())
    filling(buffer, capacity, 100)()
    return filling(buffer, 1000, 100)


def rare_sequences(sampler: relive.Shuffled | relive.Prioritized, steps: int) -> Work:
    """Only one sequence of 16 steps needs no padding."""
    buffer = relive.Buffer(steps + 16, sampler=sampler, seed=0)
    filling(buffer, steps, 10)()
    filling(buffer, 16, 16)()
    return partial(buffer.sample_sequences, 256, 16, pad=False)


def loading(folder: str, streams: int) -> Work:
    """Always 10,240 stacks of 4 x 84 x 84."""
    rng, zeros = np.random.default_rng(0), np.zeros(streams, bool)
    frames = rng.integers(256, size=(streams, 5, 84, 84), dtype=np.uint8)
    buffer, path = relive.Buffer(10_240, frame_stack=4), Path(folder, f"{streams}.relive")
    while len(buffer) < buffer.capacity:
        frames = np.roll(frames, -1, axis=1)
        frames[:, -1, 0] = rng.integers(256, size=(streams, 84))
        buffer.add_batch(frames[:, :4], zeros, zeros, frames[:, 1:], zeros, zeros)
    buffer.save(path)
    return lambda: relive.Buffer.load(path).close()


def tenfold(title: str, work_for: Callable[[int], Work], usual: int, most: float) -> None:
    times = race({f"{size:,}": work_for(size) for size in (usual, 10 * usual)})
    show(title, times)
    small, large = times.values()
    at_most("time at ten times the size", large / small, most)


if __name__ == "__main__":
    tenfold("returns-to-go, by the episode's steps", returns_to_go, 1000, 20)
    tenfold("1,000 adds under RankPrioritized, by capacity", ranked_adds, 1_000_000, 2)
    for rule, growth in ((relive.Prioritized(), 2), (relive.Shuffled(), 20)):
        label = f"rare full sequences under {type(rule).__name__}, by steps"
        tenfold(label, partial(rare_sequences, rule), 100_000, growth)
    with tempfile.TemporaryDirectory() as scratch:
        tenfold("a load of frames, by streams", partial(loading, scratch), 64, 2)
