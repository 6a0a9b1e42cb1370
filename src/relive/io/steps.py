"""Turns the rows that a layout has found into steps, in bounded memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from relive._util.casting import FLOAT32, Array, cast, equal_or_nan, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.progress import progress
from relive._util.read_ahead import read_ahead
from relive.buffer import Buffer
from relive.errors import SchemaError
from relive.io.columns import Columns, require_rows
from relive.io.ends import check_markers
from relive.io.files import within
from relive.io.options import Options
from relive.io.report import Report, episodes_in, listed, overflow, report

RUN_BYTES = 4 << 20


@dataclass
class Rows:
    """N rows, of one episode or of many end to end. Only the flags need be in memory.

    Without `next_obs`, a row's successor is the row after it. A last row has none: if it terminated
    it takes its own observation, and otherwise it is dropped, and the row before is truncated.
    """

    columns: Columns
    obs: Nest
    action: Nest
    reward: Any  # or None
    terminated: Array
    is_last: Array  # the row after it isn't its successor
    truncated: Array
    next_obs: Nest = None
    extras: dict[str, Nest] = field(default_factory=dict)
    ends_with_obs: bool = False  # a last row holds the final observation, and is no step
    place: str = ""
    first_row: int = 0  # of the actions and rewards in the file, for messages

    def __post_init__(self) -> None:
        self.is_last[-1] = True

    @property
    def is_dropped(self) -> Array:
        if self.ends_with_obs:
            return self.is_last
        dropped: Array = self.is_last & ~self.terminated & (self.next_obs is None)
        return dropped


@dataclass
class Dataset:
    """`parts` is called twice, the first time to count the steps."""

    layout: str
    ends: str
    parts: Callable[[], Iterable[Rows]]
    notes: list[str] = field(default_factory=list)


def fill(dataset: Dataset, options: Options, settings: dict[str, Any]) -> tuple[Buffer, Report]:
    tally, total = _Tally(), 0
    for rows in dataset.parts():
        with within(rows.place):
            _check(rows)
        total += tally.count(rows)
    buffer = Buffer(**{"capacity": max(total, 1), **settings})
    runs = (run for rows in dataset.parts() for run in _runs(rows, options, tally))
    with progress("importing", total) as advance:
        for place, step, is_end in read_ahead(runs):
            with within(place):
                advance(len(buffer.extend(**step)))
            if is_end:
                buffer.end_episode()
    stats = buffer.stats()
    found = report(
        len(buffer),
        episodes_in(buffer),
        tally.dropped | overflow(total, buffer.capacity),
        tally.notes(stats.breaks),
    )
    roles, notes = tuple(tally.roles.items()), (*dataset.notes, *found.notes)
    return buffer, replace(
        found, layout=dataset.layout, columns=roles, ends=dataset.ends, notes=notes
    )


class _Tally:
    def __init__(self) -> None:
        self.dropped: dict[str, int] = Counter()
        self.roles: dict[str, str] = {}
        self.unused: dict[str, None] = {}
        self.placeholders = self.repeats = self.unrewarded = self.timeouts = self.leaks = 0

    def count(self, rows: Rows) -> int:
        """Returns the number of steps."""
        self.roles |= rows.columns.roles
        self.unused |= dict.fromkeys(rows.columns.unused())
        dropped = rows.is_dropped
        if not rows.ends_with_obs:
            unfinished = int(dropped[-1] and not rows.truncated[-1])
            reason = "whose next observation isn't in the data"
            self.dropped[f"timeout rows, {reason}"] += int(dropped.sum()) - unfinished
            self.dropped[f"the last row, {reason}"] += unfinished
        if rows.next_obs is None:
            self.placeholders += int((rows.is_last & ~dropped).sum())
        self.repeats += int((rows.terminated[1:] & rows.terminated[:-1]).sum())
        self.unrewarded += rows.reward is None
        return len(dropped) - int(dropped.sum())

    def notes(self, breaks: int) -> dict[str, object]:
        counted = {
            "terminal rows have their own observation as next_obs": self.placeholders,
            "terminal rows follow another, and so are episodes of one step": self.repeats,
            "episodes end where the observations jump, with no flag": breaks,
        }
        leak = (
            f"the next_obs of {self.leaks:,} timeouts is the next episode's first observation. If "
            "the env was reset there, those steps are wrong: pass keys={'next_obs': None}"
        )
        return {f"{count:,} {what}": count for what, count in counted.items()} | {
            leak: self.leaks == self.timeouts > 0,
            "there are no rewards, so each is 0": self.unrewarded,
            f"not imported: {listed(self.unused)}": self.unused,
        }


def _check(rows: Rows) -> None:
    names = rows.columns.roles
    given = {names.get(r, r): getattr(rows, r) for r in ("obs", "action", "reward", "next_obs")}
    given |= {names.get(r, r): getattr(rows, r) for r in ("terminated", "truncated")}
    require_rows(
        given | rows.extras, len(rows.is_last), "its episode" if rows.place else "the rest"
    )
    check_markers(rows.columns, rows.terminated, rows.truncated, rows.is_last)


def _runs(
    rows: Rows, options: Options, tally: _Tally
) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """The arguments of each `extend`, and whether it is the last."""
    dropped, truncated = rows.is_dropped, rows.truncated.copy()
    truncated[:-1] |= dropped[1:] & ~rows.terminated[:-1]
    kept = np.flatnonzero(~dropped)
    columns = leaves((rows.obs, rows.obs, rows.action, rows.extras))
    row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in columns)
    size = max(RUN_BYTES // max(row_bytes, 1), 1)
    for start in range(0, len(kept), size):
        at = kept[start : start + size]
        with within(rows.place):
            step = _read(rows, at, options) | {
                "terminated": rows.terminated[at],
                "truncated": truncated[at],
            }
        if rows.next_obs is not None and not rows.place:
            _count_leaks(step, tally)
        yield rows.place, step, start + size >= len(kept)


def _read(rows: Rows, at: Array, options: Options) -> dict[str, Any]:
    """Files are quick for a slice, and slow for a list of rows."""
    first, end = int(at[0]), int(at[-1]) + 1

    def select(chosen: Array, block: Array) -> Array:
        if chosen is at and len(at) == end - first:  # no row is dropped, so no copy is needed
            return block[: len(at)]
        return block.take(chosen - first, 0)

    def read(nest: Nest) -> Nest:
        return map_leaves(lambda column: select(at, np.asarray(column[first:end])), nest)

    if rows.next_obs is None:
        blocks = map_leaves(lambda column: np.asarray(column[first : end + 1]), rows.obs)
        step = {"obs": at, "next_obs": at + ~rows.is_last[at]}
        step = {name: map_leaves(partial(select, chosen), blocks) for name, chosen in step.items()}
    else:
        step = {"obs": read(rows.obs), "next_obs": read(rows.next_obs)}
    step["action"] = read(rows.action)
    for role, nest in step.items():
        for leaf in leaves(nest):
            if leaf.dtype.kind == "f" and leaf.size and np.isnan(leaf.min()):
                options.ambiguous(_where_nan(rows, role, at[np.isnan(leaf).nonzero()[0][0]]))
    return {**step, "reward": _rewards(rows, at, read), **read(rows.extras)}


def _where_nan(rows: Rows, role: str, row: int) -> str:
    names = rows.columns.roles
    if role not in names:  # a `next_obs` that is the following row's `obs`
        return f"{names['obs']}: row {row + 1} is NaN"
    return f"{names[role]}: row {row + rows.first_row * (role == 'action')} is NaN"


def _rewards(rows: Rows, at: Array, read: Callable[[Nest], Nest]) -> Array:
    if rows.reward is None:
        return np.zeros(len(at), FLOAT32)
    name = rows.columns.roles["reward"]
    values = cast(name, to_array(name, read(rows.reward)), FLOAT32)
    if not (finite := np.isfinite(values)).all():
        raise SchemaError(
            f"{name}: row {at[(~finite).nonzero()[0][0]] + rows.first_row} isn't finite"
        )
    return values.reshape(-1) if values.size == len(values) else values


def _count_leaks(step: dict[str, Any], tally: _Tally) -> None:
    """`next_obs` may have been made by shifting `obs`, across the resets too."""
    ends = np.flatnonzero((step["truncated"] & ~step["terminated"])[:-1])
    finals = map_leaves(lambda rows: rows[ends], step["next_obs"])
    firsts = map_leaves(lambda rows: rows[ends + 1], step["obs"])
    tally.timeouts += len(ends)
    tally.leaks += int(follows(finals, firsts).sum())


def follows(next_obs: Nest, obs: Nest) -> Array:
    """For each row, whether both are equal."""

    def equal(a: Array, b: Array) -> Any:
        if a.dtype == object or a.shape != b.shape:
            return np.array([np.array_equal(x, y) for x, y in zip(a, b, strict=True)], bool)
        return equal_or_nan(a, b).all(axis=tuple(range(1, a.ndim)))

    return np.asarray(np.all(list(leaves(map_leaves(equal, next_obs, obs))), axis=0))
