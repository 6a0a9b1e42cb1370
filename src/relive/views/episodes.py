"""Whole episodes."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from relive._storage.protocol import Storage
from relive._util.casting import INT64, Array
from relive.batch import Batch
from relive.views.plans import Names, max_batch_steps
from relive.views.retry import expect_stored, retry_if_evicted


class Episodes(NamedTuple):
    """One entry for each episode that has ended and is stored whole, oldest first.

    `total_reward` is the undiscounted return as float64, with an axis more for vector rewards.
    """

    first_id: Array
    length: Array
    total_reward: Array


def tabulate(storage: Storage | None) -> Episodes:
    if storage is None:
        return Episodes(np.empty(0, INT64), np.empty(0, INT64), np.empty(0))
    return Episodes(*storage.episode_table())


def draw_episodes(
    storage: Storage, count: int, replace: bool, names: Names, get: Callable[[Array], Batch]
) -> list[Batch]:
    def read() -> list[Batch]:
        ids, lengths = storage.draw_episode_ids(count, replace, max_batch_steps(storage, names))
        steps = expect_stored(lambda: get(ids))
        return [steps[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])]

    return retry_if_evicted(storage, read)


def read_episode(storage: Storage, id: int, get: Callable[[Array], Batch]) -> Batch:
    def read() -> Batch:
        ids = storage.episode_ids(id)
        return expect_stored(lambda: get(ids))

    return retry_if_evicted(storage, read)
