"""Saves in the background, and incremental ones."""

import numpy as np
import pytest
from remote_helpers import kill

import relive
from relive.integrations.ray import RemoteBuffer


def add_rows(buffer, first, count):
    for stream in (0, 1):
        rows = first + stream * count + np.arange(count)
        obs = np.repeat(np.float32(rows)[:, None], 100, axis=1)
        buffer.extend(obs, rows, rows, obs + 1, rows < 0, rows < 0, stream=stream)


def files_in(folder):
    return {(s := path.stat()).st_ino: s.st_size for path in folder.glob("*/*/*")}


def test_a_later_save_adds_only_what_is_new_and_a_shard_comes_back_from_it(tmp_path):
    with RemoteBuffer(4000, shards=2, seed=0) as buffer:
        add_rows(buffer, 0, 2000)
        buffer.save(tmp_path, incremental=True)
        before = files_in(tmp_path)
        add_rows(buffer, 4000, 20)
        future = buffer.save(tmp_path, wait=False, incremental=True)
        add_rows(buffer, 4040, 20)  # these come after the moment that is saved
        assert buffer.sample(8).size == 8
        assert future.result() is None
        written = sum(size for file, size in files_in(tmp_path).items() if file not in before)
        assert 0 < written < 0.03 * sum(before.values())
        assert len(list(tmp_path.iterdir())) == 1

        for shard in buffer._cluster.shards:
            kill(shard)
        with pytest.warns(relive.ReliveWarning, match="died, losing at least 20 steps"):
            assert buffer.stats().added == 4040
        last = buffer.save(tmp_path, wait=False)
    assert last.result() is None  # closing has waited for it
    with RemoteBuffer.load(tmp_path) as loaded:
        assert (len(loaded), loaded.sample(60_000).reward.max()) == (4000, 4039)
