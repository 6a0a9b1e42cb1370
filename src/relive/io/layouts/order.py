"""Puts the rows of a table in order, by its columns of episodes and steps."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from relive._util.casting import Array
from relive._util.nests import map_leaves
from relive.errors import SchemaError
from relive.io.columns import Columns, per_row, require_rows
from relive.io.files import by_number


class Cuts(NamedTuple):
    after: Array  # the rows whose successor isn't the next
    are_all_ends: bool


def put_in_order(columns: Columns) -> Cuts | None:
    """From here on, `columns` hands out its rows in that order. None if nothing orders them."""
    options = columns.options
    episodes = _labels(columns, "episode")
    envs = [] if "episode" in options.keys else _labels(columns, "env")
    steps = [] if options.lenient else _labels(columns, "step")[:1]
    if not (names := [*envs, *episodes, *steps]):
        return None
    found = {name: columns.take(name) for name in names}
    require_rows(found, count := found[names[0]].shape[0], names[0])
    for role, given in (("episode", envs + episodes), ("step", steps)):
        columns.roles |= {role: " + ".join(given)} if given else {}

    ranks = [_ranks(found[name][:].reshape(-1)) for name in envs + episodes]
    groups = np.array(ranks or [np.zeros(count, int)])
    order = np.lexsort(groups[::-1])
    changes = (np.diff(groups[:, order]) != 0).any(0)
    has_episodes = bool(episodes) and (not options.lenient or changes.any())
    are_all_ends, after = has_episodes, np.append(changes, has_episodes)
    if steps and np.ptp(times := per_row(steps[0], found[steps[0]]).astype(np.float64)):
        by_time = np.lexsort((times, *groups[::-1]))
        # A count that comes again within a group starts afresh in each episode.
        restarts = bool((np.diff(times[by_time]) == 0)[~changes].any())
        order = order if restarts else by_time
        after[:-1] |= _interruptions(steps[0], times, order, changes, has_episodes)
        are_all_ends |= restarts
    if (np.diff(order) != 1).any():
        columns.select = partial(map_leaves, partial(_reordered, order))
    return Cuts(after, are_all_ends)


def _labels(columns: Columns, role: str) -> list[str]:
    names = columns.candidates(role)
    return names if role in columns.options.keys else list(filter(columns.is_per_row, names))


def _interruptions(
    name: str, times: Array, order: Array, changes: Array, has_episodes: bool
) -> Array:
    """Where the count starts again, or steps are missing."""
    gaps = np.diff(times[order])
    is_reset = (gaps <= 0) & ~changes
    is_wrong = is_reset & (has_episodes | (times[order][1:] != times.min()))
    if is_wrong.any():
        raise SchemaError(
            f"{name}: row {order[is_wrong.argmax() + 1]} repeats a step of its episode. If several "
            "envs are logged, name every column that parts episodes: keys={'episode': [...]}. If "
            "this is no count of steps, pass keys={'step': None}"
        )
    forward = gaps[~changes & ~is_reset]
    if not len(forward) or (times != np.round(times)).any():  # a time in seconds only orders
        return np.asarray(is_reset)
    stride = 1 if forward.min() == 1 else np.median(forward)  # as with a frame skip
    return np.asarray(is_reset | (gaps >= 2 * stride))


def _ranks(labels: Array) -> Array:
    distinct, ranks = np.unique(labels, return_inverse=True)
    if labels.dtype.kind in "OUS":
        order = sorted(range(len(distinct)), key=lambda at: by_number(distinct[at]))
        ranks = np.argsort(order)[ranks]
    return ranks


def _reordered(order: Array, column: Any) -> Any:
    return np.asarray(column[:])[order] if column.shape[:1] == order.shape else column
