"""The algorithm's array operations, in JAX."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from relive._util.casting import INT64, Array
from relive.lockstep._arrays import Outline, Reduction, Run

_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_FUSED_WIDTH = 32  # the longest reduction that XLA fuses with its inputs on a CPU


class JaxArrays:
    lib = jnp
    copies_what_it_reads = True

    @property
    def integer(self) -> np.dtype[Any]:
        return self.held_as(INT64)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def adopt(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array)

    def held_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(jax.dtypes.canonicalize_dtype(dtype))

    dtype_for = held_as

    def kind(self, dtype: Any) -> str:
        kinds = {"b": jnp.bool_, "i": jnp.integer, "f": jnp.floating}
        return next((name for name, kind in kinds.items() if jnp.issubdtype(dtype, kind)), "other")

    def from_host(self, array: Array) -> jax.Array:
        return jnp.array(array)  # a copy: the caller may change `array` while work is queued

    def to_host(self, arrays: Sequence[jax.Array]) -> list[Array]:
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            raise TypeError("this call waits for the device: make it outside jit, scan and vmap")
        return list(jax.device_get(arrays))

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> jax.Array:
        return jnp.full(shape, value, dtype)

    allocate = full

    def from_runs(self, outlines: Sequence[Outline], runs: Iterable[Run]) -> list[jax.Array]:
        """Fills the arrays on the host, since a write outside `jit` would copy one."""
        arrays = [np.zeros(shape, self.held_as(dtype)) for shape, dtype in outlines]
        for number, rows, values in runs:
            arrays[number][rows] = values
        return [self.from_host(arrays.pop(0)) for _ in outlines]

    def arange(self, count: int) -> jax.Array:
        return jnp.arange(count)

    def astype(self, array: jax.Array, dtype: Any) -> jax.Array:
        return array.astype(dtype)

    def reinterpret(self, array: jax.Array, dtype: Any) -> jax.Array:
        return array if array.dtype == dtype else jax.lax.bitcast_convert_type(array, dtype)

    def wrap(self, places: jax.Array, length: int) -> jax.Array:
        # XLA vectorizes this, but no division.
        return places + jnp.where(places < 0, length, jnp.where(places < length, 0, -length))

    def select(self, mask: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.where(mask, chosen, other)

    def rows_differ(self, bits: jax.Array, others: jax.Array) -> Any:
        differs = (bits != others).reshape(len(bits), -1)
        if not 0 < differs.shape[1] <= 8 * _FUSED_WIDTH:
            return differs.any(1)
        starts = range(0, differs.shape[1], _FUSED_WIDTH)
        return reduce(jnp.logical_or, (differs[:, at : at + _FUSED_WIDTH].any(1) for at in starts))

    def count_each(self, masks: tuple[jax.Array, ...]) -> jax.Array:
        return jnp.stack([mask.sum(dtype=self.integer) for mask in masks])

    def running_max(self, array: jax.Array) -> jax.Array:
        return jax.lax.cummax(array)

    # `reduce_rows` and `choose` go column by column, which XLA fuses into one loop. Along a short
    # axis, XLA's own reductions take several times as long.

    def reduce_rows(self, rows: jax.Array, reduction: Reduction) -> jax.Array:
        return reduce(jnp.add if reduction == "sum" else jnp.maximum, jnp.unstack(rows, axis=1))

    def choose(self, rows: jax.Array, fractions: jax.Array) -> jax.Array:
        *ends, total = accumulate(jnp.unstack(rows, axis=1))
        passed = sum((end <= fractions * total).astype(self.integer) for end in ends)
        return jnp.where(total > 0, passed, 0)

    def take(self, array: jax.Array | Array, rows: jax.Array) -> Any:
        # After `jax.device_get`, a buffer that is to be saved holds NumPy arrays.
        if isinstance(array, np.ndarray):
            return array[np.asarray(rows)]
        return array.at[rows].get(**_IN_RANGE)

    def put(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[rows].set(values.astype(array.dtype), **_IN_RANGE)

    def put_some(
        self, array: jax.Array, rows: jax.Array, values: jax.Array, spare: int
    ) -> jax.Array:
        rows = jnp.where(rows == spare, len(array), rows)
        return array.at[rows].set(values, mode="drop", wrap_negative_indices=False)

    def put_max(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[rows].max(values.astype(array.dtype), **_IN_RANGE)

    def iterate(
        self, step: Callable[[jax.Array], jax.Array], start: jax.Array, count: int
    ) -> jax.Array:
        _, results = jax.lax.scan(lambda last, _: (step(last),) * 2, start, length=count)
        return jnp.moveaxis(results, 0, -1)


class Keyed(NamedTuple):
    """Threefry-2x32 (Salmon et al., 2011), which is JAX's own default generator.

    On a CPU, `jax.random` runs it as a loop of many small kernels. Written out, it fuses into one.
    """

    key: jax.Array

    def integers(self, count: int, bound: jax.Array) -> jax.Array:
        high, low = self._words(count)
        if bound.dtype.itemsize == 8:
            return (high.astype(bound.dtype) << 31 ^ low) % bound
        return (low % bound.astype(low.dtype)).astype(bound.dtype)

    def fractions(self, shape: tuple[int, int]) -> jax.Array:
        rows, count = shape
        words = jnp.concatenate(self._words(-(-rows // 2) * count))[: rows * count]
        return ((words >> 8).astype(jnp.float32) * 2.0**-24).reshape(shape)

    def _words(self, count: int) -> tuple[jax.Array, jax.Array]:
        data = jax.random.key_data(self.key)
        if data.ndim != 1:
            raise ValueError(f"a draw takes one key, got an array of shape {data.shape[:-1]}")
        keys = data[0], data[1], data[0] ^ data[1] ^ np.uint32(0x1BD11BDA)
        first = keys[0] + data[2:].sum(dtype=np.uint32)  # some kinds of key have further words
        second = keys[1] + jnp.arange(count, dtype=np.uint32)
        for block in range(1, 6):
            for bits in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
                first = first + second
                second = (second << bits | second >> 32 - bits) ^ first
            first, second = first + keys[block % 3], second + keys[(block + 1) % 3] + block
        return first, second
