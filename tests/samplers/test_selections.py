"""`select`, `draw_by` and `column`."""

import multiprocessing
import pickle
from functools import partial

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
    get,
    without,
)
from support.helpers import assert_frequencies, assert_same, varied_buffer, varying_buffer
from support.systems import needs_fork, shared

CHOSEN = [41, 42, 57, 58, 59, 60, 99]


def among(ids, count, rng):
    return rng.choice(ids, count)


def weighted(count, rng):
    ids = rng.choice(CHOSEN, count)
    return ids, ids / 4


KINDS = {
    "select": lambda buffer, ids, seed=0: buffer.select(ids, seed),
    "draw_by": lambda buffer, ids, seed=0: buffer.draw_by(partial(among, ids), seed),
}
both_kinds = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
each_view = pytest.mark.parametrize("options", STEP_VIEWS.values(), ids=STEP_VIEWS)


@both_kinds
@each_view
def test_every_view_reads_the_whole_buffer_around_the_chosen_steps(make, options):
    buffer = episodic(sampler=relive.Prioritized())
    buffer.update_priorities(STORED, STORED % 7)
    batch = draw(make(buffer, CHOSEN), 700, options)
    assert_frequencies(drawn_ids(batch), dict.fromkeys(CHOSEN, 1))
    assert_same(batch, without(get(buffer, drawn_ids(batch), options), "probability"))


@both_kinds
def test_only_full_sequences_are_drawn_without_padding(make):
    batch = make(episodic(), CHOSEN).sample_sequences(300, 3, pad=False)
    assert_frequencies(batch.anchor_id, {41: 1, 42: 1, 60: 1})
    assert batch.valid.all()


@both_kinds
def test_hindsight_finds_goals_outside_the_selection(make):
    buffer = relive.Buffer(8)
    for t in range(10):
        obs, after = ({"achieved_goal": [x], "desired_goal": [-1]} for x in (t, t + 1))
        buffer.add(obs, 0, 0.0, after, False, t % 5 == 4)
    hindsight = relive.Hindsight(lambda a, b, *_: (a == b)[:, 0] * 1.0, strategy="final")
    goals = make(buffer, [6]).sample(100, hindsight=hindsight).obs["desired_goal"]
    assert set(goals.ravel()) == {-1, 10}


@both_kinds
def test_retired_steps_are_left_out(make):
    buffer = episodic()
    source = make(buffer, CHOSEN)
    assert source.retire([42, 58]) == 2
    assert_frequencies(source.sample(2000).id, dict.fromkeys([41, 57, 59, 60, 99], 1))


@both_kinds
def test_draws_count_in_stats_and_leave_the_buffers_own_draws_alone(make):
    buffer, twin = episodic(), episodic()
    source = make(buffer, episode_of(50))
    source.sample(7)
    source.sample_episodes(1)
    valid = source.sample_sequences(4, 3).valid
    assert buffer.stats().sampled == 7 + 5 + valid.sum()
    assert_same(buffer.sample(20), twin.sample(20))


@both_kinds
def test_draws_obey_the_rate_limit(make):
    buffer = episodic(10, limit=relive.RateLimit(1, 10, 8, timeout=0.01))
    source = make(buffer, [3, 4])
    source.sample(8)
    with pytest.raises(TimeoutError, match="RateLimit"):
        source.sample(8)
    add_steps(buffer, 8)
    assert source.sample(8).size == 8


@both_kinds
def test_a_selection_serves_mixtures_and_batches(make):
    buffer = episodic(sampler=relive.Prioritized())
    mixture = relive.Mixture({"some": (make(buffer, CHOSEN), 3), "all": (buffer, 1)}, seed=0)
    with mixture.batches(40, beta=0.5) as batches:
        batch = next(batches)
    assert np.isin(batch.local_id[batch.source == 0], CHOSEN).sum() == 30
    assert "probability" not in batch
    assert mixture.update(batch.id, reward=-batch.obs) == 40
    assert (buffer.get(batch.local_id).reward == -batch.obs).all()
    twin = make(buffer, CHOSEN)
    with make(buffer, CHOSEN).batches(9, length=2) as batches:
        for _ in range(3):
            assert_same(next(batches), twin.sample_sequences(9, 2))


@both_kinds
def test_a_draw_that_fails_leaves_the_next_as_it_would_have_been(make):
    buffer = episodic()
    source = make(buffer, CHOSEN)
    with pytest.raises(ZeroDivisionError, match="zero"):
        source.sample(9, reward_transform=lambda _: 1 / 0)
    failing = relive.Mixture({"a": (source, 1), "b": (episodic(4), 1)})
    with pytest.raises(relive.NotEnoughData, match="member 'b'"):
        failing.sample_sequences(8, 3, pad=False)
    with pytest.raises(ValueError, match="beta="):
        source.sample(9, beta=0.5)
    assert buffer.stats().sampled == 0
    assert_same(source.sample(30), make(buffer, CHOSEN).sample(30))


@both_kinds
def test_a_pickle_goes_on_with_the_same_draws(make):
    buffer = episodic()
    source = make(buffer, CHOSEN)
    source.sample(5)
    other_buffer, other = pickle.loads(pickle.dumps((buffer, source)))
    assert_same(other.sample(30), source.sample(30))
    other_buffer.retire(CHOSEN[1:])
    assert other.sample(1).id == 41
    assert buffer.stats().drawable == 60


@needs_fork
@both_kinds
@pytest.mark.parametrize("is_shared", [False, shared(True)])
def test_each_fork_draws_differently(make, is_shared):
    source, fork = make(episodic(shared=is_shared), STORED), multiprocessing.get_context("fork")
    mine, theirs = fork.Pipe()

    def two_draws():
        return [tuple(source.sample(20).id) for _ in range(2)]

    draws = []
    for _ in range(2):
        process = fork.Process(target=lambda: theirs.send(two_draws()))
        process.start()
        assert mine.poll(60)
        draws += mine.recv()
        process.join()
    assert len({*draws, *two_draws()}) == 6


def test_ids_are_a_set_that_shrinks_as_steps_go():
    buffer = episodic()
    given = np.array([[99, 41, 41], [-1, 3, 70]])
    source = buffer.select(given)
    assert (source.ids().tolist(), len(source)) == ([41, 70, 99], 3)
    given[:] = 50
    add_steps(buffer, 10)
    buffer.retire(99)
    assert (source.ids().tolist(), len(source)) == ([70], 1)
    assert set(source.sample(20).id) == {70}


def test_episodes_are_selected_by_their_first_steps():
    buffer = episodic(105)
    with pytest.raises(ValueError, match="id 54 doesn't begin its episode"):
        buffer.select(episodes=[50, 54])
    source = buffer.select(episodes=buffer.locate([50, 54, 67, 46, 101, -1])[0], seed=0)
    assert source.ids().tolist() == sorted([46, 48, *episode_of(50), *episode_of(61), 101, 103])
    add_steps(buffer, 5)  # the episode of 101 is now whole, but not all in the selection
    episodes = source.sample_episodes(200, replace=True)
    assert_frequencies([episode.id[0] for episode in episodes], {50: 1, 61: 1})
    assert sorted(source.sample_padded_episodes(2).id.tolist()) == [episode_of(50), episode_of(61)]
    buffer.retire(63)
    with pytest.raises(relive.NotEnoughData, match="2 distinct episodes"):
        source.sample_episodes(2)
    buffer.retire(58)
    with pytest.raises(relive.NotEnoughData, match="no whole episode"):
        source.sample_episodes(1)


def test_an_empty_selection_says_why():
    buffer = episodic()
    for source in buffer.select([]), buffer.select(episodes=[]), relive.Buffer(5).select([]):
        assert len(source) == len(source.ids()) == 0
        with pytest.raises(relive.NotEnoughData, match="made of no ids"):
            source.sample(1)
    last_row = buffer.add(0.0, 0, 0.0, None, False, True)
    source = buffer.select([1, 2, 3, 50, 51, last_row])
    buffer.retire([50, 51])
    with pytest.raises(relive.NotEnoughData, match="3 are evicted, 2 are retired and 1 have no"):
        source.sample(1)
    assert source.sample(1, fields=["obs"]).id == last_row


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({}, TypeError, "either ids or episodes"),
        ({"ids": [50], "episodes": [50]}, TypeError, "either ids or episodes"),
        ({"ids": [50, 100]}, ValueError, "100 was never issued"),
        ({"ids": [-2]}, ValueError, "-2 was never issued"),
        ({"ids": [50.5]}, relive.SchemaError, "ids"),
        ({"ids": STORED > 70}, relive.SchemaError, "ids"),
        ({"episodes": [3]}, KeyError, "3"),
        ({"ids": [50], "seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_selections_are_refused(arguments, error, cause):
    with pytest.raises(error, match=cause):
        episodic().select(**arguments)


@each_view
def test_a_rules_weights_stay_with_their_rows(options):
    buffer = episodic()
    buffer.retire([41, 99])
    batch = draw(buffer.draw_by(weighted, 0), 50, options)
    assert_same(batch.weight, np.float32(drawn_ids(batch) / 4))


def test_in_an_episode_draw_an_id_stands_for_its_episode():
    buffer = episodic()
    source = buffer.draw_by(lambda count, rng: ([57, 42], [2, 3]))
    episodes = source.sample_episodes(2)
    assert [one.id.tolist() for one in episodes] == [episode_of(57), episode_of(42)]
    assert [one.weight.tolist() for one in episodes] == [[2] * 5, [3] * 5]
    padded = source.sample_padded_episodes(2, length=6)
    assert (padded.anchor_id.tolist(), padded.weight.tolist()) == ([51, 40], [2, 3])
    buffer.retire(40)
    ids = buffer.draw_by(weighted, 0).sample_padded_episodes(50, replace=True).anchor_id
    assert set(ids) == set(first_of(np.array(CHOSEN))) - {40}


def test_a_rule_is_asked_again_if_its_choice_is_evicted_meanwhile():
    buffer, answers = episodic(), []

    def oldest(count, rng):
        answers.append(buffer.ids()[:count])
        if len(answers) == 1:
            add_steps(buffer, 2)
        return answers[-1]

    batch = buffer.draw_by(oldest, 0).sample(4)
    assert (len(answers), buffer.stats().sampled) == (2, 4)
    assert batch.id[2:].tolist() == [42, 43]
    assert set(batch.id[:2]) <= {42, 43, 44, 45}
    assert (batch.obs == batch.id).all()


@pytest.mark.parametrize(
    ("answer", "error", "cause"),
    [
        (lambda: 1 / 0, RuntimeError, "raised ZeroDivisionError"),
        (lambda: next(iter(())), RuntimeError, "raised StopIteration"),
        (lambda: None, relive.SchemaError, "the ids of"),
        (lambda: "ab", relive.SchemaError, "the ids of"),
        (lambda: [50.5, 51], relive.SchemaError, "the ids of"),
        (lambda: [True, False], relive.SchemaError, "the ids of"),
        (lambda: [50], relive.SchemaError, "must return 2 ids"),
        (lambda: [[50, 51]], relive.SchemaError, "must return 2 ids"),
        (lambda: ([[50], [51, 52]], [1, 1]), relive.SchemaError, "the ids of"),
        (lambda: [50, 39], relive.SchemaError, "39, which was evicted"),
        (lambda: [50, 100], relive.SchemaError, "100, which was never issued"),
        (lambda: [50, -1], relive.SchemaError, "-1, which was never issued"),
        (lambda: [50, 70], relive.NotEnoughData, None),
        (lambda: ([50, 51], [1]), relive.SchemaError, "must return 2 weights"),
        (lambda: ([50, 51], None), relive.SchemaError, "weights"),
        (
            lambda: ([50, 51], [1, np.nan]),
            relive.SchemaError,
            "finite weights of 0 or more, got nan",
        ),
        (lambda: ([50, 51], [0, -1]), relive.SchemaError, "weights of 0 or more, got -1"),
        (
            lambda: ([50, 51], [np.inf, 1]),
            relive.SchemaError,
            "finite weights of 0 or more, got inf",
        ),
        (lambda: ([50, 51], [1e300, 1]), relive.SchemaError, "weights"),
    ],
)
def test_a_bad_rule_is_named_and_changes_no_counter(answer, error, cause):
    def my_rule(count, rng):
        return answer()

    buffer = episodic(max_uses=1)
    buffer.retire(70)
    before = buffer.stats()
    with pytest.raises(error, match="the rule 'my_rule'") as raised:
        buffer.draw_by(my_rule).sample(2)
    assert raised.match(cause or "too few ids that can be drawn")
    assert buffer.stats() == before


def test_a_rule_cannot_give_weights_for_only_some_rows():
    buffer, answers = episodic(), iter([([50, 51], [2, 3]), [52, 53]])
    buffer.retire(50)
    with pytest.raises(relive.SchemaError, match="weights always or never"):
        buffer.draw_by(lambda count, rng: next(answers)).sample(2)


def test_a_rule_is_not_asked_when_nothing_can_be_drawn():
    buffer = relive.Buffer(10)
    source = buffer.draw_by(lambda count, rng: 1 / 0)
    with pytest.raises(relive.NotEnoughData, match="the buffer is empty"):
        source.sample(1)
    add_steps(buffer, 4)
    buffer.retire(buffer.ids())
    with pytest.raises(relive.NotEnoughData, match="all 4 stored steps are retired"):
        source.sample(1)


def test_what_needs_fixed_steps_is_refused_for_a_rule():
    buffer = episodic()
    source = buffer.draw_by(weighted)
    calls = source.ids, partial(source.column, "obs"), partial(source.epoch, 4, seed=0)
    for call in (*calls, partial(episodic().extend_from, source)):
        with pytest.raises(TypeError, match="no fixed steps"):
            call()
    with pytest.raises(TypeError, match="rule"):
        buffer.draw_by([50])


@pytest.mark.parametrize(
    "make", [varied_buffer, partial(varied_buffer, compress=True), varying_buffer]
)
def test_a_column_is_what_get_gives_in_the_order_of_ids(make):
    buffer = make()
    buffer.retire(buffer.ids()[2])
    for source in buffer, buffer.select(buffer.ids()[::-1][:-1]), buffer.select(buffer.ids()[1:2]):
        steps = buffer.get(source.ids())
        for name in {*buffer.schema.fields} - {"truncated"}:
            assert_same(source.column(name), steps[name])
        for leaf in steps.obs:
            assert_same(source.column(f"obs/{leaf}"), steps.obs[leaf])
    assert buffer.stats().sampled == 0


def test_a_column_is_a_copy_and_may_be_empty():
    buffer = episodic()
    buffer.column("obs")[:] = 0
    assert buffer.column("obs").tolist() == STORED.tolist()
    assert_same(buffer.select([]).column("obs"), np.float32([]))
    buffer.clear()
    assert_same(buffer.column("obs"), np.float32([]))


def test_a_bad_column_is_refused():
    with pytest.raises(ValueError, match="obs/nose"):
        varied_buffer().column("obs/nose")
    with pytest.raises(TypeError, match="path must be a name"):
        episodic().column(["obs"])
    with pytest.raises(relive.NotEnoughData, match="empty"):
        relive.Buffer(5).column("obs")
