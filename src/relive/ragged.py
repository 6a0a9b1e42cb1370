"""Rows of varying length, and the operations on a batch's leaves that allow for them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from relive._util import arguments
from relive._util.casting import INT64, Array, equal_or_nan, is_tensor, to_array
from relive._util.pytrees import register_node


class Ragged:
    """Rows of varying length, end to end: row i is `values[offsets[i] : offsets[i + 1]]`.

    It is indexed as an array of rows would be. One row is an array, and any other selection is a
    `Ragged`. Its arrays may be NumPy's, torch's or JAX's, and it is a pytree for the last two.

    Attributes:
        values: `(items, ...)`.
        offsets: Integers that rise from 0 to the number of items, one more than there are rows.
        shape: How the rows are arranged, such as `(B,)`, or `(B, T)` for sequences.
    """

    __slots__ = ("offsets", "shape", "values")

    def __init__(self, values: Any, offsets: Any, shape: Sequence[int] | None = None) -> None:
        self.values: Any
        self.offsets: Any
        self.values, self.offsets = (
            np.asarray(array) if type(array) in (list, tuple) else array
            for array in (values, offsets)
        )
        self.shape = (max(len(offsets) - 1, 0),) if shape is None else tuple(shape)

    @property
    def lengths(self) -> Any:
        """The number of items in each row, in the rows' shape."""
        return (self.offsets[1:] - self.offsets[:-1]).reshape(self.shape)

    @property
    def row_index(self) -> Any:
        """Each item's row, counted as if the rows lay along one axis. Graph libraries' `batch`."""
        lengths, items = self.lengths.reshape(-1), len(self.values)
        if is_tensor(lengths):
            return _torch().repeat_interleave(lengths, output_size=items)
        if isinstance(lengths, np.ndarray):
            return np.arange(len(lengths), dtype=np.int64).repeat(lengths)
        jnp = lengths.__array_namespace__()
        return jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=items)

    def padded(self, length: int | None = None, fill: Any = 0) -> tuple[Any, Any]:
        """An array `(*shape, length, ...)`, and the mask `(*shape, length)` of its real items.

        `length` defaults to the longest row's. It is read from the device, so pad before `jit`.

        Raises:
            ValueError: A row is longer than `length`, or `fill` doesn't fit the dtype.
        """
        lengths = to_array("offsets", self.lengths)
        longest = int(lengths.max(initial=0))
        length = longest if length is None else arguments.integer("length", length, least=0)
        if longest > length:
            raise ValueError(f"a row has {longest:,} items, which is more than length={length:,}")
        mask, values = np.arange(length) < lengths[..., None], self.values
        shape = (*mask.shape, *values.shape[1:])
        if is_tensor(values):
            array = values.new_full(shape, fill)
        else:
            array = _library_of(values).full(shape, fill, values.dtype)
        if (
            "float" not in str(values.dtype)
            and math.prod(shape)
            and array.ravel()[0].item() != fill
        ):
            raise ValueError(f"fill must be a value that {values.dtype} can hold, got {fill!r}")
        if hasattr(array, "at"):
            return array.at[mask].set(values), _like(values, mask)
        array[mask := _like(values, mask)] = values
        return array, mask

    def reshape(self, shape: Sequence[int]) -> Ragged:
        """The same rows, arranged otherwise."""
        return Ragged(self.values, self.offsets, self.lengths.reshape(shape).shape)

    def __getitem__(self, index: Any) -> Any:
        offsets, rows = to_array("offsets", self.offsets), range(math.prod(self.shape))
        if type(index) is int and len(self.shape) == 1:
            return self.values[offsets[rows[index]] : offsets[rows[index] + 1]]
        chosen = np.arange(len(rows)).reshape(self.shape)[on_host(index)]
        if chosen.ndim == 0:
            return self.values[offsets[chosen] : offsets[chosen + 1]]
        starts = offsets[chosen.ravel()]
        lengths = offsets[chosen.ravel() + 1] - starts
        new = offsets_of(lengths)
        items = (starts - new[:-1]).repeat(lengths) + np.arange(new[-1])
        values = (
            self.values.take(items, 0) if type(self.values) is np.ndarray else self.values[items]
        )
        return Ragged(values, _like(self.offsets, new), chosen.shape)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self))) if self.shape else iter([self.values])

    def __eq__(self, other: object) -> bool:
        """Whether both have the same rows, in one dtype. NaN equals NaN."""
        if not isinstance(other, Ragged) or repr(self) != repr(other):
            return False
        return bool(
            (self.offsets == other.offsets).all() and equal_or_nan(self.values, other.values).all()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.offsets, self.shape)

    def __repr__(self) -> str:
        values = self.values
        shown = f"{values.dtype}{list(values.shape)}" if hasattr(values, "dtype") else repr(values)
        return f"Ragged({list(self.shape)} rows in {shown})"


register_node(
    Ragged,
    lambda ragged: ({"values": ragged.values, "offsets": ragged.offsets}, ragged.shape),
    lambda arrays, shape: Ragged(arrays["values"], arrays["offsets"], shape),
)


def offsets_of(lengths: Any) -> Array:
    offsets = np.zeros(len(lengths) + 1, INT64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def on_host(index: Any) -> Any:
    """An index for a NumPy array, which would take a tensor of one element for an integer."""
    if type(index) is tuple:
        return tuple(map(on_host, index))
    return index.numpy(force=True) if is_tensor(index) else index


# The rest take any leaf of a batch of NumPy arrays: numbers, text or a `Ragged`.


def concatenate(*leaves: Any) -> Any:
    if len(leaves) == 1:
        return leaves[0]
    if not isinstance(leaves[0], Ragged):
        return np.concatenate(leaves)
    lengths = np.concatenate([leaf.lengths for leaf in leaves])
    values = np.concatenate([leaf.values for leaf in leaves])
    return Ragged(values, offsets_of(lengths.ravel()), lengths.shape)


def take_rows(leaf: Any, rows: Array) -> Any:
    return leaf[rows] if isinstance(leaf, Ragged) else leaf.take(rows, 0)


def spread(leaf: Any, mask: Array) -> Any:
    """Puts the rows, in order, where the mask is set. The others are zeros, "" or empty."""
    if isinstance(leaf, Ragged):
        return Ragged(
            leaf.values, offsets_of(spread(leaf.lengths.ravel(), mask).ravel()), mask.shape
        )
    shape = mask.shape + leaf.shape[1:]
    rows = np.full(shape, "", object) if leaf.dtype == object else np.zeros(shape, leaf.dtype)
    rows[mask] = leaf
    return rows


def replace_rows(target: Ragged, rows: Array, source: Ragged) -> None:
    """In place. The rows are counted as if they lay along one axis."""
    order = np.arange(math.prod(target.shape))
    order[rows] = len(order) + np.arange(len(rows))
    result = concatenate(target.reshape([-1]), source)[order]
    target.values, target.offsets = result.values, result.offsets


def _library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else array.__array_namespace__()


def _like(model: Any, array: Array) -> Any:
    """A NumPy array in the library, and on the device, of `model`."""
    if is_tensor(model):
        return _torch().as_tensor(array, device=model.device)
    return _library_of(model).asarray(array)


def _torch() -> Any:
    import torch

    return torch
