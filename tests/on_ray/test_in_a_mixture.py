import numpy as np
import pytest
from remote_helpers import fill_unevenly

import relive
from relive.integrations.ray import RemoteBuffer
from support.helpers import add_run, assert_frequencies


def test_a_remote_buffer_is_a_member_like_any_other():
    local, sampler = relive.Buffer(4, seed=0), relive.Prioritized(alpha=1, eps=0)
    add_run(local, [-1] * 6)
    with RemoteBuffer(36, shards=3, sampler=sampler, seed=0) as remote:
        mixed = relive.Mixture({"remote": (remote, 3), "local": (local, 1)}, seed=0)
        with pytest.raises(relive.NotEnoughData, match="member 'remote' is empty"):
            mixed.sample(4)
        stored = fill_unevenly(remote)
        batch = mixed.sample(400)
        assert ((batch.reward == -1) == (batch.source == 1)).all()
        assert mixed.update_priorities(batch.id, batch.reward) == 300
        rewards = np.concatenate([mixed.sample(400).reward for _ in range(5)])
        assert_frequencies(rewards[rewards > 0], {reward: reward for reward in stored})

        with pytest.raises(ValueError, match="never issued by this mixture"):
            mixed.update([*batch.id, 2**31], reward=np.zeros(401))
        assert mixed.update(batch.id, reward=batch.reward + 1000) == 400
        assert mixed.sample(400).reward.min() == 999

        before = remote.stats().sampled
        with pytest.raises(relive.NotEnoughData, match="member 'local'"):  # it has no whole one
            mixed.sample_episodes(4, replace=True)
        assert remote.stats().sampled == before
