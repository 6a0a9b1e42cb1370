import numpy as np
import pytest

import relive
from relive.integrations._internal import add_in_mid_episode
from relive.integrations.ray import RemoteBuffer
from support.helpers import assert_frequencies, assert_same

LENGTHS = [2, 9, 3, 12]


@pytest.fixture(scope="module")
def buffers():
    """Each stream has a demonstration with no final observation. A step's action is its own id."""
    with RemoteBuffer(80, shards=2, seed=0) as remote:
        local, first = relive.Buffer(80), 0
        for stream, length in enumerate(LENGTHS):
            ids, first = first + np.arange(length), first + length
            for buffer in (remote, local):
                buffer.extend(
                    ids / 2, ids, ids, None, ids < 0, ids == ids[-1], stream=stream, task=7
                )
        yield remote, local


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "gamma": 0.5}])
def test_offsets_are_those_of_a_local_buffer(buffers, options):
    remote, local = buffers
    options = options | {"offsets": {"obs": [-1, 0, 1], "action": range(4)}}
    with remote.batches(30, **options) as batches:
        for batch in (remote.sample(30, **options), next(batches), next(batches)):
            expected = local.get(batch.action[:, 0], **options)
            assert_same(batch | {"id": expected.id}, expected)


def test_only_draws_without_next_obs_take_last_rows(buffers):
    remote, _ = buffers
    steps, last_rows = range(sum(LENGTHS)), np.cumsum(LENGTHS) - 1
    assert_frequencies(remote.sample(4000, fields=["action"]).action, dict.fromkeys(steps, 1))
    assert_frequencies(remote.sample(4000).action, {id: id not in last_rows for id in steps})


def test_retired_steps_leave_the_rest_equally_likely():
    with RemoteBuffer(80, shards=2, seed=0) as remote:
        ids = np.arange(20)
        remote.add_batch(ids, ids, ids, ids, ids < 0, ids < 0, streams=ids % 2)
        batch = remote.sample(999)
        assert remote.retire(batch.id[(batch.action % 2 == 0) & (batch.action > 2)]) == 8
        assert remote.stats().drawable == 12
        assert_frequencies(remote.sample(3000).action, {id: id % 2 or id <= 2 for id in range(20)})


def test_a_recorder_s_flag_in_mid_episode_travels():
    with RemoteBuffer(9, seed=0) as remote:
        add_in_mid_episode(remote, (0.0, 0, 1.0, 1.0, False, True), {})
        remote.add(1.0, 0, 1.0, 2.0, True, False)
        (episode,) = remote.sample_episodes(1, n_step=2, gamma=1)
        assert episode.steps.tolist() == [1, 1]


def test_max_uses_is_refused():
    with pytest.raises(ValueError, match="can't take max_uses: shards draw spare rows"):
        RemoteBuffer(9, max_uses=1)
