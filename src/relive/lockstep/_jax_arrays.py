"""The algorithm's array operations, in JAX."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from relive._util.casting import INT64, Array
from relive.lockstep._arrays import Reduction

_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class JaxArrays:
    lib = jnp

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

    def arange(self, count: int) -> jax.Array:
        return jnp.arange(count)

    def astype(self, array: jax.Array, dtype: Any) -> jax.Array:
        return array.astype(dtype)

    def reinterpret(self, array: jax.Array, dtype: Any) -> jax.Array:
        return jax.lax.bitcast_convert_type(array, dtype)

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

    def put_max(self, array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[rows].max(values.astype(array.dtype), **_IN_RANGE)

    def iterate(
        self, step: Callable[[jax.Array], jax.Array], start: jax.Array, count: int
    ) -> jax.Array:
        _, results = jax.lax.scan(lambda last, _: (step(last),) * 2, start, length=count)
        return jnp.moveaxis(results, 0, -1)


class Keyed(NamedTuple):
    key: jax.Array

    def integers(self, count: int, bound: jax.Array) -> jax.Array:
        return jax.random.randint(self.key, (count,), 0, bound, bound.dtype)

    def fractions(self, shape: tuple[int, int]) -> jax.Array:
        return jax.random.uniform(self.key, shape, jnp.float32)
