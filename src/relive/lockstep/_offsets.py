"""Reads `offsets=`: the steps and observations at fixed distances from each row's."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from relive.errors import SchemaError
from relive.lockstep._arrays import Arrays, Tensor, along_rows
from relive.lockstep._links import Rows, rows_at, walk
from relive.lockstep._spec import Spec
from relive.lockstep._state import State
from relive.views.plans import is_from_last_step
from relive.views.wanted import Offsets, Wanted, check_keys, offset_pairs

MAX_DISTANCE = 1024  # each step of the way is an operation

Read: TypeAlias = Callable[[int, Tensor], Tensor]  # a column's values in some slots


class Shift(NamedTuple):
    """One key of `offsets=`, or its twin under `next_obs`."""

    key: str
    field: str
    values: tuple[int, ...]
    columns: tuple[int, ...]  # the key's columns, except any that a longer key names


def read_offsets(spec: Spec, offsets: Offsets | None, has_gamma: bool) -> tuple[Shift, ...]:
    """Checks `offsets=` as a `Buffer` does, and finds each key's columns."""
    if offsets is None or not (pairs := offset_pairs(offsets)):
        return ()
    check_keys(Wanted(None, pairs, has_gamma))
    if "is_pad" in spec.fields:
        raise SchemaError("is_pad: with offsets, batches have this key. Rename the extra")
    for key, values in pairs:
        if key not in spec.paths:
            raise ValueError(f"offsets: {key!r} is not one of {', '.join(spec.paths)}")
        if max(max(values), -min(values)) > MAX_DISTANCE:
            raise ValueError(f"offsets: {key!r} reaches past a lockstep buffer's {MAX_DISTANCE:,}")
    named = [(key, tuple(values)) for key, values in pairs]
    if has_gamma:
        named += [(f"next_{key}", some) for key, some in named if spec.paths[key][0][0] == "obs"]
    shifts = []
    for key, values in named:
        path, columns = spec.paths[key]
        for other, _ in named:
            other_path, other_columns = spec.paths[other]
            if other != key and other_path == path:
                raise ValueError(f"offsets: {key!r} names what another key does")
            if len(other_path) > len(path):
                columns = tuple([column for column in columns if column not in other_columns])
        shifts.append(Shift(key, str(path[0]), values, columns))
    return tuple(shifts)


class _Neighbours(NamedTuple):
    """The steps around each row's, along a last axis on which the row's own is at `center`."""

    exists: Tensor
    slots: Tensor  # clamped to the episode
    center: int


def shifted(
    xp: Arrays,
    spec: Spec,
    state: State,
    shifts: tuple[Shift, ...],
    ends: tuple[Rows, Rows],
    read: Read,
) -> tuple[dict[int, Tensor], dict[str, Tensor]]:
    """The values of each shifted column, and each key's mask.

    `ends` has the first and the last step of each row's window.
    """
    values, masks = {}, {}
    for from_last in (False, True):
        some = [shift for shift in shifts if is_from_last_step(shift.field) == from_last]
        if not some:
            continue
        near = _neighbours(xp, spec, state, ends[from_last], [o for s in some for o in s.values])
        for shift in some:
            # An episode has one more observation than steps: the last step's `next_obs`, or for
            # `next_obs` the first step's `obs`. That lies on this side of the row.
            side = {"obs": 1, "next_obs": -1}.get(shift.field, 0)
            nearer = [offset - side if offset * side > 0 else offset for offset in shift.values]
            masks[shift.key] = ~_at(xp, near.exists, near.center, nearer)
            slots = _at(xp, near.slots, near.center, list(shift.values))
            for column in shift.columns:
                values[column] = read(column, slots)
            if any([offset * side > 0 for offset in shift.values]):  # noqa: C419 (for dynamo)
                beyond = [offset if offset * side > 0 else 0 for offset in shift.values]
                is_inside = _at(xp, near.exists, near.center, beyond)
                for column in shift.columns:
                    other = read(spec.other_side[column], slots)
                    values[column] = xp.select(along_rows(is_inside, other), values[column], other)
    return values, masks


def _neighbours(
    xp: Arrays, spec: Spec, state: State, rows: Rows, offsets: list[int]
) -> _Neighbours:
    before, after, lib = max(0, -min(offsets)), max(0, max(offsets)), xp.lib
    ages = walk(xp, spec, state, rows.ages, before, after, cross_episodes=False)
    exists, own = ages >= 0, rows.ages[..., None]
    oldest = lib.amax(ages, -1)[..., None]
    newest = lib.amin(lib.where(exists, ages, own), -1)[..., None]
    edges = lib.where(xp.arange(before + 1 + after) < before, oldest, newest)
    return _Neighbours(
        exists, rows_at(xp, spec, state, lib.where(exists, ages, edges)).slots, before
    )


def _at(xp: Arrays, array: Tensor, center: int, offsets: list[int]) -> Tensor:
    """The entries at these offsets, by slices: an index list would go to the device each call."""
    first = center + offsets[0]
    if offsets == list(range(offsets[0], offsets[0] + len(offsets))):
        return array[..., first : first + len(offsets)]
    return xp.lib.stack([array[..., center + offset] for offset in offsets], -1)
