"""Columns of pictures that are decoded or resized as they are read. Pillow does both."""

import io
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import SchemaError, needs
from relive.io.columns import Column
from relive.io.rows import Dataset, Rows

PIECE_BYTES = 4 << 20  # of pictures at their full size
MOST_CHANNELS = 4


def with_resized_pictures(dataset: Dataset) -> Dataset:
    """Carries out `image_size=`."""
    return replace(dataset, parts=lambda: map(_resized_rows, dataset.parts()))


def _resized_rows(rows: Rows) -> Rows:
    if (size := rows.columns.options.image_size) is None:
        return rows
    observed = {role: rows.found[role] for role in ("obs", "next_obs") if role in rows.found}
    found = [leaf for c in (*observed.values(), *rows.extras) for leaf in leaves(c.values)]
    if not any(_height_axis(leaf) for leaf in found):
        shapes = ", ".join(f"{leaf.dtype} {leaf.shape[1:]}" for leaf in found[:8])
        raise SchemaError(f"image_size: the observation has no picture, only {shapes}")

    def of(column: Column) -> Column:
        return replace(column, values=resized(column.values, size))

    observed = {role: of(column) for role, column in observed.items()}
    return replace(rows, found=rows.found | observed, extras=list(map(of, rows.extras)))


def resized(nest: Nest, size: tuple[int, int]) -> Nest:
    def of(leaf: Any) -> Any:
        axis = _height_axis(leaf)
        return Resized(leaf, axis, size) if axis and leaf.shape[axis:][:2] != size else leaf

    return map_leaves(of, nest)


def has_pictures(nest: Nest) -> bool:
    return any(map(_height_axis, leaves(nest)))


def _height_axis(column: Any) -> int | None:
    """Finds a picture's height, which its width follows: -3 if channels come last, or else -2.

    Only unsigned integers can be gray or have many channels, since a matrix of features isn't a
    picture.
    """
    shape, kind = column.shape[1:], column.dtype.kind
    if len(shape) < 2 or kind not in "buif":
        return None
    most = math.inf if kind == "u" else MOST_CHANNELS
    if len(shape) > 2 and shape[-1] <= most and min(shape[-3:-1]) > max(shape[-1], MOST_CHANNELS):
        return -3
    has_channels = len(shape) > 2 and shape[-3] <= most
    return -2 if min(shape[-2:]) > MOST_CHANNELS and (has_channels or kind == "u") else None


class Resized:
    """Another column's pictures, at a new size."""

    def __init__(self, column: Any, axis: int, size: tuple[int, int]) -> None:
        self._column, self._size, self.dtype = column, size, column.dtype
        self._channels = column.shape[axis:][2:]  # empty unless they come last
        self._old_size = column.shape[axis:][:2]
        self.shape = (*column.shape[:axis], *size, *self._channels)
        # A blend of two depths, or of two objects' labels, would be neither.
        has_colors = self.dtype.kind == "f" and math.prod(self._channels or self.shape[1:-2]) > 1
        self._blends = self.dtype == np.uint8 or has_colors

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        result = np.empty((stop - start, *self.shape[1:]), self.dtype)
        pictures = result.reshape(-1, *self._size, *self._channels)
        for at, picture in enumerate(self._originals(start, stop)):
            pictures[at] = self._blended(picture) if self._blends else self._nearest(picture)
        return result

    def _originals(self, start: int, stop: int) -> Iterator[Array]:
        count = PIECE_BYTES // (math.prod(self._column.shape[1:]) * self.dtype.itemsize) + 1
        for first in range(start, stop, count):
            piece = np.asarray(self._column[first : min(first + count, stop)])
            yield from piece.reshape(-1, *self._old_size, *self._channels)

    def _blended(self, picture: Array) -> Array:
        if picture.ndim == 3 and (self.dtype != np.uint8 or self._channels != (3,)):
            return np.stack([self._blended(plane) for plane in np.moveaxis(picture, 2, 0)], 2)
        pillow = _pillow()
        image = pillow.fromarray(picture if self.dtype == np.uint8 else picture.astype(np.float32))
        return np.asarray(image.resize(self._size[::-1], pillow.Resampling.BILINEAR))

    def _nearest(self, picture: Array) -> Array:
        for axis, (old, new) in enumerate(zip(self._old_size, self._size, strict=True)):
            picture = picture.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
        return picture


class OpenCvJpegs:
    """A column whose rows are JPEG files, with any padding, as OpenCV would decode them."""

    dtype = np.dtype(np.uint8)

    def __init__(self, name: str, column: Any) -> None:
        self._name, self._column = name, column
        self.shape = (column.shape[0], *self._decoded(0).shape)

    def __getitem__(self, rows: slice) -> Array:
        return np.stack([self._decoded(row) for row in range(self.shape[0])[rows]])

    def _decoded(self, row: int) -> Array:
        # Without the padding, a picture that was cut short can't pass for a whole one.
        encoded = self._column[row : row + 1].tobytes().rstrip(b"\0")
        try:
            picture = np.asarray(_pillow().open(io.BytesIO(encoded), formats=["JPEG"]))
        except OSError as error:
            raise ValueError(f"{self._name}: row {row} is a damaged JPEG, or none") from error
        return picture[..., ::-1] if picture.ndim == 3 else picture  # OpenCV has blue first


def _pillow() -> Any:
    with needs("pillow", "video"):
        from PIL import Image
    return Image
