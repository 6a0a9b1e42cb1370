"""Decides where episodes end, and whether each end is a termination."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.columns import Columns, per_row, plain
from relive.io.options import Options

_ENDS = re.compile(
    r"done|terminal|terminat|truncat|timeout|timelimit|^(is|episode|ep)?(last|ends?|over)$"
)
_STARTS = re.compile(r"^(is|episode|ep|new)?(first|starts?|resets?|begins?)$|^newepisode$")
_GOES_ON = re.compile(r"^(masks?|discounts?|valids?|cont|continues?|notdones?|no[nt]terminals?)$")


def lengths_so_far(is_last: Array) -> Array:
    """Each row's place in its episode, from 1."""
    rows = np.arange(1, len(is_last) + 1)
    places: Array = rows - np.maximum.accumulate(np.concatenate([[0], (rows * is_last)[:-1]]))
    return places


def timed_out(name: str, lengths: Array, options: Options) -> Array:
    """For episodes whose flag only says that they ended: which of them ran out of time."""
    if not len(lengths):
        return np.zeros(0, bool)
    if options.limit is None:
        raise SchemaError(only_ended(name))
    if lengths.max() > options.limit:
        raise SchemaError(
            f"{name}: an episode has {lengths.max():,} steps, which is more than "
            f"max_episode_steps={options.limit}"
        )
    is_full: Array = lengths == options.limit
    return is_full


def only_ended(name: str) -> str:
    return (
        f"{name} says that episodes ended, but not whether they terminated or ran out of time. "
        "Give max_episode_steps: the env's limit, or inf if it has none"
    )


def by_limit(name: str, options: Options) -> str:
    if options.limit in (None, math.inf):
        return f"{name} ends episodes, each as a termination"
    return (
        f"{name} ends episodes: those of {options.limit} steps timed out, and the others terminated"
    )


def check_markers(columns: Columns, terminated: Array, is_last: Array) -> None:
    """An unused column that looks as if it marks episodes must tell nothing new."""
    options, ends = columns.options, terminated | is_last
    overridden = (name for role in options.keys for name in columns.usual(role))
    settled = {*options.extras, *columns.candidates("ignore"), *overridden}
    for name, column in _suspects(columns, settled):
        if tuple(column.shape) not in ((len(ends),), (len(ends), 1)):
            continue
        spelling, values = plain(name.rpartition("/")[2]), per_row(name, column)
        if _GOES_ON.search(spelling):
            stops, role = values == 0, "continues"
            is_known = any((stops == known)[:-1].all() for known in (terminated, ends))
            is_known = is_known and not (stops[-1] and not terminated[-1] and not stops[:-1].any())
        elif not np.isin(values, (0, 1)).all():
            continue
        elif _STARTS.search(spelling):
            is_known, role = not ((values != 0) & ~np.roll(ends, 1)).any(), "start"
        else:
            is_known, role = not ((values != 0) & ~ends).any(), "done"
        if not is_known:
            options.ambiguous(
                f"{name} looks as if it marks episodes, and disagrees with the ends that were "
                f"found. Give it a role, as in keys={{{role!r}: {name!r}}}, or leave it out with "
                f"keys={{'ignore': {name!r}}}"
            )


def _suspects(columns: Columns, settled: set[str]) -> Iterator[tuple[str, Any]]:
    def is_suspect(name: Any) -> bool:
        spelling = plain(str(name).rpartition("/")[2])
        return any(pattern.search(spelling) for pattern in (_ENDS, _STARTS, _GOES_ON))

    for name in (str(name) for name in columns.unused() if name not in settled):
        if is_suspect(name) and not isinstance(column := columns.peek(name), dict):
            yield name, column
        elif plain(name) in ("infos", "info") and isinstance(group := columns.tree[name], Mapping):
            paths = {f"{name}/{key}" for key in group if is_suspect(key)} - settled
            yield from ((path, columns.peek(path)) for path in sorted(paths))
