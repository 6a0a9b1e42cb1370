"""`batches` fetches many batches in a call, and each must be as `sample` would give it."""

from itertools import count, cycle, islice
from types import SimpleNamespace

import numpy as np
import pytest
from remote_helpers import fill_unevenly, spying

import relive
from relive.integrations.ray import RemoteBuffer, stock
from relive.views.options import windows_view
from support.helpers import add_run, assert_frequencies

STORED = [*range(8, 20), *range(100, 103)]


@pytest.fixture(autouse=True)
def fast_consumer(monkeypatch):
    """So that the batches in a call don't depend on the machine's speed."""
    monkeypatch.setattr(stock, "SECONDS_PER_CALL", 1000)
    monkeypatch.setattr(stock, "MAX_AGE", 1000)


@pytest.fixture(scope="module")
def shared():
    sampler = relive.Prioritized(alpha=1, eps=0, normalize="buffer")
    with RemoteBuffer(24, shards=2, sampler=sampler, seed=0) as buffer:
        fill_unevenly(buffer)
        yield buffer


@pytest.fixture
def buffer(shared):
    """A step's priority is its reward."""
    batch = shared.sample(2000)
    shared.update_priorities(batch.id, batch.reward)
    return shared


def take(buffer, number, size, **options):
    with buffer.batches(size, **options) as batches:
        return list(islice(batches, number))


def sizes_of(calls):
    return [call[-1] for call in calls if call[:2] == (0, "draw_part")]


def test_a_batch_of_one_row_is_drawn_by_the_shares_too(buffer):
    """It comes first, while the shards' random state doesn't depend on any thread's timing."""
    rewards = [batch.reward[0] for batch in take(buffer, 1000, 1)]
    assert_frequencies(rewards, {reward: reward for reward in STORED})


def test_each_batch_has_the_chances_and_weights_of_a_sample(buffer):
    betas, before = cycle([0, 0.3, 1]), buffer.stats().sampled
    with spying(buffer) as calls:
        batches = take(buffer, 300, 50, beta=betas.__next__)
    assert sizes_of(calls)[-3:] == [32] * 3
    assert len(sizes_of(calls)) < 20
    for batch, beta in zip(batches, cycle([0, 0.3, 1])):
        assert batch.probability == pytest.approx(batch.reward / sum(STORED), rel=1e-5)
        assert batch.weight == pytest.approx((batch.reward / 8) ** -beta, rel=1e-5)
        assert (batch.reward >= 100).sum() in (32, 33)  # the shard's share is 32.6
        assert abs((batch.reward == 101).sum() - 11) <= 5  # stratified within each batch
        assert not isinstance(batch.reward.base, np.ndarray)  # a view would keep all 32 alive
    assert len({batch.id.tobytes() for batch in batches}) == 300
    assert_frequencies(np.concatenate([b.reward for b in batches]), {r: r for r in STORED})
    # Only the batches that were handed out, or lay ready, count.
    assert buffer.stats().sampled - before in (300 * 50, 301 * 50, 302 * 50)


def test_options_that_change_are_those_of_their_own_batch(buffer):
    lengths = [2] * 40 + [3, 2, 3] + [4] * 40
    batches = take(buffer, len(lengths), 8, length=cycle(lengths).__next__, burn_in=1)
    assert [batch.id.shape for batch in batches] == [(8, 1 + length) for length in lengths]
    assert all((batch.anchor_id == batch.id[:, 1]).all() for batch in batches)

    gamma, steps = np.zeros(()), count()

    def in_place():
        gamma[...] = next(steps) / 16
        return gamma

    discounts = [batch.discount.max() for batch in take(buffer, 9, 64, gamma=in_place)]
    assert discounts == [step / 16 for step in range(9)]


@pytest.mark.parametrize(
    ("settings", "stale"), [({}, 64), ({"SECONDS_PER_CALL": 0}, 2), ({"MAX_AGE": -1}, 2)]
)
def test_an_update_shows_within_the_documented_number_of_batches(
    buffer, monkeypatch, settings, stale
):
    batch = buffer.sample(2000)
    with buffer.batches(16, prefetch=3) as batches:
        for name, value in settings.items():
            monkeypatch.setattr(stock, name, value)
        list(islice(batches, 70))
        buffer.update_priorities(batch.id, np.where(batch.reward == 8, 1, 0))  # the shares move
        later = list(islice(batches, 3 + stale, 3 + stale + 10))
    buffer.update_priorities(batch.id, batch.reward)
    assert {reward for batch in later for reward in batch.reward} == {8}


def test_a_call_fetches_what_the_consumer_takes_in_a_moment(buffer, monkeypatch):
    now, wait = [0.0], buffer._cluster.wait

    def slow_wait(*call):
        now[0] += 5
        return wait(*call)

    monkeypatch.setattr(stock, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(stock, "SECONDS_PER_CALL", 0.05)
    monkeypatch.setattr(stock, "MAX_AGE", 0.5)
    monkeypatch.setattr(buffer._cluster, "wait", slow_wait)
    held = stock.Stock(buffer._cluster, 0, buffer.flush)
    for seconds_per_batch, batches_per_call in [(0.001, 32), (0.012, 4), (0.1, 1)]:
        with spying(buffer) as calls:
            for _ in range(12 if batches_per_call == 1 else 100):
                now[0] += seconds_per_batch
                held.take(windows_view(), 8, 1)
        assert sizes_of(calls)[-1] == batches_per_call


def test_a_choice_of_fields_still_comes_many_batches_to_a_call(buffer):
    with spying(buffer) as calls:
        assert all("next_obs" not in batch for batch in take(buffer, 40, 8, fields=["obs"]))
    assert max(sizes_of(calls)) > 4


def test_large_batches_come_few_to_a_call_and_an_error_ends_them(buffer, monkeypatch):
    monkeypatch.setattr(stock, "MAX_BYTES", 30_000)
    with spying(buffer) as calls:
        take(buffer, 20, 100)
    assert max(sizes_of(calls)) == 3
    betas = iter([1] * 30 + [2])
    with buffer.batches(8, beta=betas.__next__) as batches:
        assert len(list(islice(batches, 30))) == 30
        with pytest.raises(ValueError, match="beta must be a finite number, from 0 to 1"):
            next(batches)


def test_steps_are_distinct_within_each_batch_and_the_caller_s_own_adds_arrive():
    with RemoteBuffer(12, sampler=relive.Uniform(replace=False), seed=0) as buffer:
        add_run(buffer, range(20))
        with buffer.batches(12) as batches:
            for batch in islice(batches, 100):
                assert sorted(batch.reward) == list(range(8, 20))
            add_run(buffer, [20], start=20)
            assert sorted(next(islice(batches, 66, None)).reward) == list(range(9, 21))
