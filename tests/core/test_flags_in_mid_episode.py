"""A flag that `update` sets before an episode's end stops windows, and nothing else."""

import copy

import numpy as np
import pytest

import relive
from relive.io import from_minari, to_minari
from support.devices import DEVICE
from support.goals import reached, sparse
from support.helpers import assert_same


def walk_past_goals(obs_of=lambda at: at, **options):
    """Ids 4 to 11 are one episode, at places 0 to 7. Step 6 is terminated, and step 9 truncated."""
    buffer, at = relive.Buffer(9, seed=0, **options), np.arange(-4, 8)
    buffer.extend(obs_of(at), at, np.ones(12), obs_of(at + 1), at == -1, at == 7)
    buffer.update([6, 9], terminated=[True, False], truncated=[False, True])
    return buffer


def assert_walks_past_goals(source):
    episode = source.sample_episodes(1, n_step=9, gamma=0.5)[0]
    assert episode.steps.tolist() == [3, 2, 1, 3, 2, 1, 2, 1]
    assert episode.next_obs.tolist() == [3, 3, 3, 6, 6, 6, 8, 8]
    assert episode.discount.tolist() == [0, 0, 0, 0.125, 0.25, 0.5, 0.25, 0.5]
    assert source.num_episodes == 1


@pytest.mark.parametrize("options", [{}, {"device": DEVICE}, {"check_continuity": False}], ids=str)
def test_it_stops_windows(options, tmp_path):
    buffer = walk_past_goals(**options)
    buffer.save(tmp_path / "folder", incremental=True)
    for one in (buffer, copy.copy(buffer), relive.Buffer.load(tmp_path / "folder")):
        assert_walks_past_goals(one)


@pytest.mark.parametrize("transform", [None, np.negative])
def test_it_stops_long_windows(transform):
    buffer, at = relive.Buffer(900), np.arange(1000)
    buffer.extend(at, at, np.ones(1000), at + 1, at < 0, at < 0)
    buffer.update([400, 700], terminated=[True, False], truncated=[False, True])
    batch = buffer.get(buffer.ids(), n_step=999, gamma=1, reward_transform=transform)
    ends = np.repeat([401, 701, 1000], [301, 300, 299])
    assert (abs(batch.reward) == ends - buffer.ids()).all()
    assert (batch.discount == (ends > 401)).all()


def test_sequences_offsets_and_episodes_go_past_it():
    buffer = walk_past_goals()
    run = buffer.get_sequences(5, 8, burn_in=1)[0]
    assert (run.valid.sum(), run.is_first.sum(), run.is_last.nonzero()[0].tolist()) == (8, 1, [7])
    assert (run.terminated.nonzero()[0], run.truncated.nonzero()[0].tolist()) == (2, [5, 7])
    assert buffer.get_sequences(4, 9, align="arrival").obs.tolist() == [list(range(9))]
    assert set(buffer.sample_sequences(9, 8, pad=False).anchor_id) == {4}
    assert buffer.get(5, offsets={"action": [-9, 9]}).action.tolist() == [[0, 7]]
    assert (buffer.locate(7), buffer.shift(4, 7)) == ((4, 3, 4), (11, False))
    assert (buffer.episodes().length.tolist(), buffer.stats().episodes) == ([8], 2)


@pytest.mark.parametrize("terminated_fn", [None, reached])
def test_hindsight_takes_goals_from_beyond_it(terminated_fn):
    def obs_of(at):
        return {"achieved_goal": at[:, None], "desired_goal": 0 * at[:, None] + 3}

    hindsight = relive.Hindsight(sparse, strategy="final", ratio=1, terminated_fn=terminated_fn)
    batch = walk_past_goals(obs_of).get(4, n_step=9, gamma=0.5, hindsight=hindsight)
    assert (batch.obs["desired_goal"].item(), batch.steps.item()) == (8, 3)
    assert batch.discount.item() == (0.125 if terminated_fn else 0)


def test_it_can_be_cleared():
    buffer = walk_past_goals()
    buffer.update([6, 9], terminated=False, truncated=False)
    assert buffer.get(4, n_step=99, gamma=1).steps.tolist() == [8]


@pytest.mark.parametrize("way", ["collect", "offer"])
def test_an_archive_keeps_it(way):
    buffer, archive = walk_past_goals(), relive.Archive(9)
    if way == "collect":
        archive.collect(buffer, allow_missed=True)
    else:
        archive.offer(buffer.get_episode(4))
    assert_walks_past_goals(archive)
    assert_walks_past_goals(copy.copy(archive))


def test_an_export_to_minari_keeps_its_windows(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffer = walk_past_goals()
    assert to_minari(buffer, "test/walk-v0").episodes == 2  # the first is partly evicted
    loaded = from_minari("test/walk-v0")[0]
    batches = [dict(b.get(b.ids(), n_step=9, gamma=0.5), id=0) for b in (loaded, buffer)]
    assert_same(*batches)


@pytest.mark.parametrize(("flag", "lag"), [("terminated", 1), ("truncated", 0)])
def test_a_respawn_beside_it_is_no_collection_bug(flag, lag):
    """Had the flag ended the episode, these steps would be refused as hidden resets."""
    buffer, rng = relive.Buffer(2000), np.random.default_rng(0)
    lives = 0.01 * rng.normal(size=(121, 10, 2)).cumsum(axis=1) + rng.normal(size=(121, 1, 2))
    places = lives.reshape(-1, 2)
    for t in range(1200):
        buffer.add(places[t], 0, float(t % 10 < 9), places[t + 1], False, False)
        if t and t % 10 == 0:
            buffer.update(t - 1 - lag, **{flag: True})
    assert buffer.locate(1199) == (0, 1199, 0)
