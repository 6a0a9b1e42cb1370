"""`collect` offers every episode once, whatever copies a buffer has, or says what it missed."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relive
from relive._core.copying import read_stored
from support.helpers import add_run


def total(episode):
    return episode.reward.sum()


def add_episodes(buffer, rewards, length=2):
    for reward in rewards:
        add_run(buffer, [reward] + [0] * (length - 1), end="terminated")
    return buffer


moves = st.tuples(
    st.sampled_from(["step"] * 4 + ["end", "collect", "collect", "copy", "resume the archive"]),
    st.integers(0, 9),
    st.integers(0, 1),
)


@given(st.lists(moves, min_size=10, max_size=80))
def test_each_episode_of_a_family_of_copies_is_offered_once(moves):
    """The last step of every episode pays a number of its own."""
    buffers, archive, ended = [relive.Buffer(100)], relive.Archive(10_000, score=last_reward), set()
    lengths = [[0, 0]]  # of each buffer's open episodes
    for number, (move, which, stream) in enumerate(moves):
        buffer, open_lengths = buffers[which % len(buffers)], lengths[which % len(buffers)]
        if move in ("step", "end"):
            end = "terminated" if move == "end" else None
            add_run(buffer, [number], open_lengths[stream], end, stream=stream)
            open_lengths[stream] = 0 if end else open_lengths[stream] + 1
            ended |= {number} if end else set()
        elif move == "collect":
            archive.collect(buffer)
        elif move == "copy":
            buffers.append(copy.deepcopy(buffer))
            lengths.append(list(open_lengths))
        else:
            archive = pickle.loads(pickle.dumps(archive))
    for buffer in buffers:
        archive.collect(buffer)
    assert archive.scores().tolist() == sorted(ended)


def last_reward(episode):
    return episode.reward[-1]


def test_an_episode_that_a_copy_continues_may_still_end_in_the_original():
    buffer, archive = relive.Buffer(9), relive.Archive(9, score=total)
    add_run(buffer, [1])
    twin = copy.deepcopy(buffer)
    add_run(twin, [10], start=1, end="terminated")
    assert archive.collect(twin) == 1
    buffer.end_episode()
    assert (archive.collect(buffer), archive.scores().tolist()) == (1, [1, 11])


def test_a_cut_episode_is_offered_once_an_update_has_ended_it():
    buffer, archive = relive.Buffer(9), relive.Archive(9)
    with buffer.writer() as writer:
        add_run(writer, [1, 2])
    assert archive.collect(buffer) == 0
    buffer.update(1, terminated=True)
    assert [archive.collect(buffer) for _ in range(2)] == [1, 0]


def test_any_number_of_buffers_are_known_after_a_resume():
    buffers, archive = (
        [add_episodes(relive.Buffer(2), [1]) for _ in range(300)],
        relive.Archive(999),
    )
    assert sum(map(archive.collect, buffers)) == 300
    archive, buffers = pickle.loads(pickle.dumps((archive, buffers)))
    assert sum(map(archive.collect, buffers)) == 0


@pytest.mark.parametrize("resumed", [False, True])
def test_missed_episodes_are_counted_once_after_the_rest_are_kept(resumed):
    buffer, archive = add_episodes(relive.Buffer(5), range(9)), relive.Archive(99, score=total)
    assert archive.collect(buffer) == 2  # before a first call, nothing was missed
    add_episodes(buffer, [10, 11])
    with buffer.writer() as writer:
        add_run(writer, [0])  # a cut episode isn't missed
    buffer = copy.deepcopy(buffer) if resumed else buffer
    add_episodes(buffer, [12, 13, 14])
    with pytest.raises(relive.ReliveError, match=r"missed 3 episode.*allow_missed=True"):
        archive.collect(buffer)
    assert archive.scores().tolist() == [7, 8, 13, 14]
    assert archive.collect(buffer) == 0
    assert archive.collect(add_episodes(buffer, range(20, 25)), allow_missed=True) == 2
    assert archive.collect(buffer) == 0


def test_a_buffer_that_is_cleared_after_each_collect_misses_nothing():
    buffer, archive = relive.Buffer(5), relive.Archive(99)
    for _ in range(3):
        add_run(add_episodes(buffer, [1]), [0])
        assert archive.collect(buffer) == 1
        buffer.clear()


def test_an_error_in_score_loses_neither_an_episode_nor_the_count_of_the_missed():
    failures = [2]

    def score(episode):
        if total(episode) in failures:
            raise MemoryError(f"on purpose, at {failures.pop()}")
        return total(episode)

    buffer, archive = add_episodes(relive.Buffer(6), [-1]), relive.Archive(99, score=score)
    archive.collect(buffer)
    with pytest.raises(MemoryError, match="on purpose"):
        archive.collect(add_episodes(buffer, range(4)))
    with pytest.raises(relive.ReliveError, match="missed 1 episode"):
        archive.collect(buffer)
    assert archive.scores().tolist() == [-1, 1, 2, 3]


def test_a_score_cannot_change_what_is_kept():
    def in_numpy(episode):
        episode.reward[:] = 0

    def in_torch(episode):
        return episode.to_torch().reward.zero_().sum()

    buffer = add_episodes(relive.Buffer(9), [5])
    with pytest.raises(ValueError, match="read-only"):
        relive.Archive(9, score=in_numpy).collect(buffer)
    archive = relive.Archive(9, score=in_torch)
    archive.collect(buffer)
    assert archive.sample_episodes(1)[0].reward.tolist() == [5, 0]


@pytest.mark.parametrize(
    ("options", "kept"), [({}, 0), ({"score": total}, 0), ({"piece": 5, "seed": 0}, 20)]
)
def test_only_what_can_be_kept_of_a_long_episode_is_read(options, kept, monkeypatch):
    buffer, frames = relive.Buffer(1000, frame_stack=4), np.zeros((1004, 64, 64), np.uint8)
    frames[:, 0, 0] = np.arange(1004) % 251
    for t in range(1000):
        buffer.add(frames[t : t + 4], t, 0.0, frames[t + 1 : t + 5], t == 999, False)
    archive, reads = relive.Archive(20, frame_stack=4, **options), []
    buffer.get = lambda ids: (reads.append(len(ids)), relive.Buffer.get(buffer, ids))[1]
    monkeypatch.setattr(
        "relive.archive._offers.read_stored",
        lambda storage, ids: (reads.append(len(ids)), read_stored(storage, ids))[1],
    )
    archive.collect(buffer)
    assert (sum(reads), len(archive)) == (kept, kept)
    for batch in [archive.sample(50)] if kept else []:
        assert (batch.obs[:, 0, 0, 0] == batch.action % 251).all()
