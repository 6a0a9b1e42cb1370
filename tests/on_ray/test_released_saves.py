"""What release 0.1 wrote, and the types that it handed out."""

import shutil

import numpy as np
import pytest

import relive
from relive.integrations.ray import RemoteBuffer
from support.helpers import add_run
from support.public_api import assert_pinned
from support.release_0_1 import FOLDER, unpickled


def test_a_saved_folder_and_its_pickled_stats(tmp_path):
    folder = shutil.copytree(FOLDER / "remote-buffer", tmp_path / "save")
    with RemoteBuffer.load(folder) as buffer:
        assert (buffer.capacity, buffer.sampler) == (12, relive.Prioritized(alpha=1, eps=0))
        assert buffer.schema == relive.Schema.from_example(0.0, 0)
        pickled = unpickled("remote-stats")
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


def test_the_types_that_it_hands_out_are_pinned():
    assert_pinned("handed-out-by-ray")
