"""Whole episodes."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from relive._storage.protocol import Storage
from relive._util.casting import INT64, Array
from relive._util.nests import Nest, map_leaves
from relive.batch import Batch
from relive.ragged import Ragged
from relive.views.nstep import WindowOptions
from relive.views.plans import Names, max_batch_steps
from relive.views.retry import expect_stored, retry_if_evicted
from relive.views.sequences import SequenceOptions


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


def padded_length(longest: int, length: int | None) -> int:
    if length is not None and longest > length:
        raise ValueError(
            f"a drawn episode has {longest:,} steps, which is more than length={length:,}. Leave "
            "length out, or cut episodes with sample_sequences"
        )
    return length or longest


def draw_padded_episodes(
    storage: Storage,
    count: int,
    replace: bool,
    length: int | None,
    windows: WindowOptions,
    relabel: Callable[[Array], Batch] | None,
) -> Batch:
    """Each is the sequence that its first step anchors. `relabel` reads steps under hindsight."""

    def read() -> Nest:
        most = max_batch_steps(storage, windows.names)
        first_ids, lengths = storage.draw_episode_starts(count, replace, most)
        width = padded_length(int(lengths.max()), length)
        sequences = SequenceOptions(width, 0, False, True, "departure", windows)
        values = sequences.read(storage, first_ids, 0.0)
        values.pop("probability", None)  # the sampler had no part in the draw
        if relabel is not None:
            ids = storage.to_host(values["id"]).ravel()
            steps = dict(relabel(ids[ids >= 0]))
            values["relabelled"] = values["valid"] & False
            rows = {key: values[key] for key in values.keys() & steps.keys() - {"weight"}}
            map_leaves(partial(_set_rows, storage, np.flatnonzero(ids >= 0)), rows, steps)
        return values

    return Batch(retry_if_evicted(storage, lambda: expect_stored(read)))


def _set_rows(storage: Storage, rows: Array, sequences: Any, source: Any) -> None:
    """The rows are counted as if the sequences lay end to end."""
    count, width, *shape = sequences.shape
    is_array = not isinstance(sequences, Ragged)
    storage.set_rows(
        sequences.reshape(count * width, *shape) if is_array else sequences, rows, source
    )


def read_episode(storage: Storage, id: int, get: Callable[[Array], Batch]) -> Batch:
    def read() -> Batch:
        ids = storage.episode_ids(id)
        return expect_stored(lambda: get(ids))

    return retry_if_evicted(storage, read)
