"""Reads a vector env's info, where each key has a row for every env and a mask of who gave it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relive import SchemaError
from relive._util.casting import Array
from relive._util.nests import Path, format_path
from relive.integrations.gymnasium.copies import Copier
from relive.integrations.gymnasium.recording import from_info
from relive.integrations.gymnasium.rows import as_mask


def read_columns(
    copy: Copier, info: Mapping[str, Any], keys: tuple[str, ...], needed: Array
) -> dict[str, Any]:
    """Copies of the values for these keys, which the `needed` envs must have given."""
    return {key: _column(copy, (key,), from_info(info, key), info, needed) for key in keys}


def _column(copy: Copier, path: Path, values: Any, parent: Mapping[str, Any], needed: Array) -> Any:
    if (missing := needed & ~_given(parent, path[-1], needed)).any():
        raise SchemaError(f"{format_path(path)}: missing from the info of env {missing.argmax()}")
    if isinstance(values, Mapping):
        masks = {f"_{key}" for key in values.keys()}  # noqa: SIM118 (a TensorDict iterates rows)
        return {
            key: _column(copy, (*path, key), child, values, needed)
            for key, child in values.items()
            # An env that has just been reset may add keys of its own.
            if key not in masks and (needed & _given(values, key, needed)).any()
        }
    if type(values) is np.ndarray:
        if values.dtype != object:
            return values.copy()
        # Gymnasium falls back on objects for lists, tensors and NumPy's bool scalars.
        stand_in = values[needed.argmax()]
        values = [v if need else stand_in for v, need in zip(values, needed, strict=True)]
    return copy.of_array(path, values)


def _given(info: Mapping[str, Any], key: str | int, default: Array) -> Array:
    return as_mask(f"_{key}", info.get(f"_{key}", default))


def merge(copy: Copier, mask: Array, chosen: Any, others: Any, path: Path = ()) -> Any:
    """Columns with the rows of `chosen` where `mask` is set, and those of `others` elsewhere."""
    one, other = _describe(chosen), _describe(others)
    if one != other:
        raise SchemaError(f"{format_path(path)}: one env's info has {one}, and another's {other}")
    if isinstance(chosen, dict):
        return {key: merge(copy, mask, chosen[key], others[key], (*path, key)) for key in chosen}
    if chosen.dtype == others.dtype:
        return np.where(mask, chosen.T, others.T).T
    # np.where would round integers to the other side's floats.
    return copy.of_array(
        path, [a if m else b for m, a, b in zip(mask, chosen, others, strict=True)]
    )


def _describe(column: Any) -> str:
    if isinstance(column, dict):
        return f"the keys {sorted(column, key=str)}"
    return f"the shape {column.shape[1:]}"
