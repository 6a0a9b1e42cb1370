import copy

import numpy as np

import relive


def episode(first, length, terminates=True):
    """Step t has observation t and reward t."""
    steps = np.arange(first, first + length, dtype=np.float32)
    is_last = np.arange(length) == length - 1
    return {
        "obs": steps,
        "action": np.zeros(length, np.int64),
        "reward": steps.copy(),
        "next_obs": steps + 1,
        "terminated": is_last & terminates,
        "truncated": np.zeros(length, bool),
    }


def total_reward(episode):
    return episode.reward.sum()


def kept(archive):
    """The observations of each piece. The archive's own random state stays as it is."""
    if not archive.num_episodes:
        return []
    return sorted(
        e.obs.tolist() for e in copy.deepcopy(archive).sample_episodes(archive.num_episodes)
    )


def golden_archive():
    """tests/data/archive-2.relive holds this, and must never be rewritten."""
    archive = relive.Archive(20, piece=3, seed=5)
    for number in range(16):
        archive.offer(episode(100 * number, 1 + number % 7, number % 2 == 0))
    return archive
