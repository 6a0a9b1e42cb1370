"""Puts the rows of a table in order, by its columns of episodes and steps."""

from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import Nest, map_leaves
from relive.errors import SchemaError
from relive.io.columns import Columns, per_row, require_rows
from relive.io.files import by_number

ENVS = ("env", "env_id", "env_index", "env_idx", "stream")


def in_order(columns: Columns) -> tuple[Columns, Array | None, bool]:
    """Also returns the rows after which steps don't go on, and whether those are all the ends."""
    episodes = _scalar(columns, columns.candidates("episode"))
    envs = (
        []
        if "episode" in columns.options.keys
        else _scalar(columns, columns.candidates("env", *ENVS))
    )
    steps = _scalar(columns, columns.candidates("step"))[:1]
    if not (names := [*envs, *episodes, *steps]):
        return columns, None, False
    found = {name: columns.take(name) for name in names}
    require_rows(found, count := found[names[0]].shape[0], names[0])
    if not count:
        return columns, None, False
    columns.roles |= {
        r: " + ".join(n) for r, n in (("episode", envs + episodes), ("step", steps)) if n
    }
    keys = np.array(
        [_ranks(found[name][:].reshape(-1)) for name in envs + episodes] or [np.zeros(count, int)]
    )
    order = np.lexsort(keys[::-1])
    is_last = np.append((np.diff(keys[:, order]) != 0).any(0), bool(episodes))
    has_resets = False
    if steps:
        times = per_row(steps[0], found[steps[0]]).astype(np.float64)
        order, stops, has_resets = _by_step(
            steps[0], times, keys, order, is_last[:-1], bool(episodes)
        )
        is_last[:-1] |= stops
    if (np.diff(order) != 1).any():
        columns.select = lambda nest: _reordered(nest, order)
    return columns, is_last, bool(episodes) or has_resets


def _by_step(
    name: str, times: Array, keys: Array, grouped: Array, changes: Array, has_episodes: bool
) -> tuple[Array, Array, bool]:
    """The order, the rows after which steps are missing, and whether the count starts again."""
    order = np.lexsort((times, *keys[::-1]))
    has_repeats = bool((np.diff(times[order]) == 0)[~changes].any())
    order = grouped if has_repeats else order
    gaps = np.diff(times[order])
    is_reset = (gaps <= 0) & ~changes
    is_wrong = is_reset & (has_episodes | (times[order][1:] != times.min()))
    if is_wrong.any():
        raise SchemaError(
            f"{name}: row {order[is_wrong.argmax() + 1]} repeats a step of its episode. If several "
            "envs are logged, name every column that parts episodes: keys={'episode': [...]}"
        )
    forward = gaps[~changes & ~is_reset]
    is_count = len(forward) and (times == np.round(times)).all()  # and not a time in seconds
    return order, is_reset | (gaps > forward.min() if is_count else False), has_repeats


def _scalar(columns: Columns, names: list[str]) -> list[str]:
    """Leaves out a name that turns out to be a group, or a setting of the whole file."""
    if any(role in columns.options.keys for role in ("episode", "step")):
        return names
    shapes = (getattr(columns.peek(name), "shape", ()) for name in names)
    rows = (
        getattr(columns.peek(action[0]), "shape", ())[:1]
        if (action := columns.candidates("action"))
        else ()
    )
    return [
        n
        for n, shape in zip(names, shapes, strict=True)
        if shape[1:] in ((), (1,)) and shape[:1] == (rows or shape[:1]) != ()
    ]


def _ranks(labels: Array) -> Array:
    distinct, ranks = np.unique(labels, return_inverse=True)
    if labels.dtype.kind in "OUS":
        order = sorted(range(len(distinct)), key=lambda at: by_number(distinct[at]))
        ranks = np.argsort(order)[ranks]
    return ranks


def _reordered(nest: Nest, order: Array) -> Nest:
    def reorder(column: Any) -> Any:
        return np.asarray(column[:])[order] if column.shape[:1] == order.shape else column

    return map_leaves(reorder, nest)
