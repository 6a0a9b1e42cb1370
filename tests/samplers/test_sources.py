"""Every kind of source gives every view, and can be a mixture's member."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import relive
from relive.views.base import View
from relive.views.episodes import WholeEpisodes
from relive.views.options import windows_view
from relive.views.padded_episodes import PaddedEpisodes
from relive.views.sequences import Sequences
from support.devices import DEVICE, on_host
from support.helpers import add_run, assert_frequencies, assert_same


def episodes_from(first, lengths, **options):
    """A wrapped buffer. A step's obs and reward count up from `first`, a hundred an episode."""
    buffer = relive.Buffer(sum(lengths), seed=first, **options)
    add_run(buffer, [-1] * 3, end="truncated", note="old")
    for number, length in enumerate(lengths):
        start = first + 100 * number
        add_run(buffer, range(start, start + length), start, "terminated", note="x" * length)
    return buffer


def archived(buffer):
    archive = relive.Archive(buffer.capacity, seed=0)
    archive.collect(buffer)
    return archive


@pytest.fixture
def members():
    ranked = episodes_from(1000, [2, 3], sampler=relive.Prioritized(alpha=1, eps=0))
    return ranked, episodes_from(2000, [1, 5]), episodes_from(3000, [4])


@pytest.fixture
def nested(members):
    inner = relive.Mixture({"a": (members[0], 1), "b": (archived(members[1]), 1)}, seed=1)
    return relive.Mixture({"inner": (inner, 2), "c": (members[2], 1)}, seed=2)


def test_all_are_sources(members, nested):
    for source, size in ((members[0], 5), (archived(members[1]), 6), (nested, 15)):
        assert isinstance(source, relive.Source)
        assert (len(source), source.schema) == (size, members[0].schema)


def test_a_mixture_of_mixtures_keeps_all_the_shares_and_each_member_s_rows(members, nested):
    batch = nested.sample(3000, n_step=2, gamma=0.5)
    assert np.bincount((batch.obs // 1000).astype(int)).tolist() == [0, 1000, 1000, 1000]
    assert (batch.source == (batch.obs >= 3000)).all()
    stored = [member.get(member.ids(), n_step=2, gamma=0.5) for member in members]
    assert_frequencies(batch.obs, {obs: 1 / rows.size for rows in stored for obs in rows.obs})
    for key in ("reward", "next_obs", "discount", "note"):
        expected = {obs: x for rows in stored for obs, x in zip(rows.obs, rows[key], strict=True)}
        assert batch[key].tolist() == [expected[obs] for obs in batch.obs]


def test_updates_reach_the_member_of_a_member(members, nested):
    batch = nested.sample_sequences(300, 3)
    assert nested.update(batch.id, reward=-batch.obs) == batch.valid.sum()
    again = nested.sample(300)
    assert (again.reward == -again.obs).all()
    assert nested.update_priorities(again.id, again.obs) == 100
    assert members[0].priorities(members[0].ids()).tolist() == [1000, 1001, 1100, 1101, 1102]
    with pytest.raises(ValueError, match="never issued by this mixture"):
        nested.update(again.local_id[again.source == 0], reward=np.zeros(200))


def test_an_archive_s_steps_can_be_rewritten_and_retired(members):
    archive = archived(members[1])
    batch = archive.sample(100)
    assert archive.update(batch.id, reward=-batch.obs) == 100
    assert archive.update(batch.id, terminated=True) == 100
    assert archive.retire(gone := batch.id[0]) == 1
    batch = archive.sample(100)
    assert gone not in batch.id
    assert batch.terminated.all()
    assert (batch.reward == -batch.obs).all()


def test_a_mixture_s_shares_of_episodes_are_exact(nested):
    drawn = nested.sample_episodes(600, replace=True)
    firsts = [episode.obs[0] for episode in drawn]
    assert_frequencies(firsts, {1000: 1, 1100: 1, 2000: 1, 2100: 1, 3000: 2})
    lengths = {1000: 2, 1100: 3, 2000: 1, 2100: 5, 3000: 4}
    for first, episode in zip(firsts, drawn, strict=True):
        assert episode.obs.tolist() == [first + t for t in range(lengths[first])]
        assert episode.note.tolist() == ["x" * lengths[first]] * lengths[first]
        assert (episode.source == (first == 3000)).all()


def test_padded_episodes_of_several_members_get_one_length(nested):
    batch = nested.sample_padded_episodes(60, replace=True)
    lengths = np.array([len(note) for note in batch.note[:, 0]])
    assert batch.valid.tolist() == (np.arange(5) < lengths[:, None]).tolist()
    assert (batch.obs == (batch.obs[:, :1] + np.arange(5)) * batch.valid).all()
    assert ((batch.id == -1) == ~batch.valid).all()
    assert ((batch.local_id == -1) == ~batch.valid).all()
    assert (batch.note[~batch.valid] == "").all()


def test_episodes_on_a_device_are_joined_as_on_the_host():
    def drawn(**options):
        buffers = [relive.Buffer(9, seed=0, **options) for _ in range(2)]
        for length, buffer in zip((2, 4), buffers, strict=True):
            add_run(buffer, range(length), end="terminated")
        mixed = relive.Mixture({"a": (buffers[0], 1), "b": (buffers[1], 1)}, seed=0)
        return mixed.sample_padded_episodes(4, replace=True), *mixed.sample_episodes(2)

    assert_same(tuple(map(on_host, drawn(device=DEVICE))), drawn())


def test_a_member_that_refuses_leaves_an_inner_mixture_as_it_was(nested):
    twin = pickle.loads(pickle.dumps(nested))
    with pytest.raises(relive.NotEnoughData, match=r"member 'c': can't draw 2 distinct"):
        nested.sample_episodes(6)
    assert nested.sample(50) == twin.sample(50)


def test_views_are_frozen_and_can_be_sent_to_another_process():
    windows = windows_view(np.int64(3), np.float32(0.5), reward_transform=np.sign, fields="obs")
    for view in (windows, Sequences(windows, 4), WholeEpisodes(windows), PaddedEpisodes(windows)):
        assert pickle.loads(pickle.dumps(view)) == view
        with pytest.raises(AttributeError, match="cannot assign"):
            view.length = view.n_step = 2


@dataclass(frozen=True)
class Doubled(View):
    def read(self, storage, rows, beta):
        values = windows_view().read(storage, rows, beta)
        return values | {"twice": 2 * values["obs"]}


def test_a_view_that_defines_only_its_read_works_on_every_source(members, nested):
    for source in (members[0], archived(members[1]), nested):
        batch = source._sample(Doubled(), 30, None)
        assert batch.twice.tolist() == (2 * batch.obs).tolist()
