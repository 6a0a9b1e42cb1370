"""The kernel writes many rows by blocks. The model is an `add` of each row in turn."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relive
from support.helpers import assert_same


def all_that_shows(buffer):
    """Each of these reads follows other parts of the episode index."""
    ids, stats = buffer.ids(), buffer.stats()
    return (
        buffer.get(ids, n_step=4, gamma=0.5),
        buffer.get_sequences(ids, 3, burn_in=2, cross_episodes=True),
        buffer.locate(ids),
        buffer.shift(ids[:, None], [-7, 5]),
        tuple(buffer.episodes()),
        buffer.sample(5),
        np.array([stats.added, stats.breaks, stats.episodes, buffer.num_episodes]),
    )


def streams_of_a_write(order, streams, size, rng):
    if order == "lockstep":
        return np.arange(streams)
    if order == "lockstep with gaps":
        return np.flatnonzero((rng.random(streams) < 0.9) | (np.arange(streams) == 0))
    if order == "one stream":
        return np.full(size, rng.integers(min(streams, 2)))
    return rng.integers(streams, size=size)


@pytest.mark.filterwarnings("ignore:most steps begin a new episode")
@settings(max_examples=120)
@given(
    capacity=st.sampled_from([1, 5, 16, 64, 100, 301]),
    streams=st.sampled_from([1, 4, 7, 16, 70]),
    order=st.sampled_from(["lockstep", "lockstep with gaps", "one stream", "any"]),
    width=st.sampled_from([1, 3, 7, 8, 20, 68, 130, 300]),
    chance_of_an_end=st.sampled_from([0, 0.02, 0.2]),
    sampler=st.sampled_from([relive.Uniform(), relive.Uniform(), relive.Prioritized()]),
    seed=st.integers(0, 99),
)
def test_a_write_of_many_rows_is_so_many_adds(
    capacity, streams, order, width, chance_of_an_end, sampler, seed
):
    options = {"sampler": sampler, "seed": 0, "check_collection": False}
    at_once, singly = (relive.Buffer(capacity, **options) for _ in range(2))
    rng, states = np.random.default_rng(seed), np.zeros((streams, width), np.uint8)
    for lap in range(1, 4):
        while singly.stats().added < lap * (capacity + 10):
            chosen, steps = streams_of_a_write(order, streams, rng.integers(1, 50), rng), []
            for stream in chosen:
                jumps, *flags = rng.random(3) < chance_of_an_end / 2
                states[stream, rng.integers(width)] ^= jumps  # a reset with no flag
                obs, states[stream] = states[stream].copy(), rng.integers(256, size=width)
                steps.append((obs, stream, rng.random(), states[stream].copy(), *flags))
                singly.add(*steps[-1], stream=stream)
            columns = map(np.array, zip(*steps, strict=True))
            if order == "one stream":
                at_once.extend(*columns, stream=chosen[0])
            else:
                at_once.add_batch(*columns, streams=chosen)
        assert_same(all_that_shows(at_once), all_that_shows(singly))
