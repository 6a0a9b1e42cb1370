"""Finds the order of flat data's rows, from its columns of envs, episodes and steps."""

from typing import NamedTuple

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.columns import Columns, Found, merge, require_rows
from relive.io.files import by_number


class Order(NamedTuple):
    found: Found  # the columns that give the order
    rows: Array | None = None  # the file's rows in that order; None if they are in order already
    stops: Array | bool = False  # for each ordered row, whether the next one isn't its successor
    has_all_ends: bool = False  # `stops` marks the end of every episode
    counts: Array | None = None  # each ordered row's number in its episode, if `step` tells


def find_order(columns: Columns) -> Order:
    episodes = _labels(columns, "episode")
    named = columns.options.keys
    envs = [] if "episode" in named and "env" not in named else _labels(columns, "env")
    labels = [columns.take(name) for name in envs + episodes]
    steps = [columns.take(name) for name in _labels(columns, "step")[:1]]
    if not (given := labels + steps):
        return Order({})
    require_rows(given, count := given[0].count_rows(), given[0].name)

    ranks = [_ranks(column.values[:].reshape(-1)) for column in labels]
    groups = np.array(ranks or [np.zeros(count, int)])
    rows = np.lexsort(groups[::-1])
    changes = (np.diff(groups[:, rows]) != 0).any(0)  # the next row is of another env or episode
    has_all_ends = has_episodes = bool(episodes)
    stops = np.append(changes, has_episodes)
    found = {"episode": merge(labels, groups)} if labels else {}
    counts = None
    if steps:
        found["step"] = steps[0]
    if steps and np.ptp(times := steps[0].per_row().astype(np.float64)):
        by_time = np.lexsort((times, *groups[::-1]))
        # If a step's number comes twice within a group, the count restarts in each episode.
        restarts = bool((np.diff(times[by_time]) == 0)[~changes].any())
        rows = rows if restarts else by_time
        stops[:-1] |= _interruptions(steps[0].name, times, rows, changes, has_episodes)
        has_all_ends |= restarts
        counts = _counts(times[rows], changes) if has_all_ends else None
    return Order(found, rows if (np.diff(rows) != 1).any() else None, stops, has_all_ends, counts)


def _counts(times: Array, changes: Array) -> Array | None:
    """Numbers the rows of each episode from 1, with the rows that are missing counted too."""
    gaps = np.diff(times)
    is_first = np.append(True, changes | (gaps <= 0))
    if (times != np.round(times)).any() or not (gaps[~is_first[1:]] == 1).any():
        return None
    firsts = times[is_first]
    if len(firsts) > 1 and (firsts[1:] == times.min()).all():
        return np.asarray(times - times.min() + 1, int)  # the log may begin in mid-episode
    return np.asarray(times - firsts[np.cumsum(is_first) - 1] + 1, int)


def _labels(columns: Columns, role: str) -> list[str]:
    names = columns.candidates(role)
    return names if role in columns.options.keys else list(filter(columns.is_per_row, names))


def _interruptions(
    name: str, times: Array, order: Array, changes: Array, has_episodes: bool
) -> Array:
    """Finds the rows after which the count of steps starts again, or steps are missing."""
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
    if not len(forward) or (times != np.round(times)).any():  # seconds can't show a missing step
        return np.asarray(is_reset)
    stride = 1 if forward.min() == 1 else np.median(forward)  # above 1 under a frame skip
    return np.asarray(is_reset | (gaps >= 2 * stride))


def _ranks(labels: Array) -> Array:
    """Replaces each label by its rank, in an order in which `run 9` comes before `run 10`."""
    distinct, ranks = np.unique(labels, return_inverse=True)
    if labels.dtype.kind in "OUS":
        order = sorted(range(len(distinct)), key=lambda at: by_number(distinct[at]))
        ranks = np.argsort(order)[ranks]
    return ranks
