"""The array operations that the algorithm is written in. torch and JAX each implement them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from relive._util.casting import Array

Tensor: TypeAlias = Any  # a torch tensor or a JAX array
DType: TypeAlias = Any  # of the same library
Reduction: TypeAlias = Literal["sum", "amax"]
Outline: TypeAlias = tuple[tuple[int, ...], np.dtype[Any]]  # an array's shape and dtype
Run: TypeAlias = tuple[int, Array, Array]  # which array, some of its rows, and their values


class Arrays(Protocol):
    @property
    def lib(self) -> Any:
        """`torch` or `jax.numpy`, for the functions and dtypes that both spell alike."""

    @property
    def integer(self) -> DType:
        """The dtype of ids and counts: int64, unless JAX is without it."""

    @property
    def copies_what_it_reads(self) -> bool:
        """Whether an array that is read and then changed is copied whole, as XLA does."""

    def is_array(self, value: Any) -> bool: ...
    def adopt(self, array: Tensor) -> Tensor:
        """A user's array on this device, with no gradient."""

    def held_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype in which the library holds values of this dtype, as a NumPy dtype."""

    def dtype_for(self, dtype: np.dtype[Any]) -> DType: ...
    def kind(self, dtype: DType) -> str:
        """Says "b" for bools, "i" for any integers, "f" for real floats, or else "other"."""

    def from_host(self, array: Array) -> Tensor: ...
    def to_host(self, arrays: Sequence[Tensor]) -> list[Array]:
        """The arrays in NumPy, after a single wait for the device."""

    def allocate(self, shape: tuple[int, ...], value: float, dtype: DType) -> Tensor:
        """As `full`, for an array of the buffer itself."""

    def from_runs(self, outlines: Sequence[Outline], runs: Iterable[Run]) -> list[Tensor]:
        """Arrays of zeros with these runs in them. The device never holds one of them twice."""

    def full(self, shape: tuple[int, ...], value: float, dtype: DType) -> Tensor: ...
    def arange(self, count: int) -> Tensor: ...
    def astype(self, array: Tensor, dtype: DType) -> Tensor: ...
    def reinterpret(self, array: Tensor, dtype: DType) -> Tensor:
        """The same bits as another dtype of the same size."""

    def wrap(self, places: Tensor, length: int) -> Tensor:
        """`places % length`, for places that are less than one length outside the ring."""

    def select(self, mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
        """`where`, for arrays of any dtype."""

    def rows_differ(self, bits: Tensor, others: Tensor) -> Tensor:
        """Whether each row of integers or bools differs anywhere from that of `others`."""

    def count_each(self, masks: tuple[Tensor, ...]) -> Tensor:
        """How many values of each of a few masks are true. The masks have one shape."""

    def running_max(self, array: Tensor) -> Tensor: ...
    def reduce_rows(self, rows: Tensor, reduction: Reduction) -> Tensor:
        """The sum or the maximum of each of many short rows."""

    def choose(self, rows: Tensor, fractions: Tensor) -> Tensor:
        """For each short row of weights, the column that lies at that fraction of their sum.

        The chosen column has a positive weight. A row of zeros gives column 0.
        """

    def take(self, array: Tensor, rows: Tensor) -> Tensor:
        """`array[rows]`, for rows of any shape that are all in range."""

    def put(self, array: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """`array[rows] = values`, perhaps in place. If a row repeats, any of its values may win."""

    def put_some(self, array: Tensor, rows: Tensor, values: Tensor, spare: int) -> Tensor:
        """As `put`, where most rows are `spare`, which need not be written."""

    def put_max(self, array: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        """As `put`, but each row becomes the largest of its old value and its new ones."""

    def iterate(self, step: Callable[[Tensor], Tensor], start: Tensor, count: int) -> Tensor:
        """`step(start)`, `step(step(start))` and so on, along a new last axis. `count` is not 0."""


class Random(Protocol):
    """The random numbers of one draw, which makes a single call to one of the two methods."""

    def integers(self, count: int, bound: Tensor) -> Tensor:
        """Integers from 0 up to but not including `bound`, which is at least 1."""

    def fractions(self, shape: tuple[int, int]) -> Tensor:
        """float32 numbers from 0 up to but not including 1."""


def bits_of(xp: Arrays, array: Tensor) -> Tensor:
    """The array as integers, so that `==` compares its values byte for byte."""
    if xp.kind(array.dtype) == "b":
        return array
    return xp.reinterpret(array, getattr(xp.lib, f"int{8 * array.dtype.itemsize}"))


def any_in_row(mask: Tensor) -> Tensor:
    return mask if mask.ndim == 1 else mask.any(tuple(range(1, mask.ndim)))


def along_rows(mask: Tensor, array: Tensor) -> Tensor:
    """Reshapes a mask of the array's rows, so that it broadcasts against the array."""
    return mask.reshape(*mask.shape, *[1] * (array.ndim - mask.ndim))
