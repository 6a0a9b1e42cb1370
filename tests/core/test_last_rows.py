"""Steps added with `next_obs=None`, whose episode has no final observation."""

import copy

import numpy as np
import pytest

import relive
from relive.io import from_minari, to_minari
from support.devices import DEVICE
from support.goals import reached, sparse
from support.helpers import assert_frequencies, assert_same

# Each episode's length, and whether it terminates. A ring of 17 loses the first, and a step more.
EPISODES = [(3, False), (4, False), (1, False), (5, True), (2, False), (1, True), (5, False)]


def columns(episodes=EPISODES):
    """Step t of episode e has the observation, action and reward 10 (e + 1) + t."""
    at = np.concatenate([10 * (e + 1) + np.arange(size) for e, (size, _) in enumerate(episodes)])
    is_last = np.append(np.diff(at) > 1, True)
    terminated = is_last & np.array([ends for _, ends in episodes])[at // 10 - 1]
    return at, terminated, is_last & ~terminated


def demonstrations(capacity=17, obs_of=lambda at: at, **options):
    buffer, (at, *flags) = relive.Buffer(capacity, seed=0, **options), columns()
    buffer.extend(obs_of(at), at, at, None, *flags)
    return buffer


def without_last_rows():
    """The same transitions: a row with no outcome is dropped, and the one before truncated."""
    at, terminated, lacks = columns()
    steps = at, at, at, at + ~terminated, terminated, np.append(lacks[1:] & (np.diff(at) == 1), 0)
    buffer = relive.Buffer(17, seed=0)
    buffer.extend(*(column[~lacks] for column in steps))
    buffer.drop_before(3)
    return buffer


def but_for_ids(batch):
    return {key: batch[key] for key in batch if key not in ("id", "anchor_id")}


def transitions(buffer):
    return buffer.ids()[buffer.get(buffer.ids()).weight > 0]


def test_it_is_a_stored_step_with_a_reward():
    buffer = demonstrations()
    assert (len(buffer), buffer.ids().tolist()) == (17, list(range(4, 21)))
    assert buffer.episodes().length.tolist() == [1, 5, 2, 1, 5]
    assert buffer.episodes().total_reward.tolist() == [30, 210, 101, 60, 360]
    assert buffer.stats().breaks == 0


@pytest.mark.parametrize("options", [{}, {"compress": True}, {"device": DEVICE}], ids=str)
def test_the_add_methods_agree(options):
    def obs_of(at):
        return {"pixels": np.uint8(np.add.outer(at, np.zeros(1024))), "at": at}

    singly, batched = (relive.Buffer(17, **options) for _ in range(2))
    for row in zip(*columns(), strict=True):
        for add, (at, *flags) in ((singly.add, row), (batched.add_batch, [[x] for x in row])):
            next_obs = None if any(row[1:]) else obs_of(np.add(at, 1))
            add(obs_of(at), at, at, next_obs, *flags)
    extended = demonstrations(obs_of=obs_of, **options)
    batches = [b.get(b.ids(), n_step=2, gamma=0.5) for b in (extended, singly, batched)]
    assert batches[0] == batches[1] == batches[2]


def test_get_marks_it_unless_it_is_terminated():
    batch = demonstrations().get([19, 20, 12], n_step=3, gamma=0.5)
    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([73, 74, 44], [74, 74, 44])
    assert (batch.weight.tolist(), batch.reward.tolist()) == ([1, 0, 1], [73, 74, 44])
    np.testing.assert_equal(batch.discount, [0.5, np.nan, 0])
    assert batch.truncated.tolist() == [True, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_step": 3},
        {"n_step": 500, "reward_transform": np.sqrt},
        {"length": 3, "burn_in": 1, "n_step": 2},
        {"length": 4, "burn_in": 1, "align": "arrival"},
    ],
    ids=lambda options: "-".join(options),
)
def test_td_learners_get_what_they_would_without_it(options):
    def read(buffer):
        method = buffer.get_sequences if "length" in options else buffer.get
        return but_for_ids(method(transitions(buffer), gamma=0.5, **options))

    for buffer in (demonstrations(), copy.copy(demonstrations())):
        assert_same(read(buffer), read(without_last_rows()))


def test_td_learners_get_the_same_episodes():
    def drawn(buffer):
        episodes = buffer.sample_episodes(4, n_step=2, gamma=0.5)
        padded = buffer.sample_padded_episodes(4, gamma=0.5)
        padded = padded[padded.obs[:, 0].argsort()]
        return tuple(map(but_for_ids, [padded, *sorted(episodes, key=lambda e: e.obs[0])]))

    assert_same(drawn(demonstrations()), drawn(without_last_rows()))
    with pytest.raises(relive.NotEnoughData, match="4"):
        demonstrations().sample_episodes(5)
    sizes = [e.size for e in demonstrations().sample_episodes(5, fields=["obs", "action"])]
    assert sorted(sizes) == [1, 1, 2, 5, 5]


@pytest.mark.parametrize(
    "sampler", [relive.Uniform(), relive.Prioritized(), relive.Shuffled()], ids=repr
)
def test_only_a_draw_without_next_obs_takes_it(sampler):
    buffer = demonstrations(sampler=sampler)
    every = dict.fromkeys(buffer.ids().tolist(), 1)
    assert_frequencies(buffer.sample(900).id, every | dict.fromkeys([6, 7, 14, 20], 0))
    assert_frequencies(buffer.sample(900, fields=["obs", "action"]).id, every)
    batch = buffer.sample(900, offsets={"action": [0, 1]})
    assert_frequencies(batch.id, every)
    assert (batch.weight == 1).all()


def test_in_a_sequence_it_is_padding_only_beside_next_obs():
    buffer = demonstrations()
    assert buffer.get_sequences(19, 3).id.tolist() == [[19, -1, -1]]
    assert buffer.get_sequences(19, 3, fields=["obs"]).id.tolist() == [[19, 20, -1]]
    assert set(buffer.sample_sequences(99, 5, pad=False).anchor_id) == {8}
    assert set(buffer.sample_sequences(99, 5, pad=False, fields=["obs"]).anchor_id) == {8, 16}
    crossing = buffer.sample_sequences(200, 6, cross_episodes=True, gamma=0.5)
    assert not np.isin(crossing.id, [6, 7, 14, 20]).any()
    assert np.isfinite(crossing.discount).all()


def test_a_window_without_next_obs_runs_through_it():
    buffer = demonstrations()
    batch = buffer.get([19, 20], n_step=9, gamma=1, fields=["obs"])
    assert (batch.reward.tolist(), batch.weight.tolist()) == ([147, 74], [1, 1])
    assert batch.discount.tolist() == [1, 1]


def test_a_buffer_of_last_rows_alone_has_no_transition():
    buffer = relive.Buffer(9)
    buffer.add(0, 0, 0, None, False, True)
    assert buffer.sample(2, fields=["obs"]).size == 2
    with pytest.raises(relive.NotEnoughData, match="next_obs"):
        buffer.sample(2)


def test_its_termination_decides_whether_it_is_a_transition():
    buffer = demonstrations()
    buffer.update([12, 20], terminated=[False, True])
    assert set(buffer.sample(500).id) == set(buffer.ids()) - {6, 7, 12, 14}
    batch = buffer.get([11, 19], n_step=2, gamma=0.5)
    assert (batch.steps.tolist(), batch.discount.tolist()) == ([1, 2], [0.5, 0])


@pytest.mark.parametrize("strategy", ["future", "final", "episode", "random"])
@pytest.mark.parametrize("terminated_fn", [None, reached])
@pytest.mark.parametrize("n_step", [1, 3])
def test_no_stand_in_enters_a_hindsight_target(strategy, terminated_fn, n_step):
    """Each step has the observation that it truly led to as an extra, to tell a stand-in by."""

    def reward_fn(achieved, desired, info):
        assert (achieved[:, 0] == info["outcome"]).all()
        return sparse(achieved, desired, info)

    buffer, (at, *flags) = relive.Buffer(17, seed=0), columns()
    obs = {"achieved_goal": at[:, None], "desired_goal": 0 * at[:, None]}
    buffer.extend(obs, at, at, None, *flags, outcome=at + 1)
    hindsight = relive.Hindsight(reward_fn, strategy=strategy, ratio=1, terminated_fn=terminated_fn)
    options = {"n_step": n_step, "gamma": 0.5, "hindsight": hindsight}
    real_outcomes = set(at[~np.any(flags, axis=0)] + 1)
    for batch in (buffer.sample(500, **options), buffer.get(buffer.ids().repeat(30), **options)):
        goals = batch.obs["desired_goal"][:, 0]
        assert set(goals[batch.relabelled]) <= real_outcomes
        assert batch.relabelled[np.isin(batch.id, [16, 19])].all()
        assert not batch.relabelled[np.isin(batch.id, [12, 15, 20])].any()
        if strategy == "future":
            assert (goals > batch.action)[batch.relabelled].all()


@pytest.mark.parametrize("length", [1, 2, 10])
@pytest.mark.parametrize("method", ["add", "extend"])
def test_the_checks_of_a_collection_loop_see_no_bug(length, method):
    buffer, places = relive.Buffer(500), np.random.default_rng(0).normal(size=(1200, 2))
    is_last = np.arange(1200) % length == length - 1
    if method == "extend":
        buffer.extend(places, is_last, is_last, None, is_last & False, is_last)
    for t in range(1200 if method == "add" else 0):
        buffer.add(places[t], 0, 1.0, None if is_last[t] else places[t + 1], False, is_last[t])
    with buffer.writer() as writer:  # whose own steps are looked over
        action = buffer.get(1199).action[0]
        for t in range(600):
            writer.add(places[t], action, 1.0, places[t + 1], False, False)
    assert buffer.stats().breaks == 0


@pytest.mark.parametrize(
    ("cause", "add"),
    [
        ("each step needs", lambda b: b.add(0, 0, 0, None, False, False)),
        ("each step needs", lambda b: b.add_batch([0, 1], [0, 0], [0, 0], None, [0, 1], [0, 0])),
        ("the last step needs", lambda b: b.extend([0, 1], [0, 0], [0, 0], None, [1, 0], [0, 0])),
        ("obs: expected", lambda b: b.extend([0, 1, 2], [0, 0], [0, 0], None, [0, 1], [0, 0])),
    ],
)
def test_a_refused_add_changes_nothing(cause, add):
    for buffer in (demonstrations(), relive.Buffer(9)):
        before = buffer.stats(), buffer.schema
        with pytest.raises(relive.SchemaError, match=cause):
            add(buffer)
        assert (buffer.stats(), buffer.schema) == before


@pytest.mark.parametrize("way", ["collect", "offer"])
@pytest.mark.parametrize("piece", [None, 2])
def test_an_archive_keeps_it(way, piece):
    buffer, archive = demonstrations(99), relive.Archive(99, piece=piece, seed=0)
    if way == "collect":
        archive.collect(buffer)
    for first in buffer.episodes().first_id if way == "offer" else ():
        archive.offer(buffer.get_episode(first))
    assert len(archive) == 21
    assert set(archive.sample(900, fields=["obs"]).obs) == set(columns()[0])
    batch = archive.sample(900, gamma=0.5)
    expected = buffer.get(np.searchsorted(columns()[0], batch.obs), gamma=0.5)
    assert len(set(batch.obs)) == 16
    for key in ("next_obs", "discount", "weight", "terminated"):
        assert_same(batch[key], expected[key])
    ahead = archive.sample(900, offsets={"obs": [0, 1]})
    is_last = np.isin(ahead.reward, [12, 23, 30, 44, 51, 60, 74])
    assert ahead.is_pad["obs"][is_last, 1].all()


def test_an_export_to_minari_has_the_transitions(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    report = to_minari(demonstrations(), "test/demonstrations-v0")
    assert report.dropped == {"last rows with no next observation": 4}
    loaded, expected = from_minari("test/demonstrations-v0")[0], without_last_rows()
    assert_same(*(but_for_ids(b.get(b.ids(), n_step=2, gamma=0.5)) for b in (loaded, expected)))
