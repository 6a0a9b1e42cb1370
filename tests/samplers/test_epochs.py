"""`epoch`: each step once, over all ranks."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import relive
from support.drawing import STEP_VIEWS, STORED, add_steps, drawn_ids, episodic, get, without
from support.helpers import assert_frequencies, assert_same, filled


def ids_of(epoch):
    return [id for batch in epoch for id in drawn_ids(batch).tolist()]


@settings(max_examples=150)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 9), st.integers(0, 2**64))
@example(9, 2, 4, 0)
@example(9, 1, 4, 0)
def test_each_step_comes_once_and_every_rank_has_as_many_batches(steps, size, ranks, seed):
    buffer = filled(steps + 5, steps)
    rounds = -(-steps // (size * ranks))
    if rounds * ranks > steps:  # no such split exists
        with pytest.raises(relive.NotEnoughData, match="none empty"):
            buffer.epoch(size, seed=seed, world_size=ranks)
        return
    seen = []
    for rank in range(ranks):
        epoch = buffer.epoch(size, seed=seed, rank=rank, world_size=ranks)
        batches = list(epoch)
        assert len(epoch) == len(batches) == rounds
        assert all(1 <= batch.size <= size for batch in batches)
        assert all(batch.size == size for batch in batches[:-2])
        seen += ids_of(batches)
    assert sorted(seen) == buffer.ids().tolist()
    assert buffer.stats().sampled == steps


def test_the_order_depends_only_on_the_seed_and_the_ids():
    order = ids_of(episodic().epoch(7, seed=3))
    other = episodic(capacity=100, seed=9, sampler=relive.Prioritized())
    other.sample(5)
    assert ids_of(other.select(STORED[::-1]).epoch(11, seed=3)) == order
    assert ids_of(episodic().epoch(7, seed=4)) != order


def test_every_order_is_as_likely():
    buffer = filled(9, 3)
    orders = ["".join(map(str, ids_of(buffer.epoch(3, seed=seed)))) for seed in range(600)]
    assert_frequencies(orders, dict.fromkeys(["678", "687", "768", "786", "867", "876"], 1))


@pytest.mark.parametrize("options", STEP_VIEWS.values(), ids=STEP_VIEWS)
def test_an_epoch_has_every_view_and_ignores_the_sampler(options):
    buffer = episodic(sampler=relive.Prioritized(eps=0))
    buffer.update_priorities(STORED, STORED % 3)
    batches = list(buffer.epoch(16, seed=0, **options))
    assert sorted(ids_of(batches)) == STORED.tolist()
    for batch in batches:
        assert_same(batch, without(get(buffer, drawn_ids(batch), options), "probability"))


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("start", [0, 3, 5])
def test_a_resume_gives_the_remaining_batches(start, prefetch):
    buffer, options = episodic(), {"seed": 1, "rank": 1, "world_size": 2}
    whole = list(buffer.epoch(7, **options))
    epoch = buffer.epoch(7, start=start, prefetch=prefetch, **options)
    assert len(epoch) == 5 - start
    assert list(epoch) == whole[start:]
    assert list(epoch) == []


@pytest.mark.parametrize("kept_on", [None, "cpu"])
def test_batches_go_to_a_device_and_through_a_transform(kept_on):
    import torch

    buffer = episodic(device=kept_on)
    epoch = buffer.epoch(16, seed=0, prefetch=1, device="cpu", transform=lambda batch: batch.obs)
    assert torch.cat(list(epoch)).tolist() == ids_of(episodic().epoch(16, seed=0))


def test_without_padding_each_full_sequence_comes_once():
    batches = list(episodic().epoch(8, seed=0, length=3, burn_in=1, pad=False))
    assert sorted(ids_of(batches)) == [id for id in STORED if 2 <= id % 10 < 6]
    assert all(batch.valid.all() for batch in batches)


def test_last_rows_come_only_where_next_obs_is_left_out():
    buffer = relive.Buffer(8)
    for t in range(12):
        buffer.add(t, 0, 0.0, None if t % 3 == 2 else t + 1, t == 8, t % 3 == 2 and t != 8)
    assert sorted(ids_of(buffer.epoch(3, seed=0))) == [4, 6, 7, 8, 9, 10]
    for options in {"fields": ["obs", "action"]}, {"offsets": {"action": [0, 1]}}:
        assert sorted(ids_of(buffer.epoch(3, seed=0, **options))) == list(range(4, 12))


def test_steps_that_go_before_their_turn_are_left_out():
    buffer = episodic()
    buffer.retire([50, 51])
    epoch = buffer.epoch(20, seed=0)
    first = ids_of([next(epoch)])
    add_steps(buffer, 10)
    buffer.retire(STORED[-10:])
    assert sorted(ids_of(epoch)) == [id for id in range(52, 90) if id not in first]
    epoch = buffer.epoch(20, seed=0)
    buffer.clear()
    with pytest.raises(relive.NotEnoughData, match="since the epoch began"):
        next(epoch)


def test_an_epoch_counts_as_one_use():
    buffer = episodic(max_uses=2)
    for uses in 1, 2:
        assert [set(batch.uses) for batch in buffer.epoch(30, seed=uses, prefetch=2)] == [
            {uses}
        ] * 2
    with pytest.raises(relive.NotEnoughData, match="none of the 60"):
        buffer.epoch(30, seed=0)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"seed": None}, TypeError, "seed"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
        ({"world_size": 0}, ValueError, "world_size"),
        ({"start": 7}, ValueError, "start"),
        ({"beta": 0.5}, ValueError, "beta"),
        ({"n_step": 3}, ValueError, "gamma"),
        ({"lenght": 3}, TypeError, "lenght"),
        ({"length": 6, "pad": False}, relive.NotEnoughData, "none of the 60"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, cause):
    with pytest.raises(error, match=cause):
        episodic().epoch(**{"batch_size": 10, "seed": 0, **options})


def test_options_may_be_functions():
    lengths = iter(np.arange(1, 9))
    batches = episodic().epoch(20, seed=0, length=lambda: next(lengths))
    assert np.diff([batch.obs.shape[1] for batch in batches]).tolist() == [1, 1]


def test_a_resume_is_refused_once_the_epoch_has_used_up_steps():
    buffer = filled(12, 12, max_uses=1)
    seen = next(buffer.epoch(3, seed=0)).id.tolist()
    for source in (buffer, buffer.select(buffer.ids())):
        with pytest.raises(ValueError, match="Leave start out"):
            source.epoch(3, seed=0, start=1)
    assert sorted(seen + ids_of(buffer.epoch(3, seed=0))) == list(range(12))
