"""Columns that are read a slice at a time. Each has a `shape` and a `dtype`, as HDF5's have."""

import math
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib import format as npy

from relive._util.casting import Array
from relive._util.nests import Nest, map_leaves

ReadNext = Callable[[int], Array]  # reads the next rows: about the count given, and at least one


class Streamed:
    """Gives slices of a column that can only be read in order. To go back, it starts again."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], begin: Callable[[], ReadNext]
    ) -> None:
        self.shape, self.dtype, self._begin = shape, dtype, begin
        self._read_next: ReadNext | None = None
        self._held, self._end = np.empty(0), 0  # the rows read last, and the next row's number

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if self._read_next is None or start < self._end - len(self._held):
            self._read_next, self._end = self._begin(), 0
            self._held = np.empty((0, *self.shape[1:]), self.dtype)
        pieces = [self._held[max(start - self._end + len(self._held), 0) :]]
        while self._end < stop:
            piece = self._read_next((start if self._end < start else stop) - self._end)
            pieces.append(piece[max(start - self._end, 0) :])
            self._end += len(piece)
        pieces = [piece for piece in pieces if len(piece)] or pieces
        self._held = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return self._held[: stop - start]


class Window:
    """Consecutive rows of another column."""

    def __init__(self, column: Any, start: int, stop: int | None) -> None:
        self._column, self._rows = column, range(column.shape[0])[start:stop]
        self.shape, self.dtype = (len(self._rows), *column.shape[1:]), column.dtype

    def __getitem__(self, rows: slice) -> Any:
        chosen = self._rows[rows]
        return self._column[chosen.start : chosen.stop]


def window(nest: Nest, start: int, stop: int | None = None) -> Nest:
    return map_leaves(lambda column: Window(column, start, stop), nest)


class Texts:
    """A text for each row of another column."""

    def __init__(self, column: Any, text_of: Callable[[Any], str]) -> None:
        self._column, self._text_of = column, text_of
        self.shape, self.dtype = column.shape[:1], np.dtype(object)

    def __getitem__(self, rows: slice) -> Array:
        return np.array([self._text_of(row) for row in np.ravel(self._column[rows])], self.dtype)


def is_encoded_text(column: Any) -> bool:
    """Tells whether a column holds strings that are read as bytes, as all of HDF5's are."""
    dtype = getattr(column, "dtype", None)
    if not isinstance(dtype, np.dtype) or not column.shape or column.shape[1:] not in ((), (1,)):
        return False
    details: dict[str, Any] = dict(dtype.metadata or {})
    return dtype.kind == "S" or details.get("vlen") in (str, bytes)


def decode(name: str, text: bytes | str) -> str:
    try:
        return text if isinstance(text, str) else text.decode()
    except UnicodeError:
        raise ValueError(f"{name}: {text[:60]!r} isn't text in UTF-8") from None


def npy_member(archive: zipfile.ZipFile, name: str) -> Any:
    """Opens an array of an .npz file. An array of pickled objects raises only when it is read."""

    def open_past_header() -> tuple[Any, Any]:
        member = archive.open(name)
        is_first_version = npy.read_magic(member) == (1, 0)
        read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        return member, read(member)

    shape, is_transposed, dtype = open_past_header()[1]
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if not dtype.hasobject and (is_transposed or not shape or not row_bytes):
        return npy.read_array(archive.open(name), allow_pickle=False)

    def begin() -> ReadNext:
        if dtype.hasobject:
            raise ValueError(
                f"{name.removesuffix('.npy')}: these are pickled objects, which relive never "
                "loads. If you trust the file, load it yourself and pass a dict of arrays"
            )
        member = open_past_header()[0]

        def read_next(count: int) -> Array:
            if len(data := member.read(count * row_bytes)) < count * row_bytes:
                raise EOFError(f"{name} is cut short")
            return np.frombuffer(data, dtype).reshape(count, *shape[1:])

        return read_next

    return Streamed(shape, dtype, begin)
