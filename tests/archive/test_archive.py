import copy
import pickle
import sys
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relive
from relive.archive._shelf import Shelf
from relive.cli import main
from support.archives import episode, golden_archive, kept, total_reward
from support.helpers import (
    add_run,
    assert_frequencies,
    assert_same,
    filled,
    varied_buffer,
    varying_buffer,
)
from support.paths import DATA


class SortedList:
    """The naive archive. An entry is a score, and the observations of a piece."""

    def __init__(self, capacity, piece):
        self.capacity, self.piece, self.entries = capacity, piece, []

    def offer(self, steps, score):
        size = self.piece or len(steps)
        pieces = [steps[at : at + size] for at in range(0, len(steps), size)]
        for piece in pieces:
            entries = sorted([*self.entries, (score, piece)], key=lambda entry: entry[0])
            while sum(len(steps) for _, steps in entries) > self.capacity:
                entries.pop(0)
            if (score, piece) in entries:
                self.entries = entries
        return any((score, piece) in self.entries for piece in pieces)


@settings(max_examples=settings.default.max_examples // 2)
@given(
    capacity=st.sampled_from([1, 3, 8, 21]),
    piece=st.sampled_from([None, None, 1, 3]),
    offers=st.lists(
        st.tuples(st.integers(1, 9), st.integers(-2, 2), st.booleans()), min_size=30, max_size=60
    ),
    drift=st.sampled_from([0, 0.1, 1]),
)
def test_it_keeps_what_a_sorted_list_keeps(capacity, piece, offers, drift):
    archive, model = relive.Archive(capacity, piece=piece, seed=0), SortedList(capacity, piece)
    terminal = set()
    for number, (length, score, terminates) in enumerate(offers):
        first, score = 100 * number, score + int(drift * number)
        terminal |= {first + length - 1} if terminates else set()
        steps = list(range(first, first + length))
        assert archive.offer(episode(first, length, terminates), score) == model.offer(steps, score)
        if number % 17 == 16:
            archive = pickle.loads(pickle.dumps(archive))
        assert archive.scores().tolist() == [score for score, _ in model.entries]
        assert kept(archive) == sorted(steps for _, steps in model.entries)
        assert len(archive) == sum(len(steps) for _, steps in model.entries)
        assert len(archive._shelf.ring) <= 1.5 * len(archive)
        if not model.entries:
            continue
        ahead = {t: steps[at : at + 3] for _, steps in model.entries for at, t in enumerate(steps)}
        batch = archive.sample(8, n_step=3, gamma=0.5)
        for row, window in enumerate(ahead[t] for t in batch.obs.tolist()):
            assert batch.next_obs[row] == window[-1] + 1
            assert batch.reward[row] == sum(t * 0.5**k for k, t in enumerate(window))
            assert batch.discount[row] == (window[-1] not in terminal) * 0.5 ** len(window)
        rows = archive.sample_sequences(4, 3, cross_episodes=True)
        assert all(
            ahead[obs[0]] == obs[valid].tolist()
            for obs, valid in zip(rows.obs, rows.valid, strict=True)
        )


def turned_over(**options):
    """It keeps a few early episodes and the latest, and has evicted ones between them."""
    archive = relive.Archive(60, seed=0, **options)
    for number in range(50):
        archive.offer(episode(100 * number, 1 + number % 7), 99 if number % 20 == 3 else number)
    assert len(archive._shelf.ring) > len(archive)
    return archive


def test_every_kept_step_is_drawn_alike():
    archive = turned_over()
    episodes = kept(archive)
    assert_frequencies(archive.sample(20_000).obs, {t: 1 for steps in episodes for t in steps})
    anchors = {t: 1 for steps in episodes for t in steps[:-2]}
    assert_frequencies(archive.sample_sequences(9000, 3, pad=False).obs[:, 0], anchors)
    firsts = archive.sample_padded_episodes(5000, replace=True).obs[:, 0]
    assert_frequencies(firsts, {steps[0]: 1 for steps in episodes})
    with archive.batches(8) as batches:
        assert next(batches).size == 8


def test_a_rare_full_sequence_is_never_an_evicted_one():
    archive = relive.Archive(400, piece=None, seed=0)
    archive.offer(episode(0, 200), 9), archive.offer(episode(1000, 200), 0)
    for number in range(150):
        archive.offer(episode(2000 + number, 1), 1)
    archive.offer(episode(5000, 2), 1)
    assert set(archive.sample_sequences(50, 200, pad=False).obs[:, 0]) == {0}


@pytest.mark.parametrize(("piece", "length", "offers"), [(None, 2, 12), (1, 8, 3), (2, 6, 4)])
def test_a_reservoir_is_a_fair_sample_of_all_that_was_offered(piece, length, offers):
    episodes, counts = [episode(100 * n, length) for n in range(offers)], Counter()
    for seed in range(150):
        archive = relive.Archive(6, piece=piece, seed=seed)
        for one in episodes:
            archive.offer(one)
        assert len(archive) == 6
        counts.update(steps[0] for steps in kept(archive))
    starts = (100 * n + t for n in range(offers) for t in range(0, length, piece or length))
    assert_frequencies(list(counts.elements()), dict.fromkeys(starts, 1))


def test_more_pieces_than_a_writer_has_streams(monkeypatch):
    monkeypatch.setattr(relive._kernel, "MAX_STREAMS", 3)
    archive = relive.Archive(19, piece=2)
    assert archive.offer(episode(0, 21), 0)
    assert kept(archive) == [[t, t + 1] for t in range(2, 20, 2)] + [[20]]


@pytest.mark.parametrize("strategy", ["future", "final", "episode", "random"])
def test_hindsight_takes_its_goals_from_kept_steps(strategy):
    archive = relive.Archive(20, seed=0)
    for number in range(15):
        steps = episode(100 * number, 4)
        goals = {
            key: {"achieved_goal": steps[key], "desired_goal": 0 * steps[key]}
            for key in ("obs", "next_obs")
        }
        archive.offer(steps | goals, 99 if number == 0 else number)
    assert len(archive._shelf.ring) > len(archive)
    hindsight = relive.Hindsight(lambda a, d, info: a == d, strategy=strategy, ratio=1)
    rows = archive.sample(500, hindsight=hindsight).obs
    assert set(rows["desired_goal"] // 100) == {0, 11, 12, 13, 14}
    assert (rows["desired_goal"] // 100 == rows["achieved_goal"] // 100).all() == (
        strategy != "random"
    )


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (varied_buffer, {"frame_stack": {"pixels": 3}}),
        (varied_buffer, {"frame_stack": {"pixels": 3}, "compress": True}),
        (varied_buffer, {"device": "cpu"}),
        (varying_buffer, {}),
    ],
)
def test_any_fields_survive_moves_and_checkpoints(source, options, tmp_path):
    buffer, archive = source(), relive.Archive(12, **options)
    episodes = [buffer.get_episode(id) for id in buffer.episodes().first_id]
    archive.offer(best := max(episodes, key=lambda one: one.size), 1000)
    for number in range(60):
        archive.offer(episodes[number % len(episodes)], number)
    archive.save(tmp_path / "a")
    assert archive._shelf.ring.stats().added > 48
    for one in (archive, relive.Archive.load(tmp_path / "a", scratch_dir=tmp_path)):
        found = one._shelf.ring.get_episode(one._shelf.pieces().firsts[-1])
        assert_same(
            *({name: rows[name] for name in buffer.schema.fields} for rows in (found, best))
        )


def spoiled(name, row, value):
    steps = episode(0, 4)
    steps[name][row] = value
    return steps


@pytest.mark.parametrize("is_empty", [True, False])
@pytest.mark.parametrize(
    ("cause", "offer"),
    [
        ("must be finite, got nan", (episode(0, 4), np.nan)),
        ("must be finite, got -inf", (episode(0, 4), -np.inf)),
        ("must be one number", (episode(0, 4), [1, 2])),
        ("reward: expected finite", (spoiled("reward", 1, np.nan), 999)),
        ("ends at row 1 of 4", (spoiled("truncated", 1, True), 999)),
        ("aren't consecutive steps", (spoiled("obs", 2, 77), 999)),
        ("windows of several steps", (episode(0, 4) | {"steps": np.full(4, 2)}, 999)),
        ("batch of sequences", (episode(0, 4) | {"valid": np.ones(4, bool)}, 999)),
        ("a row for each of some steps", (episode(0, 0), 999)),
        ("action: expected", (episode(0, 4) | {"action": np.zeros(3)}, 999)),
        ("next_obs: the episode lacks it", ({"obs": 0, "action": 0, "reward": 0}, 999)),
        ("an episode is a Batch", ([1, 2], 999)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_offer_is_refused_and_changes_nothing(cause, offer, is_empty):
    archive = relive.Archive(9, seed=0) if is_empty else turned_over()
    before = pickle.dumps(archive)
    with pytest.raises((ValueError, TypeError), match=cause):
        archive.offer(*offer)
    assert pickle.dumps(archive) == before


def test_misuse_is_named(tmp_path):
    with pytest.raises(relive.NotEnoughData, match="the archive is empty"):
        relive.Archive(9).sample(1)
    with pytest.raises(TypeError, match="takes no sampler=, since it draws every kept step alike"):
        relive.Archive(9, sampler=relive.Prioritized())
    with pytest.raises(TypeError, match="score must return a number, got None"):
        relive.Archive(9, score=lambda one: None).offer(episode(0, 1))
    relive.Buffer(9).save(tmp_path / "buffer"), relive.Archive(9, score=len).save(tmp_path / "a")
    with pytest.raises(relive.CheckpointError, match=r"use relive\.Buffer\.load"):
        relive.Archive.load(tmp_path / "buffer")
    with pytest.raises(relive.CheckpointError, match=r"use relive\.Archive\.load"):
        relive.Buffer.load(tmp_path / "a")
    with pytest.raises(ValueError, match="had a score: pass it to load again"):
        relive.Archive.load(tmp_path / "a").offer(episode(0, 1))
    with turned_over() as archive:
        pass
    for call in (lambda: archive.sample(1), lambda: archive.offer(episode(0, 1))):
        with pytest.raises(ValueError, match="is closed"):
            call()


def test_collect_offers_each_whole_episode_once_however_it_ends():
    offered, buffer = [], relive.Buffer(12)
    archive = relive.Archive(4, score=lambda one: offered.append(one.reward.tolist()) or 0)
    assert archive.collect(buffer) == 0
    for stream in range(4):
        add_run(buffer, [stream] * 2, stream=stream)
    add_run(buffer, [4], stream=4, end="truncated")
    assert (archive.collect(buffer), archive.collect(buffer)) == (1, 0)
    buffer.end_episode(1)
    buffer.update(5, terminated=True)
    add_run(buffer, [3], start=2, stream=3, end="terminated")
    add_run(buffer, [5] * 3, start=50, stream=0, end="terminated")  # and evicts the start of 0
    assert archive.collect(buffer, allow_missed=True) == 4
    assert offered == [[4], [1, 1], [2, 2], [3, 3, 3], [5, 5, 5]]


@pytest.mark.parametrize("score", [None, total_reward])
def test_a_resumed_run_equals_one_that_never_stopped(tmp_path, score):
    def run(buffer, archive, start):
        batches = []
        for t in range(start, start + 200):
            buffer.add(t, 0, t * t % 11, t + 1, t % 7 == 0, False)
            archive.collect(buffer)
            batches.append(archive.sample(4, n_step=2, gamma=0.5))
        return batches

    buffer, archive = relive.Buffer(100), relive.Archive(40, score=score, piece=3, seed=0)
    run(buffer, archive, 0)
    buffer.save(tmp_path / "buffer"), archive.save(tmp_path / "archive")
    resumed = (
        relive.Buffer.load(tmp_path / "buffer"),
        relive.Archive.load(tmp_path / "archive", score=score),
    )
    others = [resumed, copy.deepcopy((buffer, archive))]
    expected = run(buffer, archive, 200)
    assert all(run(*other, 200) == expected for other in others)


def test_after_a_load_another_buffer_is_collected_from_its_start():
    archive, one, other = relive.Archive(99), relive.Buffer(9), relive.Buffer(9)
    add_run(one, [1, 1], end="terminated"), add_run(other, [1, 1], start=5, end="terminated")
    archive.collect(one)
    loaded = copy.deepcopy(archive)
    assert (loaded.collect(other), loaded.collect(one)) == (1, 0)


def test_a_bookmark_outlasts_its_buffer_and_fits_an_older_save_of_it():
    archive, buffer = relive.Archive(99), relive.Buffer(9)
    add_run(buffer, [1, 1], end="terminated")
    archive.collect(buffer)
    older = pickle.dumps(buffer)
    add_run(buffer, [2, 2], end="terminated")
    archive.collect(buffer), buffer.close()
    archive, buffer = copy.copy(archive), pickle.loads(older)
    add_run(buffer, [3], end="terminated")
    assert (archive.collect(buffer), len(archive)) == (1, 5)


def test_a_bookmark_fits_a_save_from_before_the_first_step():
    archive, buffer = relive.Archive(99), relive.Buffer(9, schema=filled(1).schema)
    archive.collect(buffer)
    older = pickle.dumps(buffer)
    for one in (buffer, pickle.loads(older)):
        add_run(one, [1, 1], end="terminated")
        assert archive.collect(one) == 1


def test_a_reloaded_archive_takes_nothing_twice_from_a_buffer_that_was_once_loaded():
    archive, buffer = relive.Archive(99), relive.Buffer(9)
    add_run(buffer, [1, 1], end="terminated")
    archive.collect(buffer)
    add_run(buffer := copy.copy(buffer), [2, 2], end="terminated")
    assert (archive.collect(buffer), copy.copy(archive).collect(buffer)) == (1, 0)


def test_ctrl_c_in_collect_leaves_the_episode_for_the_next_call():
    interrupts, buffer = [KeyboardInterrupt], relive.Buffer(9)

    def score(one):
        if interrupts:
            raise interrupts.pop()
        return 0

    add_run(buffer, [1], end="terminated")
    with pytest.raises(KeyboardInterrupt, match=r"^$"):
        (archive := relive.Archive(9, score=score)).collect(buffer)
    assert archive.collect(buffer) == 1


def test_a_shallow_copy_is_independent():
    before = kept(archive := turned_over())
    assert copy.copy(archive).offer(episode(9000, 60), 999)
    assert kept(archive) == before


def test_the_first_releases_file_opens_whole(capsys):
    loaded, expected = relive.Archive.load(DATA / "archive-2.relive"), golden_archive()
    assert (kept(loaded), loaded.scores().tolist()) == (kept(expected), expected.scores().tolist())
    for archive in (loaded, expected):
        archive.offer(episode(9000, 7))
    assert loaded.sample(30) == expected.sample(30)
    assert main(["inspect", str(DATA / "archive-2.relive")]) == 0
    assert f"An archive that keeps {len(golden_archive())} steps" in capsys.readouterr().out


def test_as_a_member_of_a_mixture():
    buffer, archive = relive.Buffer(9, sampler=relive.Prioritized()), relive.Archive(9)
    members = {"recent": (buffer, 3), "best": (archive, 1)}
    mixture = relive.Mixture(members, seed=0, skip_empty=True)
    with pytest.raises(relive.NotEnoughData, match="member 'recent' is empty"):
        mixture.sample(8)
    add_run(buffer, [1, 2], end="truncated")
    with pytest.raises(relive.NotEnoughData, match="member 'best' is empty"):
        relive.Mixture(members).sample(8)
    assert mixture.sample(8).source.tolist() == [0] * 8
    archive.collect(buffer)
    batch = mixture.sample(8, n_step=2, gamma=1)
    assert sorted(batch.source) == [0] * 6 + [1] * 2
    assert mixture.update_priorities(batch.id, np.ones(8)) == 6
    assert mixture.update(batch.id[batch.source == 1], terminated=True) == 2
    mixture, archive = pickle.loads(pickle.dumps((mixture, archive)))
    archive.offer(episode(50, 9), 2)
    rows = mixture.sample_sequences(40, 2)
    assert (rows.obs[:, 0] >= 50).tolist() == (rows.source == 1).tolist()


@pytest.mark.parametrize("capacity", [200, 2000])
def test_moves_and_memory_follow_the_offers_and_not_the_size(capacity):
    """The worst case: most of it never goes, and has to be carried round the ring."""
    archive, plain, offered = relive.Archive(capacity), relive.Buffer(capacity), 0
    for number in range(capacity // 2):
        steps = episode(0, 10) | {"state": np.zeros((10, 200))}
        archive.offer(steps, 1e9 if offered < 0.95 * capacity else number), plain.extend(**steps)
        offered += 10
    assert archive._shelf.ring.stats().added < 3 * offered
    assert archive.nbytes < 2.05 * plain.nbytes


def test_draws_beside_offers_see_only_whole_pieces():
    archive, stop, windows = turned_over(), threading.Event(), []

    def draw():
        while not stop.is_set():
            batch = archive.sample(64, n_step=9, gamma=1)
            windows.append(
                batch.terminated.all() and (batch.next_obs == batch.obs + batch.steps).all()
            )

    (thread := threading.Thread(target=draw)).start()
    for number in range(300):
        archive.offer(episode(100 * number, 1 + number % 7), 100 + number * (number % 20 > 0))
    stop.set(), thread.join()
    assert len(windows) > 1
    assert all(windows)


@pytest.mark.parametrize("handler", ["ctrl_c", "save"])
@pytest.mark.parametrize("is_long", [False, True])
def test_a_signal_at_any_line_of_an_offer_leaves_the_best(handler, is_long):
    def trace(frame, event, argument):
        nonlocal left, copied
        if frame.f_code.co_filename != Shelf.offer.__code__.co_filename:
            return None
        left -= event == "line"
        if left == 0 and handler == "save":
            left, copied = -1, pickle.dumps(archive)
        elif left == 0:
            left = -1
            raise KeyboardInterrupt
        return trace

    original, best = turned_over(), {300, 2300, 4300, 4900}
    if is_long:  # a move then overwrites the piece that it moves
        original, best = relive.Archive(100), {0}
        original.offer(episode(0, 70, terminates=False), 99)
        original.offer(episode(100, 30), 1), original.offer(episode(200, 30), 2)
    for line in range(1, 1000):
        archive, left, copied = copy.deepcopy(original), line, None
        sys.settrace(trace)
        try:
            archive.offer(episode(9000, 30), 98)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        archive = pickle.loads(copied) if copied else archive
        episodes = kept(archive)
        assert archive._shelf.ring.stats().drawable == len(archive)
        assert len(episodes) == archive.num_episodes == len(archive.scores())
        assert best <= {steps[0] for steps in episodes}
        if left > 0:
            break
    assert 40 < line < 999


def test_an_episode_that_a_rule_gave_no_weight_keeps_its_last_step():
    buffer, archive = relive.Buffer(3), relive.Archive(3)
    buffer.extend([0, 1, 2], [0] * 3, [0] * 3, [1, 2, 3], [False] * 3, [False, False, True])
    archive.offer(buffer.draw_by(lambda count, rng: ([0], [0.0])).sample_episodes(1)[0])
    assert archive.sample_episodes(1)[0].next_obs.tolist() == [1, 2, 3]
