"""One array of a step, and how users' values are matched with a nest of them."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from relive._schema.items import TEXT, by_key, to_ragged, to_texts
from relive._util.casting import (
    Array,
    same_but_for_unit_axes,
    to_array,
    to_dtype,
)
from relive._util.nests import Nest, Path, format_path, leaves, map_leaves, spellings_of
from relive.errors import SchemaError
from relive.ragged import Ragged


@dataclass(frozen=True)
class Field:
    """One array of a step.

    A `ragged` one has an axis of varying length in front of `shape`, and an `nbytes` of 0. Text is
    ragged too, with the dtype `object`.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # For each key of the path that is a position in a namedtuple, its name there.
    _names: tuple[str | None, ...] = dataclasses.field(default=(), compare=False)
    ragged: bool = False

    @property
    def name(self) -> str:
        return format_path(self.path)

    @property
    def nbytes(self) -> int:
        return 0 if self.ragged else math.prod(self.shape) * self.dtype.itemsize

    @property
    def takes_one_number(self) -> bool:
        """Whether one number may serve all the rows of an add or an update: in a scalar extra."""
        is_extra = self.path[0] not in (
            "obs",
            "action",
            "reward",
            "next_obs",
            "terminated",
            "truncated",
        )
        return is_extra and not self.shape and not self.ragged

    def convert(self, value: Any, rows: tuple[int, ...]) -> Any:
        """Returns `value` as a contiguous array of this dtype, with the shape `rows + shape`.

        For a ragged field it is a `Ragged` of those rows, or an array of strings.
        """
        name = self.name
        if self.ragged:
            if self.dtype == TEXT:
                return to_texts(name, value, rows)
            return to_ragged(name, value, rows, self.shape, self.dtype)
        array = to_regular_array(self.path, value)
        if rows and not array.ndim and self.takes_one_number:
            return np.full(rows, to_dtype(name, value, array, self.dtype).reshape(()))
        self.check_shape(array.shape, rows)
        return to_dtype(name, value, array, self.dtype).reshape(rows + self.shape)

    def check_shape(self, shape: tuple[int, ...], rows: tuple[int, ...]) -> None:
        expected = rows + self.shape
        if shape != expected and (self.shape or not same_but_for_unit_axes(shape, expected)):
            axis = len(rows)
            others_fit = shape[:axis] + shape[axis + 1 :] == rows + self.shape[1:]
            hint = (
                _ragged_hint(self.path) if self.shape and others_fit and len(shape) > axis else ""
            )
            raise SchemaError(f"{self.name}: expected shape {expected}, got {shape}{hint}")

    def __repr__(self) -> str:
        if self.ragged:
            sizes = ", ".join(map(str, ("*", *self.shape)))
            return "text" if self.dtype == TEXT else f"{self.dtype}[{sizes}]"
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]" if self.shape else str(self.dtype)


def unit_bytes(field: Field) -> int:
    """The bytes of one entry along a ragged field's varying axis."""
    return 1 if field.dtype == TEXT else math.prod(field.shape) * field.dtype.itemsize


def match_fields(fields: Nest, value: Any, path: Path = ()) -> Iterator[tuple[Field, Any]]:
    """Yields each field of a nest with its part of `value`, which must be nested alike."""
    if isinstance(fields, Field):
        yield fields, value
        return
    if isinstance(fields, dict):
        if not isinstance(value, Mapping) and all(field.ragged for field in leaves(fields)):
            value = by_key(value, fields)
        if not isinstance(value, Mapping):
            raise SchemaError(
                f"{format_path(path)}: expected a dict with the keys {list(fields)}, "
                f"got {type(value).__name__}"
            )
        given = list(value.keys())
        if unknown := [key for key in given if key not in fields]:
            name = format_path((*path, unknown[0]))
            raise SchemaError(f"{name}: unknown field, expected {list(fields)}")
        if missing := [key for key in fields if key not in given]:
            name = format_path((*path, missing[0]))
            hint = "" if path else ". An extra must be given, or attached, for every step"
            raise SchemaError(f"{name}: missing field, got only {given}{hint}")
    elif not isinstance(value, tuple) or len(value) != len(fields):
        raise SchemaError(
            f"{format_path(path)}: expected a tuple of {len(fields)}, got {reprlib.repr(value)}"
        )
    else:
        value = _in_order(fields, value, path)
    for key in fields if isinstance(fields, dict) else range(len(fields)):
        yield from match_fields(fields[key], value[key], (*path, key))


def with_names(fields: tuple[Nest, ...], depth: int, names: Sequence[str] | None) -> Nest:
    """Notes in the fields of a tuple, whose path has `depth` keys, that it is a namedtuple."""

    def named(name: str, field: Field) -> Field:
        known = list(field._names or [None] * len(field.path))
        known[depth] = name
        return replace(field, _names=tuple(known))

    if names is None:
        return fields
    pairs = zip(names, fields, strict=True)
    return tuple(map_leaves(partial(named, name), child) for name, child in pairs)


def names_of(fields: tuple[Nest, ...], depth: int) -> tuple[str | None, ...]:
    """What `with_names` has noted: a name, or None, for each member."""
    first_leaves = (next(leaves(child), None) for child in fields)
    return tuple(leaf._names[depth] if leaf and leaf._names else None for leaf in first_leaves)


def _in_order(fields: tuple[Nest, ...], value: Any, path: Path) -> Any:
    """A namedtuple's members go by their names, if the schema was made from one that had those."""
    given = getattr(value, "_fields", ())
    names = names_of(fields, len(path)) if given else ()
    if not any(name in given and name != given[at] for at, name in enumerate(names)):
        return value
    if set(names) != set(given):
        raise SchemaError(f"{format_path(path)}: expected a namedtuple of {names}, got {given}")
    return tuple(value[given.index(name)] for name in names)


def first_difference(one: Nest, other: Nest) -> tuple[str, str, str] | None:
    """The name of a field that two nests don't have alike, and what each has there."""
    mine, theirs = ({field.name: field for field in leaves(nest)} for nest in (one, other))
    for name in mine | theirs:
        if mine.get(name) != theirs.get(name):
            return name, str(mine.get(name, "nothing")), str(theirs.get(name, "nothing"))
    their_tuple_names = {name for field in theirs.values() for name in field._names}
    for name, field in mine.items():
        pairs = zip(field._names, theirs[name]._names, strict=False)
        if any(a and b and a != b and a in their_tuple_names for a, b in pairs):
            return name, "a namedtuple", "one with its names in a different order"
    return None if one == other else ("the nesting", str(one), str(other))


def convert_step(
    fields: Nest, step: Mapping[str, Any], rows: tuple[int, ...]
) -> dict[Field, Array]:
    """Checks the values of a write, and returns the array of each field."""
    return {field: field.convert(value, rows) for field, value in match_fields(fields, step)}


def to_regular_array(path: Path, value: Any) -> Array:
    try:
        return to_array(format_path(path), value)
    except SchemaError as error:
        if isinstance(value, list | Ragged) and "inhomogeneous" in str(error):
            raise SchemaError(f"{error}{_ragged_hint(path)}") from None
        raise


def _ragged_hint(path: Path) -> str:
    if path[0] in ("reward", "terminated", "truncated"):
        return ""
    name = spellings_of(("obs", *path[1:]) if path[0] == "next_obs" else path)[0]
    return f". If its length is meant to vary, build the buffer with ragged=[{name!r}]"
