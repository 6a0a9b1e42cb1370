"""Turns DI-engine's steps, which are dicts, into a column for each key, and back."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, TypeAlias

import numpy as np
import torch

import relive
from relive._util.casting import Array
from relive._util.nests import map_leaves

Step: TypeAlias = dict[str, Any]
Episode: TypeAlias = list[Step]
Columns: TypeAlias = dict[str, Any]  # nested arrays, with a row for each step

# What a column's rows are given back as: a torch dtype, "numpy", "python" or a dict of kinds.
Kind: TypeAlias = Any

_PYTHON_TYPES = {"?": bool, "l": int, "q": int, "d": float}
_DTYPE = attrgetter("dtype")


@dataclass(frozen=True)
class Form:
    """A buffer's columns, as its first step settles them.

    Attributes:
        kinds: The kind of each key that has a column.
        blank: One row of zeros in those columns.
        is_paired: Whether `obs` and `next_obs` are alike, and so can go into relive's own fields.
    """

    kinds: dict[str, Kind]
    blank: Columns
    is_paired: bool

    @classmethod
    def of(cls, step: Step) -> "Form":
        kinds, blank = _kinds_and_blanks(step)
        outlines = map_leaves(lambda row: [row.shape, str(row.dtype)], blank)
        return cls(kinds, blank, "obs" in blank and outlines["obs"] == outlines.get("next_obs"))


def _kinds_and_blanks(step: Step) -> tuple[dict[str, Kind], Columns]:
    found = {
        key: pair
        for key, value in step.items()
        if type(key) is str and (pair := _kind_and_blank(value))
    }
    return {k: kind for k, (kind, _) in found.items()}, {k: row for k, (_, row) in found.items()}


def _kind_and_blank(value: Any) -> tuple[Kind, Any] | None:
    if type(value) is dict:
        kinds, blank = _kinds_and_blanks(value)
        return (kinds, blank) if value and len(kinds) == len(value) else None
    if type(value) is torch.Tensor:
        if value.layout is not torch.strided or value.is_complex():
            return None
        return value.dtype, torch.zeros((1, *value.shape), dtype=value.dtype, device="cpu")
    if type(value) in (bool, int, float):
        return "python", np.zeros(1, np.int64 if type(value) is int else type(value))
    if isinstance(value, np.generic) or (type(value) is np.ndarray and value.ndim):
        is_number = value.dtype.kind in "biuf" and value.itemsize <= 8
        return ("numpy", np.zeros((1, *value.shape), value.dtype)) if is_number else None
    return None


def stack(
    steps: Sequence[Step], kinds: dict[str, Kind], blank: Columns
) -> tuple[Columns, frozenset[str]]:
    """Builds the columns. Also returns the keys whose values don't fit, which get zeros."""
    columns = {key: _stack(steps, key, kind, blank[key]) for key, kind in kinds.items()}
    unfit = frozenset(key for key, column in columns.items() if column is None)
    return columns | {key: _zeros(blank[key], len(steps)) for key in unfit}, unfit


def _stack(steps: Sequence[Step], key: str, kind: Kind, blank: Any) -> Any:
    try:
        values = list(map(itemgetter(key), steps))
    except KeyError:
        return None
    types = set(map(type, values))
    if type(kind) is dict:
        if types != {dict} or set(map(len, values)) != {len(kind)}:
            return None
        columns, unfit = stack(values, kind, blank)
        return None if unfit else columns
    if kind == "python":
        if types != {_PYTHON_TYPES.get(blank.dtype.char)} or blank.ndim > 1:
            return None
        try:
            return np.array(values, blank.dtype)
        except OverflowError:
            return None
    if kind == "numpy":
        usual, dtype = np.ndarray if blank.ndim > 1 else blank.dtype.type, blank.dtype
    else:
        usual, dtype = torch.Tensor, kind
    if types != {usual} or set(map(_DTYPE, values)) != {dtype}:
        return None
    try:
        column = np.array(values) if kind == "numpy" else torch.stack(values)
    except (RuntimeError, ValueError) as error:
        raise relive.SchemaError(
            f"{key}: expected the same form in every step ({error})"
        ) from error
    # In a column of scalars, relive would accept values of shape (1,), and drop that axis.
    return None if blank.ndim == 1 < column.ndim else column


def _zeros(blank: Any, rows: int) -> Any:
    return map_leaves(lambda row: row[[0] * rows], blank)


def unstack(kind: Kind, column: Any, rows: int) -> list[Any]:
    if type(kind) is dict:
        children = [unstack(child, column[key], rows) for key, child in kind.items()]
        values = zip(*children, strict=True) if children else [()] * rows
        return [dict(zip(kind, row, strict=True)) for row in values]
    if kind == "python":
        return list(column.tolist())
    if kind == "numpy":
        return list(column)
    # Not views of one tensor: a pickle or a deep copy of a view takes all its memory along.
    arrays = column if column.ndim > 1 else [column[row, ...] for row in range(rows)]
    tensors = list(map(torch.from_numpy, arrays))
    return tensors if not rows or tensors[0].dtype == kind else [t.to(kind) for t in tensors]


def add_columns(buffer: relive.Buffer, columns: Columns, is_last: Array, is_paired: bool) -> None:
    # Only the observations have a meaning to relive here: it stores large ones once.
    rest = dict(columns)
    obs, next_obs = (rest.pop("obs"), rest.pop("next_obs")) if is_paired else ((), ())
    zeros = np.zeros(len(is_last), np.float32)
    buffer.extend(obs, (), zeros, next_obs, zeros != 0, is_last, rest=rest)


def columns_of(batch: relive.Batch) -> Columns:
    paired = {} if type(batch.obs) is tuple else {"obs": batch.obs, "next_obs": batch.next_obs}
    return {**paired, **batch["rest"]}


def copy_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.detach() if value.requires_grad else value).clone()
    if type(value) in (bool, int, float, str):
        return value
    if type(value) is dict:
        return {key: copy_of(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_of, value))
    return copy.deepcopy(value)
