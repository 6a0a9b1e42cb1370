import dataclasses
import itertools

import numpy as np
import pytest

import relive
from relive import _kernel
from support.helpers import add_run, assert_frequencies, filled, with_priorities


def draw_ids(buffer, size, times, **options):
    return np.array([buffer.sample(size, **options).id for _ in range(times)])


def probabilities(buffer):
    return buffer.get(buffer.ids()).probability.tolist()


def test_the_frequency_check_can_fail():
    with pytest.raises(AssertionError, match="the draws don't follow the weights"):
        assert_frequencies(filled(50).sample(50_000).id, {i: 100 + i for i in range(50)})


@pytest.mark.parametrize("added", [30, 50, 137])
@pytest.mark.parametrize("replace", [True, False])
def test_uniform_frequencies(added, replace):
    buffer = filled(added, 50, sampler=relive.Uniform(replace))
    ids = draw_ids(buffer, 10, 3000)
    assert_frequencies(ids, dict.fromkeys(buffer.ids().tolist(), 1))
    assert all(len(set(row)) == 10 for row in ids) == (not replace)


def test_without_replacement_every_ordering_is_alike():
    ids = draw_ids(filled(4, sampler=relive.Uniform(replace=False)), 3, 5000)
    orderings = [100 * a + 10 * b + c for a, b, c in itertools.permutations(range(4), 3)]
    assert_frequencies(ids @ [100, 10, 1], dict.fromkeys(orderings, 1))


def test_without_replacement_a_batch_may_be_the_whole_buffer_but_no_more():
    buffer = filled(1500, 1000, sampler=relive.Uniform(replace=False))
    assert sorted(buffer.sample(1000).id) == list(range(500, 1500))
    with pytest.raises(relive.NotEnoughData, match="1001 distinct"):
        buffer.sample(1001)


@pytest.mark.parametrize(("added", "capacity"), [(5, 8), (64, 64), (100, 65), (1500, 600)])
@pytest.mark.parametrize("batch_size", [1, 32])
def test_prioritized_frequencies(added, capacity, batch_size):
    values = np.random.default_rng(0).choice([0, 1, 2, 9], added)
    buffer = with_priorities(values, capacity, alpha=0.6)
    ids = draw_ids(buffer, batch_size, 20_000 // batch_size)
    assert_frequencies(ids, {id: values[id] ** 0.6 for id in buffer.ids().tolist()})


def test_a_batch_is_stratified_and_shuffled():
    ids = draw_ids(with_priorities([1.0] * 8), 8, 2000)
    assert (np.sort(ids) == np.arange(8)).all()
    assert_frequencies(ids[:, 0], dict.fromkeys(range(8), 1))


def test_the_tree_does_not_drift():
    buffer = with_priorities([1, 1])
    for spike in (1e8, 1e200):
        buffer.update_priorities(0, spike)
        buffer.update_priorities(0, 1)
        assert probabilities(buffer) == [0.5, 0.5]


@pytest.mark.parametrize(("offset", "child"), [(0, 0), (1.999, 0), (2, 2), (3, 2), (3.5, 2)])
def test_a_descent_never_ends_on_an_empty_leaf(offset, child):
    assert _kernel.pick_child([2, 0, 1, 0, 0, 0, 0, 0], offset) == child
    assert _kernel.pick_child([0, 2, 0, 1, 0, 0, 0, 0], offset) == child + 1


@pytest.mark.parametrize("alpha", [0, 1])
def test_empty_slots_and_zero_priorities_are_never_drawn(alpha):
    buffer = with_priorities([2, 0, 1], capacity=5, alpha=alpha)
    assert_frequencies(draw_ids(buffer, 1, 3000), {0: 2**alpha, 2: 1})
    buffer.update_priorities([0, 2], [0, 0])
    with pytest.raises(relive.NotEnoughData, match="priority 0"):
        buffer.sample(1)


def test_a_late_update_does_not_land_on_a_newer_step():
    buffer = with_priorities([4, 4, 4])
    add_run(buffer, [0], start=3)
    assert buffer.update_priorities([0, -1], [0.5, 0.5]) == 0
    assert buffer.stats().stale_updates == 1
    assert probabilities(buffer) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_bad_error_is_named_and_changes_nothing(bad):
    buffer = with_priorities([1, 2, 3])
    with pytest.raises(ValueError, match=r"errors: expected finite values.*position 1"):
        buffer.update_priorities([0, 1], [5, bad])
    with pytest.raises(ValueError, match="priority: expected finite values"):
        add_run(buffer, [0], priority=bad)
    assert buffer.priorities([0, 1, 2]).tolist() == [1, 2, 3]


@pytest.mark.parametrize("id", [3, -2, 2**62])
def test_an_id_never_issued_is_refused(id):
    buffer = with_priorities([1, 2, 3])
    with pytest.raises(ValueError, match=f"id {id} was never issued"):
        buffer.update_priorities([0, id], [9, 9])
    assert buffer.priorities(0) == 1
    with pytest.raises(ValueError, match="never issued"):
        relive.Buffer(3, sampler=relive.Prioritized()).update_priorities([id], [9])


def test_errors_become_priorities():
    buffer = with_priorities([1, 2, 3], eps=0.01)
    buffer.update_priorities([0, 1], [-2, 0])
    assert buffer.priorities([[0], [1]]).tolist() == [[2.01], [0.01]]


def test_with_duplicates_the_last_wins():
    buffer = with_priorities([1, 2, 3])
    assert buffer.update_priorities([0, 0], [4, 6]) == 2
    assert probabilities(buffer) == pytest.approx([6 / 11, 2 / 11, 3 / 11])


def test_errors_may_be_a_column_but_are_not_broadcast():
    buffer = with_priorities([1, 2, 3, 4])
    assert buffer.update_priorities([0, 1], [[5], [6]]) == 2
    assert buffer.update_priorities([[0, 1], [2, -1]], np.ones((2, 2), np.float16)) == 3
    for errors in (1.0, np.ones((2, 2)), [1, 2, 3]):
        with pytest.raises(ValueError, match="errors: expected the ids' shape"):
            buffer.update_priorities([0, 1], errors)


def weights_by_id(batch):
    return dict(zip(batch.id.tolist(), batch.weight.tolist(), strict=True))


@pytest.mark.parametrize(
    ("normalize", "last_two"), [("buffer", {1: 0.5, 2: 0.25}), ("batch", {1: 1, 2: 0.5})]
)
def test_importance_weights(normalize, last_two):
    buffer = with_priorities([1, 4, 16], alpha=0.5, beta=1, normalize=normalize)
    assert probabilities(buffer) == pytest.approx([1 / 7, 2 / 7, 4 / 7])
    assert weights_by_id(buffer.sample(7)) == {0: 1, 1: 0.5, 2: 0.25}
    assert weights_by_id(buffer.sample(7, beta=0.5))[2] == 0.5
    pairs = (buffer.sample(2) for _ in range(100))
    assert weights_by_id(next(b for b in pairs if set(b.id) == {1, 2})) == last_two


def test_weights_multiply_losses_row_by_row():
    batch = with_priorities([1, 4], beta=1).sample(5)
    one_of_each = batch[[batch.id.argmin(), batch.id.argmax()]]
    assert (one_of_each.weight * [2, 8]).mean() == 2


def test_a_new_step_inherits_the_largest_priority():
    buffer = with_priorities([1, 4, 16], capacity=4, alpha=0.5)
    add_run(buffer, [0], start=3)
    assert probabilities(buffer)[3] == pytest.approx(4 / 11)


def test_a_spike_is_not_handed_on_once_it_is_gone():
    buffer = with_priorities([1000, 0.5, 0.25], capacity=4)
    inherited, after_eviction = add_run(buffer, [0, 0], start=3)
    assert buffer.priorities([inherited, after_eviction]).tolist() == [1000, 0.5]
    buffer.drop_before(inherited)
    assert buffer.priorities(add_run(buffer, [0], start=5)).tolist() == [1]


def test_lap():
    buffer = with_priorities([0.1, 1, 32], alpha=0.4, beta=0, floor=1)
    assert_frequencies(draw_ids(buffer, 1, 3000), {0: 1, 1: 1, 2: 4})
    assert (buffer.sample(12).weight == 1).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: buffer.update_priorities([0], [1.0]),
        lambda buffer: buffer.priorities([0]),
        lambda buffer: buffer.sample(1, beta=0.5),
        lambda buffer: buffer.sample(1).probability,
        lambda buffer: add_run(buffer, [0], priority=1.0),
    ],
)
def test_priorities_are_never_silently_ignored(call):
    buffer = filled(3)
    with pytest.raises(
        (ValueError, AttributeError),
        match=r"needs a sampler with priorities|sampler has no priorities",
    ):
        call(buffer)
    assert buffer.stats().added == 3


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": -1},
        {"alpha": np.nan},
        {"beta": 2},
        {"eps": -1},
        {"floor": np.inf},
        {"normalize": "max"},
    ],
)
def test_options_out_of_range_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be (a finite number|one of)"):
        relive.Prioritized(**options)


def test_a_sampler_is_an_immutable_description():
    sampler = relive.Prioritized()
    one, other = filled(3, sampler=sampler), filled(3, sampler=sampler)
    one.update_priorities(0, 9)
    assert other.priorities(0) == 1
    with pytest.raises(dataclasses.FrozenInstanceError, match="cannot assign to field 'alpha'"):
        sampler.alpha = 1
    with pytest.raises(TypeError, match="sampler must be an instance"):
        relive.Buffer(3, sampler=relive.Prioritized)


@pytest.mark.parametrize("alpha", [0, 0.7, 1, 1.3])
@pytest.mark.parametrize(("added", "capacity"), [(30, 50), (137, 50), (31_000, 20_000)])
def test_rank_frequencies(alpha, added, capacity):
    buffer = filled(added, capacity, sampler=relive.RankPrioritized(alpha))
    ids = buffer.ids()
    errors = np.random.default_rng(0).permutation(len(ids))
    buffer.update_priorities(ids, -errors)
    ranks = len(ids) - errors[draw_ids(buffer, 16, 7000) - ids[0]]
    width = len(ids) // 10  # ranks are pooled, so that the rare ones can be tested too
    masses = np.arange(1.0, len(ids) + 1) ** -alpha
    assert_frequencies((ranks - 1) // width, dict(enumerate(masses.reshape(10, -1).sum(1))))
    assert_frequencies(
        np.minimum(ranks, 4), {1: masses[0], 2: masses[1], 3: masses[2], 4: masses[3:].sum()}
    )


def test_ranks_stay_exact_in_a_large_buffer_under_churn():
    rng = np.random.default_rng(0)
    buffer = filled(30_000, 20_000, sampler=relive.RankPrioritized(normalize="buffer"))
    for round in range(30):
        zeros = np.zeros(700)
        buffer.add_batch(zeros, zeros, zeros, zeros, zeros, zeros)
        ids = rng.choice(buffer.ids(), 3000)
        buffer.update_priorities(ids, rng.integers(0, 1 + round**3, 3000))
        if round % 10 == 5:
            buffer.drop_before(buffer.ids()[-2000])
        ids = buffer.ids()
        ranks = np.lexsort((-ids, -buffer.priorities(ids))).argsort() + 1.0
        expected = ranks**-0.7 / (ranks**-0.7).sum()
        np.testing.assert_allclose(buffer.get(ids).probability, expected, rtol=2e-7)
        batch = buffer.sample(300)
        np.testing.assert_allclose(batch.probability, expected[batch.id - ids[0]], rtol=2e-7)
        np.testing.assert_allclose(
            batch.weight, (batch.probability / expected.min()) ** -0.5, rtol=1e-6
        )


@pytest.mark.parametrize("half_life", [5, 40, 1e15])
@pytest.mark.parametrize("added", [20, 137])
def test_recent_frequencies(half_life, added):
    buffer = filled(added, 30, sampler=relive.Recent(half_life))
    expected = {id: 0.5 ** ((added - id) / half_life) for id in buffer.ids().tolist()}
    assert_frequencies(buffer.sample(30_000).id, expected)


def test_shuffled_passes_hold_each_step_once_in_any_order_alike():
    passes = draw_ids(filled(11, 4, sampler=relive.Shuffled()), 7, 4000).reshape(-1, 4) - 7
    orderings = [np.dot(order, [1000, 100, 10, 1]) for order in itertools.permutations(range(4))]
    assert_frequencies(passes @ [1000, 100, 10, 1], dict.fromkeys(orderings, 1))


def test_a_pass_skips_the_evicted_and_leaves_newcomers_to_the_next():
    buffer = filled(100, sampler=relive.Shuffled())
    early = buffer.sample(30).id.tolist()
    add_run(buffer, [0] * 20, start=100)
    with pytest.raises(
        ZeroDivisionError, match="by zero"
    ):  # a failed draw takes nothing from the pass
        buffer.sample(99, reward_transform=lambda rewards: 1 // 0)
    rest = sorted(set(range(20, 100)) - set(early))
    assert sorted(buffer.sample(len(rest)).id) == rest
    assert sorted(buffer.sample(100).id) == list(range(20, 120))


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("half_life .* from 0.01 to", lambda: relive.Recent(0)),
        ("half_life must be a finite number", lambda: relive.Recent(np.inf)),
        ("alpha .* from 0 to 10", lambda: relive.RankPrioritized(alpha=-1)),
        ("steps must be at least 1", lambda: relive.PerEpisode(0)),
    ],
)
def test_the_other_samplers_options_are_checked(message, build):
    with pytest.raises(ValueError, match=message):
        build()
