"""Whole episodes."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from relive.batch import Batch
from relive.casting import INT64, Array
from relive.storage.host import Storage
from relive.views.attempts import attempt, unless_evicted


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
    first_ids, lengths, returns = storage.store.episode_table()
    return Episodes(first_ids, lengths, returns.reshape(-1, *storage.fields["reward"].shape))


def draw_episodes(
    storage: Storage, count: int, replace: bool, get: Callable[[Array], Batch]
) -> list[Batch]:
    def read() -> list[Batch]:
        ids, lengths = storage.store.draw_episode_ids(count, replace)
        steps = unless_evicted(lambda: get(ids))
        return [steps[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])]

    return attempt(storage, read)


def read_episode(storage: Storage, id: int, get: Callable[[Array], Batch]) -> Batch:
    def read() -> Batch:
        ids = storage.store.episode_ids(id)
        return unless_evicted(lambda: get(ids))

    return attempt(storage, read)
