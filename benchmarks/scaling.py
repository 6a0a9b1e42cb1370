"""How the cost of a call changes with the size of the buffer and the number of streams."""

from itertools import cycle

import numpy as np

import relive
from benchmarks.data import make_steps
from benchmarks.timing import Work, at_most, race, show

BATCH = 256


def filled(size: int, envs: int, sampler: relive.Uniform | relive.Prioritized) -> relive.Buffer:
    buffer = relive.Buffer(size, sampler=sampler, seed=0)
    add = adding(buffer, envs)
    while len(buffer) < size:
        add()
    return buffer


def adding(buffer: relive.Buffer, envs: int) -> Work:
    """Adds 4,096 rows a call from the same amount of source data, whatever `envs` is."""
    length, turns = 65_536 // envs, 4096 // envs
    data = make_steps(length, envs, episode=16)
    chunks = [data.at(slice(t, t + turns)) for t in range(0, length, turns)]
    step = cycle([[c.reshape(4096, *c.shape[2:]) for c in chunk] for chunk in chunks]).__next__
    streams = np.arange(4096) % envs
    return lambda: buffer.add_batch(*step(), streams=streams)


def drawing(buffer: relive.Buffer, n_step: int = 1) -> Work:
    return lambda: buffer.sample(BATCH, n_step=n_step, gamma=0.99)


def by_size() -> None:
    for label, sampler, n_step in [
        ("uniform", relive.Uniform(), 1),
        ("uniform, 8-step", relive.Uniform(), 8),
        ("prioritized", relive.Prioritized(), 1),
    ]:
        sizes = 1_000_000, 10_000_000, 10_000
        times = race({f"{n:,} steps": drawing(filled(n, 16, sampler), n_step) for n in sizes})
        show(f"a draw by size: {label}", times)
        at_most("ten times the steps", times["10,000,000 steps"] / times["1,000,000 steps"], 2)


def by_streams() -> None:
    buffers = {envs: filled(1_000_000, envs, relive.Uniform()) for envs in (16, 4096)}
    times = race({f"{envs:,} streams": drawing(b, 3) for envs, b in buffers.items()})
    show("a 3-step draw by streams", times)
    at_most("4,096 against 16", times["4,096 streams"] / times["16 streams"], 1)

    narrow = make_steps(4096, 16, episode=16)
    step = cycle([tuple(narrow.at(t)) for t in range(4096)]).__next__
    times = race(
        {
            "16 streams, 16 rows a call": lambda: buffers[16].add_batch(*step()),
            "4,096 streams, 4,096 rows a call": adding(buffers[4096], 4096),
            "16 streams, 4,096 rows a call": adding(filled(1_000_000, 16, relive.Uniform()), 16),
        }
    )
    per_row = {name: 1e3 * t / (16 if "16 rows" in name else 4096) for name, t in times.items()}
    show("an add by streams, per row", per_row, "ns")
    few, many, _ = per_row.values()
    at_most("4,096 against 16", many / few, 1)


if __name__ == "__main__":
    by_size()
    by_streams()
