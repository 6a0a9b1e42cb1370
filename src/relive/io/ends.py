"""Decides where episodes end, and whether each end is a termination."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.columns import NAMES, Columns, plain
from relive.io.options import Options

# What an unknown column may be, by its name. The first match counts.
_SUSPECTS = {
    "continues": r"^(masks?|discounts?|valids?|cont|continues?|notdones?|no[nt]terminals?)$",
    "start": r"^(is|episode|ep|new)?(first|starts?|resets?|begins?)$|^newepisode$|^firststep$",
    "truncated": r"truncat|timeout|timelimit|^trunc$",
    "terminated": r"terminal|terminat|^term$",
    "done": r"done|^(is|episode|ep|game)?(last|ends?|over|finished)$|endofepisode|^laststep$",
}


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


def check_markers(columns: Columns, terminated: Array, truncated: Array, is_last: Array) -> None:
    """An unused column that looks as if it marks episodes must tell nothing new."""
    options, ends = columns.options, terminated | is_last
    overridden = (name for role in options.keys for name in columns.usual(role))
    settled = {*options.extras, *columns.settled, *columns.candidates("ignore"), *overridden}
    has_flags = bool(columns.roles.keys() & {"terminated", "done", "continues"})
    may_be_set = {
        "start": np.roll(ends, 1),
        "truncated": truncated | (ends & ~terminated),
        "terminated": terminated,
        "done": ends if has_flags else terminated,  # or else it may hold the only terminations
    }
    for name, role in _suspects(columns, settled):
        shape = columns.shape_of(name)
        is_per_row = shape in ((len(ends),), (len(ends), 1))
        values = np.ravel(columns.peek(name)[:]) if is_per_row else None
        if values is not None and role == "continues":
            all_are_steps = plain(name).startswith("valid") and bool(values.all())
            agrees = all_are_steps or _stops_agree(values == 0, terminated, ends)
        elif values is not None and np.isin(values, (0, 1)).all():
            agrees = not ((values != 0) & ~may_be_set[role]).any()
        else:  # it isn't a flag, and only a marker's very name makes it a suspect
            agrees = not shape or plain(name) not in (*NAMES.get(role, ()), "steptype")
        if not agrees:
            options.ambiguous(
                f"{name} looks as if it marks episodes, and disagrees with the ends that were "
                f"found. Give it a role, as in keys={{{role!r}: {name!r}}}, or leave it out with "
                f"keys={{'ignore': {name!r}}}"
            )


def _stops_agree(stops: Array, terminated: Array, ends: Array) -> bool:
    """It may be 0 at terminations, or at all ends. The data's last row may or may not be one."""
    is_at_all_ends = stops[:-1].any() and (stops == ends)[:-1].all()
    return bool(is_at_all_ends or (stops == terminated).all())


@lru_cache(4096)
def _role_by_name(name: str) -> str | None:
    spelling = plain(name.rpartition("/")[2])
    roles = (role for role, pattern in _SUSPECTS.items() if re.search(pattern, spelling))
    return "done" if spelling == "steptype" else next(roles, None)


def _suspects(columns: Columns, settled: set[str]) -> Iterator[tuple[str, str]]:
    for name in map(str, columns.unused()):
        is_info = plain(name) in ("infos", "info") and isinstance(columns.tree[name], Mapping)
        for path in [f"{name}/{key}" for key in columns.tree[name]] if is_info else [name]:
            if not settled & {name, path} and (role := _role_by_name(path)):
                yield path, role
