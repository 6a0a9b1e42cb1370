"""Copies what envs and policies hand over, exactly, since they reuse their arrays."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from relive._kernel import copy_array
from relive._util.casting import Array, natural_dtype, to_array, to_dtype
from relive._util.nests import Path, format_path, leaves, map_leaves
from relive.integrations import Recordable
from relive.integrations._internal import is_text, match_fields, to_texts

FITS_FLOAT32 = 2**24  # float32 holds every integer up to here


class Copier:
    """Makes NumPy copies that the buffer takes as it would have taken the originals."""

    def __init__(self, buffer: Recordable, rows: tuple[int, ...]) -> None:
        self._buffer, self._rows = buffer, rows
        self._dtypes: dict[Path, np.dtype[Any]] = {}

    def of_space(self, fields: Any, value: Any) -> Any:
        """A copy of an observation or action. `fields` is the nest that its space gives."""
        if type(fields) is dict:
            if type(value) is not dict and not isinstance(value, Mapping):  # graphs, or sequences
                return self._of_items(fields, value)
            return {key: self.of_space(child, value[key]) for key, child in fields.items()}
        if type(fields) is tuple:
            return tuple(self.of_space(*pair) for pair in zip(fields, value, strict=True))
        if fields.ragged:
            is_one_string = type(value) is str and not self._rows
            return value if is_one_string else fields.convert(value, self._rows)
        if type(value) is np.ndarray:
            if fields.dtype.kind != "f" or value.dtype.kind == "f":
                return value.copy()
        elif fields.dtype.kind != "f" and isinstance(value, (int, np.integer)):
            return value
        elif (copy := copy_array(value)) is not None and (
            fields.dtype.kind != "f" or copy.dtype.kind == "f"
        ):
            return copy
        return self.of_array(fields.path, value, fields.dtype)

    def _of_items(self, fields: dict[Any, Any], value: Any) -> Any:
        parts = dict(match_fields(fields, value, _path_of(fields)))
        return map_leaves(lambda field: self.of_space(field, parts[field]), fields)

    def of_array(self, path: Path, value: Any, declared: np.dtype[Any] | None = None) -> Array:
        """A copy of one field's value, whose space may have `declared` a dtype."""
        if is_text(value, batched=True):
            return to_texts(format_path(path), value, self._rows)
        dtype = self._settled_dtype(path)
        if dtype is not None and dtype.char in "fd" and _surely_fits(value):
            return np.array(value, dtype)
        name = format_path(path)
        array = to_array(name, value)
        if dtype is None:
            dtype = array.dtype
            # Otherwise a first action of `[0]` would settle a field of floats as integers.
            is_open = dtype.kind != "f" or natural_dtype(value, array) != dtype
            if is_open and declared is not None and declared.kind == "f":
                dtype = declared
        result = to_dtype(name, value, array, dtype)
        return result.copy() if result is array else result

    def _settled_dtype(self, path: Path) -> np.dtype[Any] | None:
        if not self._dtypes and (schema := self._buffer.schema) is not None:
            self._dtypes = {field.path: field.dtype for field in leaves(schema.fields)}
        return self._dtypes.get(path)


def _path_of(nest: Any) -> Path:
    """The path of a nest of fields, worked out from the path of its first leaf."""
    depth = 0
    while type(nest) in (dict, tuple):
        nest, depth = next(iter(nest.values() if type(nest) is dict else nest)), depth + 1
    return tuple(nest.path[: len(nest.path) - depth])


def _surely_fits(value: Any) -> bool:
    """A quick test that float32 holds `value`. A checked cast costs as much as a whole add."""
    if type(value) is np.ndarray and value.dtype.kind in "biu":
        if value.itemsize <= 2:
            return True
        value = value.ravel().tolist() if value.size <= 32 else None
    if type(value) is not list:
        return False
    return all(type(x) in (float, int) and -FITS_FLOAT32 <= x <= FITS_FLOAT32 for x in value)


def snapshot(nest: Any) -> Any:
    """A copy in the same containers and on the same device, for the buffer to convert."""
    return map_nest(_snapshot, nest)


def _snapshot(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, list):
        return [snapshot(item) for item in value]
    return value.detach().clone() if hasattr(value, "detach") else deepcopy(value)


def map_nest(function: Callable[[Any], Any], nest: Any) -> Any:
    """Maps the leaves of a user's nest, which may have any kind of mapping, and namedtuples."""
    if isinstance(nest, Mapping):
        return {key: map_nest(function, child) for key, child in nest.items()}
    if isinstance(nest, tuple):
        return getattr(nest, "_make", tuple)(map_nest(function, child) for child in nest)
    return function(nest)
