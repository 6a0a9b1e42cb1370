"""`pad=False`, where nearly all of a sampler's mass is on steps that anchor no full sequence."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relive
from support.helpers import assert_frequencies, filled
from support.systems import CAN_SHARE


def anchors_of(buffer, burn_in, length, cross_episodes, align):
    options = {"burn_in": burn_in, "cross_episodes": cross_episodes, "align": align}
    runs = buffer.get_sequences(buffer.ids(), length, **options)
    return runs.anchor_id[runs.valid.all(1)].tolist()


@settings(max_examples=50)
@given(
    shape=st.tuples(
        st.integers(0, 4),
        st.integers(2, 5),
        st.booleans(),
        st.sampled_from(["departure", "arrival"]),
    ),
    end_rate=st.sampled_from([0.1, 0.5]),
    shared=st.booleans(),
    seed=st.integers(0, 99),
)
def test_the_anchors_masses_stay_exact_through_adds_evictions_and_updates(
    shape, end_rate, shared, seed
):
    """A copy builds them afresh, and must draw the same."""
    rng, at = np.random.default_rng(seed), [0, 0, 0]
    buffer = relive.Buffer(
        40, sampler=relive.Prioritized(1, eps=0), seed=0, shared=shared and CAN_SHARE
    )
    options = dict(
        zip(("burn_in", "length", "cross_episodes", "align"), shape, strict=True), pad=False
    )
    for t in range(12):
        for stream in rng.integers(3, size=9 if t else 30).tolist():
            ends = rng.random() < end_rate
            buffer.add(
                at[stream], stream, 1, at[stream] + 1, ends, False, stream=stream, priority=1e-9
            )
            at[stream] += 1 + 1000 * ends
        anchors = anchors_of(buffer, *shape)
        others = np.setdiff1d(buffer.ids(), anchors)
        buffer.update_priorities(others[-1:], [1e6] * len(others[-1:]))
        buffer.update_priorities(anchors[::3], np.full(len(anchors[::3]), 2e-9))
        if not anchors:
            continue
        twin = copy.copy(buffer)
        drawn = buffer.sample_sequences(60, **options)
        assert set(drawn.anchor_id) <= set(anchors)
        assert buffer.get_sequences(anchors, **options).valid.all()
        assert drawn == twin.sample_sequences(60, **options)


def test_anchors_are_drawn_by_their_priorities_however_small():
    buffer = filled(90, 60, sampler=relive.Prioritized(1, eps=0))
    anchors = np.arange(30, 81)
    buffer.update_priorities(anchors, anchors * 1e-12)
    draws = [buffer.sample_sequences(100, 10, pad=False).anchor_id for _ in range(30)]
    assert_frequencies(np.concatenate(draws), {id: id for id in anchors.tolist()})


def test_recent_anchors_are_drawn_by_their_age_behind_the_newest_steps():
    buffer = filled(300, 210, sampler=relive.Recent(2))
    drawn = buffer.sample_sequences(4000, 200, pad=False, fields=[]).anchor_id
    assert_frequencies(drawn, {id: 2 ** (id / 2) for id in range(90, 101)})


@pytest.mark.parametrize("size", [2, 5, 7, 64])
def test_shuffled_anchors_come_once_in_each_pass(size):
    buffer = filled(300, 200, sampler=relive.Shuffled())
    draws = [buffer.sample_sequences(size, 198, pad=False).anchor_id for _ in range(90)]
    passes = np.concatenate(draws).reshape(-1, 3)
    assert (np.sort(passes) == [100, 101, 102]).all()
    assert_frequencies(
        passes[:, 0] * 3 + passes[:, 1], dict.fromkeys([401, 402, 403, 405, 406, 407], 1)
    )


def test_ranks_stay_exact_in_a_buffer_of_many_pages():
    buffer, rng = filled(30_000, sampler=relive.RankPrioritized(1)), np.random.default_rng(0)
    for round in range(12):
        ids, rows = buffer.ids(), np.arange(7000)
        chosen = ids[: 25_000 if round % 4 == 1 else 3000]  # empties whole pages, at times
        buffer.update_priorities(chosen, rng.random(len(chosen)) * 10.0 ** rng.integers(-3, 3))
        buffer.extend(
            rows, rows, rows, rows + 1, rows < 0, rows < 0, priority=rng.random(7000) * (round % 2)
        )
        buffer.drop_before(buffer.ids()[0] + 25_000 * (round == 6))
        ids = buffer.ids()
        ranks = np.empty(len(ids))
        ranks[np.lexsort((ids, buffer.priorities(ids)))] = np.arange(len(ids), 0, -1)
        expected = 1 / ranks / (1 / ranks).sum()
        np.testing.assert_allclose(buffer.get(ids, fields=[]).probability, expected, 1e-5)
        drawn = buffer.sample(5000, fields=[])
        np.testing.assert_allclose(drawn.probability, expected[drawn.id - ids[0]], 1e-5)
