"""`retire` and `max_uses`, under every sampler."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Timer

import numpy as np
import pytest

import relive
from support.drawing import (
    STEP_VIEWS,
    STORED,
    add_steps,
    draw,
    drawn_ids,
    episode_of,
    episodic,
    first_of,
    wait_until,
)
from support.helpers import assert_frequencies, assert_same

SAMPLERS = [
    relive.Uniform(),
    relive.Uniform(replace=False),
    relive.Prioritized(alpha=0.5, beta=0.7, eps=0, normalize="buffer"),
    relive.RankPrioritized(alpha=0.5, beta=0.7, normalize="buffer"),
    relive.Recent(1000),
    relive.Shuffled(),
    relive.PerEpisode(1),
    relive.Oldest(),
]
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
DISTINCT = relive.Uniform(replace=False), relive.Oldest()


def priority_of(ids):
    return 1 + ids * 37 % 2003 / 100


def chances(sampler, ids):
    """Of the ids that remain, which ascend."""
    if isinstance(sampler, relive.Prioritized):
        masses = priority_of(ids) ** sampler.alpha
    elif isinstance(sampler, relive.RankPrioritized):
        masses = (1.0 + np.argsort(np.argsort(-priority_of(ids)))) ** -sampler.alpha
    elif isinstance(sampler, relive.Recent):
        masses = 2 ** (ids / sampler.half_life)
    elif isinstance(sampler, relive.PerEpisode):
        masses = np.array([set(episode_of(id)) <= set(ids) for id in ids], float)
    else:
        masses = np.ones(len(ids))
    return masses / masses.sum()


@pytest.mark.parametrize("sampler", [*SAMPLERS[:-1], relive.Recent(30)], ids=repr)
@pytest.mark.parametrize("retired", ["few", "nearly all"])
@pytest.mark.parametrize("options", [{}, {"length": 2, "pad": False}], ids=["steps", "sequences"])
def test_chances_and_weights_are_those_of_the_steps_that_remain(sampler, retired, options):
    size = 60 if retired == "few" else 2000
    buffer = episodic(size + 20, size, sampler=sampler)
    buffer.retire([21, 33, 38])  # the first two are evicted, and their slots are used again
    add_steps(buffer, 14)
    add_steps(buffer, 6)
    stored = buffer.ids()
    if hasattr(sampler, "alpha"):
        buffer.update_priorities(stored, priority_of(stored))
    if retired == "few":
        left = np.setdiff1d(stored, [40, 47, 54, 55, 99])
    else:
        far = 1930 if sampler == relive.Recent(30) else 50
        left = np.sort([*episode_of(far), far + 13, 1965, *episode_of(2001)])
    assert buffer.retire(np.setdiff1d(stored, left)) == size - len(left)
    assert (len(buffer), buffer.stats().drawable) == (size, len(left))

    rows = 4 if sampler in DISTINCT else 1500
    batches = [draw(buffer, rows, options) for _ in range(3000 // rows)]
    ids, expected = np.concatenate([drawn_ids(batch) for batch in batches]), chances(sampler, left)
    fits = left % 10 < (8 if options else 10)
    assert_frequencies(ids, dict(zip(left.tolist(), expected * fits, strict=True)))
    weights = np.concatenate([batch.weight for batch in batches])
    if hasattr(sampler, "alpha"):
        chance = expected[np.searchsorted(left, ids)]
        np.testing.assert_allclose(batches[0].probability, chance[:rows], rtol=1e-5)
        np.testing.assert_allclose(weights, (chance / expected.min()) ** -0.7, rtol=1e-5)
    else:
        assert (weights == 1).all()


def test_oldest_passes_over_retired_steps_and_shuffled_ends_its_pass_without_them():
    buffer = episodic(sampler=relive.Oldest())
    buffer.retire([40, 42, 43])
    assert buffer.sample(3).id.tolist() == buffer.sample(3).id.tolist() == [41, 44, 45]
    assert buffer.sample_sequences(4, 3, pad=False).anchor_id.tolist() == [41, 44, 45, 50]
    buffer = episodic(sampler=relive.Shuffled())
    rest = np.setdiff1d(STORED, buffer.sample(20).id)
    buffer.retire(rest[:15])
    assert sorted(buffer.sample(25).id) == rest[15:].tolist()


@each_sampler
def test_a_buffer_of_retired_steps_says_so_and_recovers(sampler):
    buffer = episodic(sampler=sampler)
    before = buffer.get(STORED, n_step=3, gamma=0.5).reward
    assert buffer.retire([-1, 3, 50, 50]) == 1
    assert buffer.retire(STORED) == 59
    with pytest.raises(relive.NotEnoughData, match="all 60 stored steps are retired"):
        buffer.sample(1)
    with pytest.raises(relive.NotEnoughData, match="retired"):
        buffer.sample_episodes(1)
    assert_same(buffer.get(STORED, n_step=3, gamma=0.5).reward, before)
    add_steps(buffer, 10)
    assert buffer.sample(10).id.min() >= 100


def test_an_episode_with_a_retired_step_is_not_drawn_even_if_it_ends_later():
    buffer = episodic(96)
    buffer.retire([44, 93])
    add_steps(buffer, 4)
    ids = buffer.sample_padded_episodes(1000, replace=True).anchor_id
    assert_frequencies(ids, dict.fromkeys(set(first_of(STORED).tolist()) - {40, 91}, 1))


def test_a_bad_id_retires_nothing():
    buffer = episodic()
    with pytest.raises(ValueError, match="100 was never issued"):
        buffer.retire([50, 100])
    assert buffer.stats().drawable == 60


def assert_each_use_once(batches, max_uses):
    pairs = [pair for one in batches for pair in zip(drawn_ids(one), one.uses, strict=True)]
    assert sorted(pairs) == [(id, use + 1) for id in STORED for use in range(max_uses)]


def until_used_up(source, rows=1):
    batches = []
    while True:
        try:
            batches.append(source.sample(rows))
        except relive.NotEnoughData:
            return batches


@pytest.mark.parametrize(
    "sampler", [one for one in SAMPLERS if one != relive.PerEpisode(1)], ids=repr
)
@pytest.mark.parametrize("view", ["n-step", "offsets", "sequences"])
def test_the_bound_is_exact_within_a_batch(sampler, view):
    buffer = episodic(sampler=sampler, max_uses=3)
    rows = 60 if sampler in DISTINCT else 90
    assert_each_use_once([draw(buffer, rows, STEP_VIEWS[view]) for _ in range(180 // rows)], 3)
    assert buffer.stats().drawable == 0


@each_sampler
def test_a_draw_that_fails_uses_nothing_up(sampler):
    buffer = episodic(sampler=sampler, max_uses=2)
    before = buffer.stats()
    with pytest.raises(relive.NotEnoughData, match="121"):
        buffer.sample(121)
    with pytest.raises(relive.NotEnoughData, match="25"):
        buffer.sample_episodes(25, replace=True)
    for method in buffer.sample, buffer.sample_episodes, buffer.select(STORED).sample:
        with pytest.raises(ZeroDivisionError, match="zero"):
            method(10, reward_transform=lambda _: 1 / 0)
    with pytest.raises(ValueError, match="length"):
        buffer.sample_padded_episodes(3, length=2)
    assert not buffer.get(STORED).uses.any()
    assert buffer.stats() == before
    assert_same(buffer.sample(20), episodic(sampler=sampler, max_uses=2).sample(20))


def test_per_episode_leaves_an_episode_once_one_of_its_steps_is_used_up():
    buffer = episodic(sampler=relive.PerEpisode(3), max_uses=2)
    groups = np.concatenate([batch.id for batch in until_used_up(buffer, 6)]).reshape(-1, 3)
    assert (first_of(groups) == first_of(groups[:, :1])).all()
    uses = np.bincount(groups.ravel(), minlength=100)[STORED]
    assert uses.tolist() == buffer.get(STORED).uses.tolist()
    assert uses.max() == 2
    assert len(set(first_of(STORED[uses == 2]))) >= 11  # a batch may need two episodes


def test_an_episode_draw_uses_each_of_its_steps():
    buffer = episodic(max_uses=2)
    padded = buffer.sample_padded_episodes(4, length=6)
    assert padded.uses.tolist() == [1] * 4  # of the anchors, as in a sequence
    used = buffer.get(padded.id[padded.valid])
    assert_each_use_once([used, *buffer.sample_episodes(20, replace=True)], 2)


def test_selections_and_rules_share_the_buffers_counts():
    buffer = episodic(max_uses=2)
    batches = [buffer.select(STORED[:10]).sample(15)]
    batches += [buffer.draw_by(lambda count, rng: rng.choice(STORED, count), 0).sample(80)]
    assert_each_use_once(batches + until_used_up(buffer), 2)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_bound_is_exact_across_threads(device):
    buffer = episodic(sampler=relive.Prioritized(), max_uses=10, device=device)
    with ThreadPoolExecutor(4) as pool:
        batches = [one for part in pool.map(until_used_up, [buffer] * 4, [3] * 4) for one in part]
    assert_each_use_once(batches, 10)


SOURCES = {
    "buffer": lambda buffer: buffer.batches(10, prefetch=3),
    "selection": lambda buffer: buffer.select(STORED).batches(10, prefetch=3),
    "epoch": lambda buffer: buffer.epoch(10, seed=0, prefetch=3),
    "mixture": lambda buffer: relive.Mixture({"a": (buffer, 1), "b": (buffer, 1)}).batches(
        10, prefetch=3, transform=lambda batch: batch | {"id": batch.local_id}
    ),
}


@pytest.mark.parametrize("start", SOURCES.values(), ids=SOURCES)
def test_closing_batches_gives_back_what_was_drawn_ahead(start):
    buffer = episodic(max_uses=1)
    with start(buffer) as batches:
        taken = [next(batches)]
        wait_until(lambda: buffer.stats().drawable == 20)
        taken.append(buffer.sample(5))  # this draw must keep its uses
    assert buffer.stats().drawable == 45
    assert_each_use_once(taken + until_used_up(buffer), 1)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_transform_that_fails_gives_back_even_a_queues_first_batch(prefetch, is_mixed):
    buffer = relive.Buffer(10, max_uses=1, when_full="wait")
    source = relive.Mixture({"a": (buffer, 1)}) if is_mixed else buffer
    Timer(0.05, add_steps, (buffer, 10)).start()
    with pytest.raises(ZeroDivisionError, match="zero"):
        next(source.batches(4, prefetch=prefetch, transform=lambda _: 1 / 0))
    assert buffer.stats().drawable == 10


def test_a_mixture_that_fails_gives_back_even_a_queues_first_steps():
    queue = relive.Buffer(10, max_uses=1, when_full="wait")
    mixture = relive.Mixture({"queue": (queue, 1), "few": (episodic(2, max_uses=1), 1)})
    Timer(0.05, add_steps, (queue, 10)).start()
    with pytest.raises(relive.NotEnoughData, match="member 'few'"):
        mixture.sample(8)
    assert queue.stats().drawable == 10


def test_a_mixture_uses_nothing_up_unless_every_member_can_give_its_share():
    once, thrice = episodic(max_uses=1), episodic(max_uses=3)
    mixture = relive.Mixture({"thrice": (thrice, 1), "once": (once, 1)}, seed=0)
    batch = mixture.sample(100)
    with pytest.raises(relive.NotEnoughData, match="member 'once'"):
        mixture.sample(100)
    assert thrice.get(STORED).uses.sum() == once.get(STORED).uses.sum() == 50
    assert max(Counter(batch.local_id[batch.source == 1]).values()) == 1
    assert set(batch.uses[batch.source == 0]) <= {1, 2, 3}
    assert "uses" not in relive.Mixture({"a": (thrice, 1), "b": (episodic(), 1)}).sample(4)


def test_a_mixture_retires_by_its_own_ids_and_can_skip_a_member_that_is_used_up():
    a, b = episodic(), episodic(max_uses=1)
    mixture = relive.Mixture({"a": (a, 1), "b": (b, 1)}, seed=0, skip_empty=True)
    batch = mixture.sample(120)
    assert not mixture.sample(10).source.any()
    assert mixture.retire(batch.id) == len(set(batch.local_id[batch.source == 0]))
    assert not set(a.sample(500).id) & set(batch.local_id[batch.source == 0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_uses": 0}, "max_uses"),
        ({"when_full": "block"}, "when_full"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        relive.Buffer(10, **options)


def test_an_extra_cannot_be_named_uses():
    with pytest.raises(relive.SchemaError, match="Rename the extra"):
        add_steps(relive.Buffer(10, max_uses=1), 2, uses=0)
