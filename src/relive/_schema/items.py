"""Checks users' values for fields of varying size. One step's value of such a field is an item."""

import math
import reprlib
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from relive._kernel import MAX_ITEM_BYTES
from relive._util.casting import INT64, UINT8, Array, to_array, to_dtype, to_ids
from relive.errors import SchemaError
from relive.ragged import Ragged, offsets_of

TEXT = np.dtype(object)


def is_text(value: Any, batched: bool) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "UOT" and value.size > 0 and isinstance(value.flat[0], str)
    if batched and isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, str)


def to_texts(name: str, value: Any, rows: tuple[int, ...]) -> Array:
    """A new array of `str` objects, of the shape `rows`."""
    texts = np.array(value, TEXT)
    if texts.shape != rows:
        wanted = f"{rows[0]} strings" if rows else "a string"
        raise SchemaError(f"{name}: expected {wanted}, got {reprlib.repr(value)}")
    for text in texts.flat:
        if not isinstance(text, str):
            raise SchemaError(f"{name}: expected a string, got {reprlib.repr(text)}")
        try:
            _check_size(name, len(text.encode()))
        except UnicodeEncodeError as error:
            raise SchemaError(
                f"{name}: expected valid Unicode, got a lone surrogate at index {error.start}"
            ) from None
    return texts


def to_ragged(
    name: str, value: Any, rows: tuple[int, ...], shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Ragged:
    """A checked copy. `shape` is that of one entry along the varying axis."""

    def entries(given: Any) -> Array:
        array = to_array(name, given)
        if array.shape == (0,):  # an empty list can't show the other axes
            return np.empty((0, *shape), dtype)
        if array.ndim == 0 or array.shape[1:] != shape:
            wanted = ", ".join(map(str, ("any", *shape)))
            raise SchemaError(f"{name}: expected shape ({wanted}), got {array.shape}")
        return to_dtype(name, given, array, dtype)

    count = math.prod(rows)
    if isinstance(value, Ragged):
        values = entries(value.values).copy()
        offsets = _checked_offsets(name, value.offsets, count, len(values))
    else:
        parts = list(map(entries, split_rows(name, value, count) if rows else [value]))
        values, offsets = np.concatenate(parts), offsets_of(list(map(len, parts)))
    _check_size(name, int(np.diff(offsets).max(initial=0)) * math.prod(shape) * dtype.itemsize)
    return Ragged(values, offsets, rows)


def split_rows(name: str, value: Any, count: int | None = None) -> list[Any]:
    """Each step's item, from a list of them, or from an array if they all have one length."""
    if (
        isinstance(value, str | Mapping)
        or not hasattr(value, "__len__")
        or getattr(value, "ndim", 1) == 0
    ):
        raise SchemaError(
            f"{name}: expected a list of arrays or a Ragged, got {reprlib.repr(value)}"
        )
    if count not in (None, len(value)):
        raise SchemaError(f"{name}: expected {count} rows, got {len(value)}")
    return list(value)


def by_key(value: Any, keys: Any) -> Any:
    """A graph, or any lists of dicts or graphs, as a dict. Anything else is returned as it is."""
    if hasattr(value, "_asdict"):  # a graph with no edges has None for them
        members = value._asdict()
        return {k: () if v is None else v for k, v in members.items() if v is not None or k in keys}
    if not isinstance(value, list | tuple):
        return value
    members = [by_key(member, keys) for member in value]
    for member in members:
        if not isinstance(member, Mapping) or set(member) != set(keys):
            return member  # for the schema to say what is wrong with it
    return {key: [member[key] for member in members] for key in keys}


def as_bytes(items: Ragged | Array) -> tuple[Array, Array, Array]:
    """Checked items as the kernel takes them: their bytes, and each one's start and size."""
    if isinstance(items, Ragged):
        unit = math.prod(items.values.shape[1:]) * items.values.itemsize
        data, offsets = items.values.reshape(-1).view(UINT8), items.offsets * unit
    else:
        encoded = [text.encode() for text in items.flat]
        data, offsets = np.frombuffer(b"".join(encoded), UINT8), offsets_of(list(map(len, encoded)))
    return data, offsets[:-1].astype(INT64), np.diff(offsets)


def decode_texts(data: Array, offsets: Array, rows: tuple[int, ...]) -> Array:
    raw, bounds, texts = data.tobytes(), offsets.tolist(), np.empty(len(offsets) - 1, TEXT)
    texts[:] = [raw[start:end].decode() for start, end in pairwise(bounds)]
    return texts.reshape(rows)


def _checked_offsets(name: str, given: Any, count: int, items: int) -> Array:
    offsets = to_ids(given, f"the offsets of {name}").copy()
    if offsets.shape != (count + 1,):
        raise SchemaError(
            f"{name}: expected {count + 1} offsets for {count} rows, got shape {offsets.shape}"
        )
    if offsets[0] != 0 or offsets[-1] != items or (offsets[1:] < offsets[:-1]).any():
        raise SchemaError(
            f"{name}: expected offsets that rise from 0 to {items}, the number of values, got "
            f"{reprlib.repr(offsets.tolist())}"
        )
    return offsets


def _check_size(name: str, size: int) -> None:
    if size > MAX_ITEM_BYTES:
        raise SchemaError(
            f"{name}: an item of {size:,} bytes is past the limit of {MAX_ITEM_BYTES:,}"
        )
