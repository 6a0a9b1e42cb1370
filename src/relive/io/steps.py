"""Turns the rows that a layout has found into a buffer's steps, in bounded memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from relive import _kernel
from relive._util.casting import FLOAT32, Array, cast, equal_or_nan, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.progress import progress
from relive._util.read_ahead import read_ahead
from relive.buffer import Buffer
from relive.errors import SchemaError
from relive.io.columns import Column, require_rows
from relive.io.last_rows import requiring_paid_transitions, with_terminations
from relive.io.markers import check_markers
from relive.io.messages import advising_on_collection, within
from relive.io.pictures import with_resized_pictures
from relive.io.report import Report
from relive.io.room import require_room
from relive.io.rows import Dataset, Rows
from relive.io.tally import Tally
from relive.options import LoadOptions
from relive.schema import STEP_KEYS

RUN_BYTES = 4 << 20  # a run is the rows that are read, and added, in one go


def fill(layout: str, dataset: Dataset, settings: LoadOptions) -> tuple[Buffer, Report]:
    """Checks a dataset's parts, and adds their steps to a new buffer."""
    tally, dataset = Tally(), with_resized_pictures(dataset)
    checked = requiring_paid_transitions(_checked(with_terminations(dataset.parts()), tally))
    if dataset.steps is None:
        total = sum(int((~rows.is_dropped).sum()) for rows in checked)
        parts = with_terminations(dataset.parts())
        runs = read_ahead(run for rows in parts for run in _runs(rows, tally))
    else:  # each part is loaded whole, so reading ahead would hold one more part in memory
        total, runs = dataset.steps, (run for rows in checked for run in _runs(rows, tally))
    arguments: dict[str, Any] = {"capacity": max(total, 1), **keeping_steps(settings)}
    buffer = Buffer(**arguments)
    with progress("importing", total) as advance:
        for number, (place, steps, ends) in enumerate(runs):
            if not number:
                require_room(buffer, total, steps)
            values = tuple(steps.pop(key) for key in STEP_KEYS)
            with within(place), advising_on_collection():
                buffer._writer.write("extend", values, steps, 0, None, ends)
            advance(len(ends))
    if settings.get("check_collection", True):
        tally.refuse_leaks()
    return buffer, tally.report(layout, dataset, buffer)


def keeping_steps(settings: LoadOptions) -> LoadOptions:
    """Keeps a later add from evicting the data, unless the caller has chosen a capacity."""
    return settings if "capacity" in settings else {"when_full": "raise", **settings}


def rows_per_run(nest: Nest) -> int:
    row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves(nest))
    return max(RUN_BYTES // max(row_bytes, 1), 1)


def equal_rows(nest: Nest, other: Nest) -> Array:
    """Tells for each row whether two nests have the same values in it. NaN equals NaN."""

    def equal(a: Array, b: Array) -> Any:
        if a.dtype == object or a.shape != b.shape:
            return np.array([np.array_equal(x, y) for x, y in zip(a, b, strict=True)], bool)
        return equal_or_nan(a, b).all(axis=tuple(range(1, a.ndim)))

    return np.asarray(np.all(list(leaves(map_leaves(equal, nest, other))), axis=0))


def _checked(parts: Iterable[Rows], tally: Tally) -> Iterable[Rows]:
    """Yields each part, once it has been checked and counted."""
    for rows in parts:
        found, count = rows.found, len(rows.ends.is_last)
        columns = [found[role] for role in ("obs", "action", "reward", "next_obs") if role in found]
        with within(rows.place):
            if rows.has_final_obs:
                counted = f"{found['action'].name}, and the final observation,"
                require_rows([columns.pop(0)], count + 1, counted)
            counted = "its episode" if rows.place else "the rest"
            require_rows(columns, count, counted)
            require_rows(rows.extras, count, counted, spare=int(rows.has_final_obs))
            if not rows.trusts_ends:
                check_markers(rows)
        tally.count(rows)
        yield rows


def _runs(rows: Rows, tally: Tally) -> Iterator[tuple[str, dict[str, Any], Array]]:
    """Yields each run's place, its steps, and their ends as the kernel takes them."""
    terminated, (truncated, ends) = rows.ends.terminated, _stored_ends(rows)
    kept = np.flatnonzero(~rows.is_dropped)
    obs, action = rows.found["obs"], rows.found["action"]
    size = rows_per_run(tuple(column.values for column in (obs, obs, action, *rows.extras)))
    for start in range(0, len(kept), size):
        at = kept[start : start + size]
        with within(rows.place):
            steps = _read(rows, at) | {"terminated": terminated[at], "truncated": truncated[at]}
        if "next_obs" in rows.found and not rows.place:
            _count_leaks(steps, tally)
        yield rows.place, steps, ends[at]


def _stored_ends(rows: Rows) -> tuple[Array, Array]:
    """Returns each row's `truncated`, and its bits of `NewSteps.ends`."""
    is_last = rows.ends.is_last
    precedes_dropped = np.append(rows.is_dropped[1:], False) & ~is_last
    truncated = rows.ends.truncated | (precedes_dropped & ~rows.ends.terminated)
    ends = (is_last | precedes_dropped) * np.uint8(_kernel.IS_LAST)
    ends |= rows.lacks_next_obs * np.uint8(_kernel.LACKS_NEXT_OBS)
    if rows.ends.is_unfinished:
        ends[-1 - int(precedes_dropped[-2:].any())] |= _kernel.IS_CUT
    return truncated | rows.is_no_transition, ends


def _read(rows: Rows, at: Array) -> dict[str, Any]:
    """Reads the steps in the rows `at`, without their flags."""
    first, end, found = int(at[0]), int(at[-1]) + 1, rows.found

    def read(column: Column, stop: int = end) -> Nest:
        """Reads one slice, dropped rows included, since a file is slow to give a list of rows."""
        return map_leaves(lambda leaf: np.asarray(leaf[first:stop]), column.values)

    def kept(block: Nest) -> Nest:
        if len(at) == end - first:  # no row is dropped, so no copy is needed
            return map_leaves(lambda leaf: leaf[: len(at)], block)
        return map_leaves(lambda leaf: leaf.take(at - first, 0), block)

    if "next_obs" in found:
        obs, next_obs, next_at = kept(read(found["obs"])), kept(read(found["next_obs"])), at
    else:
        block = read(found["obs"], end + 1)
        obs = kept(block)
        if rows.has_final_obs:
            next_obs, next_at = map_leaves(lambda leaf: leaf[1:], block), at + 1
        else:
            next_at = np.where(rows.ends.is_last[at], at, at + 1)
            next_obs = map_leaves(lambda leaf: leaf.take(next_at - first, 0), block)
    action = kept(read(found["action"]))
    _refuse_nan(found["obs"], obs, at)
    _refuse_nan(found.get("next_obs", found["obs"]), next_obs, next_at)
    _refuse_nan(found["action"], action, at)
    if "reward" in found:
        reward = _as_rewards(found["reward"], kept(read(found["reward"])), at)
    else:
        reward = np.zeros(len(at), FLOAT32)
    extras = {column.name: kept(read(column)) for column in rows.extras}
    return {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs, **extras}


def _refuse_nan(column: Column, values: Nest, at: Array) -> None:
    for leaf in leaves(values):
        if leaf.dtype.kind == "f" and leaf.size and np.isnan(leaf.min()):
            row = column.first_row + at[np.isnan(leaf).nonzero()[0][0]]
            raise SchemaError(f"{column.name}: row {row} is NaN")


def _as_rewards(column: Column, values: Nest, at: Array) -> Array:
    rewards = cast(column.name, to_array(column.name, values), FLOAT32)
    if not (is_finite := np.isfinite(rewards)).all():
        row = column.first_row + at[(~is_finite).nonzero()[0][0]]
        raise SchemaError(f"{column.name}: row {row} isn't finite")
    # The schema makes a scalar of one value, unless that axis is a team's.
    return rewards.reshape(-1, 1) if rewards.ndim > 2 and rewards.size == len(rewards) else rewards


def _count_leaks(steps: dict[str, Any], tally: Tally) -> None:
    """Counts the timeouts whose `next_obs` is the next episode's first observation."""
    timeouts = np.flatnonzero((steps["truncated"] & ~steps["terminated"])[:-1])
    # An observation that stays as it was, as in a bandit, shows no reset.
    moves = (map_leaves(lambda leaf: leaf[timeouts], steps[key]) for key in ("obs", "next_obs"))
    timeouts = timeouts[~equal_rows(*moves)]
    finals = map_leaves(lambda leaf: leaf[timeouts], steps["next_obs"])
    firsts = map_leaves(lambda leaf: leaf[timeouts + 1], steps["obs"])
    tally.timeouts += len(timeouts)
    tally.leaks += int(equal_rows(finals, firsts).sum())
