"""What released versions of `RemoteBuffer` saved opens whole."""

import shutil

import numpy as np
import pytest

import relive
from relive.integrations.ray import RemoteBuffer
from support.helpers import add_run
from support.releases import FOLDERS, LATER, unpickled


@pytest.mark.parametrize("commit", FOLDERS)
def test_a_saved_folder_and_its_pickled_stats(commit, tmp_path):
    folder = shutil.copytree(FOLDERS[commit] / "remote-buffer", tmp_path / "save")
    with RemoteBuffer.load(folder) as buffer:
        assert (buffer.capacity, buffer.sampler) == (12, relive.Prioritized(alpha=1, eps=0))
        assert buffer.schema == relive.Schema.from_example(0.0, 0)
        pickled = unpickled(FOLDERS[commit], "remote-stats")
        assert type(pickled) is type(buffer.stats())
        assert (pickled.sampled, pickled.replay_ratio) == (4, 4 / 11)
        for stats in (buffer.stats(), pickled):
            assert isinstance(stats, relive.Stats)
            assert (stats.size, stats.added, stats.breaks, stats.restarts) == (9, 11, 0, 0)
        assert (pickled.episodes, buffer.stats().episodes) == (1, 2)  # a load ends the open one

        batch = buffer.sample(500, n_step=2, gamma=1)
        assert dict(zip(batch.obs.tolist(), batch.reward.tolist(), strict=True)) == {
            2: 5,
            3: 7,
            4: 9,
            5: 11,
            6: 13,
            7: 7,
            100: 201,
            101: 203,
            102: 102,
        }
        assert batch.probability == pytest.approx(np.where(batch.obs < 100, 1, 4) / 18)
        assert buffer.sample_episodes(1)[0].reward.tolist() == [100, 101, 102]

        assert buffer.update_priorities(batch.id, np.zeros(500)) == 500
        add_run(buffer, [50], start=50, priority=1)
        assert set(buffer.sample(9).reward) == {50}
        buffer.save(folder)  # over the released save
    with RemoteBuffer.load(folder) as buffer:
        assert set(buffer.sample(9).reward) == {50}


def test_an_incremental_save(tmp_path):
    folder = shutil.copytree(LATER / "remote-buffer-incremental", tmp_path / "save")
    with RemoteBuffer.load(folder) as buffer:
        assert (buffer.stats().added, buffer.stats().sampled) == (12, 4)
        assert set(buffer.sample(500).reward) == {3, 4, 5, 6, 7, 8, 100, 101, 102}
        add_run(buffer, [50], start=50)
        buffer.save(folder, incremental=True)
    with RemoteBuffer.load(folder) as buffer:
        assert 50 in buffer.sample(500).reward
