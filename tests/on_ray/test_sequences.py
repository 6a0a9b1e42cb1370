"""Arrival rows, padded episodes and late endings, against a local buffer with the same steps."""

import numpy as np
import pytest

import relive
from relive.integrations.ray import RemoteBuffer
from support.helpers import add_run, assert_same, varying_buffer

OPAQUE = {"id", "anchor_id"}


@pytest.fixture(scope="module", params=[1, 2])
def buffers(request):
    """Stream s has an episode of s + 2 steps, whose observations begin at 10 s."""
    with RemoteBuffer(40, shards=request.param, seed=0) as remote:
        local = relive.Buffer(40)
        for buffer in (remote, local):
            for s in range(4):
                add_run(buffer, range(1, s + 3), start=10 * s, stream=s, end="terminated")
        yield remote, local


def assert_like_local(batch, local, first_obs, **options):
    stored = local.get(local.ids())
    anchors = stored.id[np.searchsorted(stored.obs, first_obs)]
    expected = local.get_sequences(anchors, batch.id.shape[1], **options)
    assert batch.keys() == expected.keys()
    assert ((batch.id == -1) == (expected.id == -1)).all()
    assert_same(*({key: one[key] for key in batch.keys() - OPAQUE} for one in (batch, expected)))


def test_the_options_of_sequences(buffers):
    remote, local = buffers
    options = {"n_step": 2, "gamma": 0.5, "reward_transform": np.negative}
    batch = remote.sample_sequences(30, 3, **options)
    assert_like_local(batch, local, batch.obs[:, 0], **options)
    with remote.batches(30, length=3, align="arrival", transform=lambda b: [b]) as batches:
        for (batch,) in (next(batches) for _ in range(4)):
            assert_like_local(batch, local, batch.obs[:, 0] - batch.steps[:, 0], align="arrival")


def test_padded_episodes(buffers):
    remote, local = buffers
    for length in (None, 7):
        batch = remote.sample_padded_episodes(4, length=length, n_step=2, gamma=0.5)
        assert batch.id.shape == (4, length or 5)
        assert (batch.anchor_id == batch.id[:, 0]).all()
        assert_like_local(batch, local, batch.obs[:, 0], n_step=2, gamma=0.5)
    before = remote.stats().sampled
    with pytest.raises(ValueError, match="5 steps, which is more than length=4"):
        remote.sample_padded_episodes(4, length=4)
    assert remote.stats().sampled == before


@pytest.mark.parametrize("shards", [1, 2])
def test_ragged_fields_and_text(shards, tmp_path):
    local = varying_buffer()
    steps = local.get(local.ids())
    columns = {key: steps[key] for key in steps.keys() - {"id", "steps", "weight"}}

    def check(batch):
        expected = local.get(batch.reward.astype(int))
        assert_same({key: batch[key] for key in columns}, {key: expected[key] for key in columns})

    with RemoteBuffer(40, shards=shards, ragged=["obs/points", "action"], seed=0) as remote:
        for row in range(steps.size):
            remote.add(**{key: steps[row][key] for key in columns}, stream=row % 2)
        with remote.batches(20) as batches:
            for _ in range(6):
                check(next(batches))
        episodes = remote.sample_padded_episodes(2, length=5)
        expected = local.get_sequences(episodes.reward[:, 0].astype(int), 5)
        assert_same((episodes.obs, episodes.note), (expected.obs, expected.note))
        assert remote.update(episodes.anchor_id, note=["a", "bc"]) == 2
        batch = remote.sample(400)
        notes = dict(zip(batch.id.tolist(), batch.note, strict=True))
        assert [notes[id] for id in episodes.anchor_id.tolist()] == ["a", "bc"]
        remote.update(episodes.anchor_id, note=expected.note[:, 0])
        remote.save(tmp_path)
    with RemoteBuffer.load(tmp_path) as loaded:
        check(loaded.sample(30))


def test_flags_stop_windows_anywhere_and_end_episodes_at_the_newest_step():
    with RemoteBuffer(40, shards=2, seed=0) as remote:
        for stream in range(2):
            add_run(remote, [0, 0], start=10 * stream, stream=stream)
        batch = remote.sample(99)
        ids = dict(zip(batch.obs.tolist(), batch.id.tolist(), strict=True))
        assert remote.update(ids[10], truncated=True) == 1
        batch = remote.sample(99, n_step=2, gamma=1)
        assert dict(zip(batch.obs, batch.steps, strict=True)) == {0: 2, 1: 1, 10: 1, 11: 1}
        assert remote.stats().episodes == 0
        assert remote.update([ids[1], ids[11]], reward=[-1, -1], terminated=True) == 2
        episodes = remote.sample_padded_episodes(2, gamma=1)
        assert (episodes.reward + 10 * episodes.discount).tolist() == [[10, -1]] * 2
