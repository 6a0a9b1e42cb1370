"""Turns users' values into NumPy arrays, and casts them without losing anything."""

import array as array_module
import reprlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relive import _kernel
from relive.errors import SchemaError

Array: TypeAlias = NDArray[Any]

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
UINT8, UINT32 = np.dtype(np.uint8), np.dtype(np.uint32)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def is_tensor(value: Any) -> bool:
    # Nobody can hold a tensor without having imported torch.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_array(name: str, value: Any) -> Array:
    """Returns `value` as an array of bools, integers or floats, which may share its memory.

    Floats that NumPy lacks, such as bfloat16, become float32, which holds them exactly.
    """
    if type(value) is np.ndarray and value.dtype.char in "?lqfd":
        return value
    try:
        array = np.asarray(_on_host(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise SchemaError(
            f"{name}: expected numbers in a regular shape, got {reprlib.repr(value)} ({error})"
        ) from error
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(FLOAT32)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise SchemaError(
            f"{name}: expected bools, integers or floats of up to 64 bits, "
            f"got {reprlib.repr(value)}"
        )
    if array.dtype.kind == "f":  # NumPy may have made floats of some integers
        _check_integers(name, value, array, array.dtype)
    return array


def to_dtype(name: str, value: Any, array: Array, dtype: np.dtype[Any]) -> Array:
    """`cast`, for the `array` that `to_array` made of `value`, whose integers must stay exact."""
    if array.dtype != dtype and array.dtype.kind == dtype.kind == "f":
        _check_integers(name, value, array, dtype)
    return cast(name, array, dtype)


def _is_list(value: Any) -> bool:
    """Whether it is a sequence of separate objects, with no dtype of its own."""
    return type(value) in (list, tuple) or (
        isinstance(value, Sequence)
        and not isinstance(value, str | bytes | bytearray | memoryview | array_module.array)
        and not hasattr(value, "__array__")
    )


def _on_host(value: Any) -> Any:
    if _is_list(value):
        return [item if type(item) in (float, int) else _on_host(item) for item in value]
    if is_tensor(value):
        return widened(value).numpy(force=True)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError("store the mask as a field of its own")
    return value


def widened(tensor: Any) -> Any:
    """A tensor of a float type that NumPy lacks as float32, and any other as it is."""
    is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
    return tensor.float() if is_narrow and tensor.dtype != sys.modules["torch"].float16 else tensor


def _items(value: Any) -> Iterator[Any]:
    if _is_list(value):
        for item in value:
            yield from _items(item)
    else:
        yield value


def _check_integers(name: str, value: Any, array: Array, dtype: np.dtype[Any]) -> None:
    """Raises if a list mixes floats with an integer that this float type can't hold."""
    if not _is_list(value) or not (np.abs(array) > np.float64(2 ** np.finfo(dtype).nmant)).any():
        return
    for item in _items(value):
        if type(item) is not float and (numbers := to_array(name, item)).dtype.kind in "iu":
            cast(name, numbers, dtype)


def natural_dtype(value: Any, array: Array) -> np.dtype[Any]:
    """The dtype in which `value` is stored: its own, or float32 for Python's floats.

    Python's integers are int64, also on Windows, where NumPy 1 would make them int32.
    """
    if array.dtype == FLOAT64 and all(map(_is_python_number, _items(value))):
        return FLOAT32
    if array.dtype == np.int32 and all(map(_is_python_number, _items(value))):
        return INT64
    return np.dtype(array.dtype.name)


def _is_python_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def cast(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Returns `array` as aligned, contiguous `dtype`.

    A float may be rounded to another float type, short of overflow. Any other cast must be exact.
    """
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype, order="C")
        if array.dtype == dtype:
            return result
        if array.dtype.kind == dtype.kind == "f":
            lost = np.isinf(result) & np.isfinite(array)
        else:
            # The comparison catches a changed sign, and the round trip a rounded integer.
            lost = (result != array) | (result.astype(array.dtype) != array)
            real, whole = (array, result) if array.dtype.kind == "f" else (result, array)
            if real.dtype.kind == "f" and whole.dtype.kind in "iu":
                # On ARM a cast past the integers' range saturates, and so survives the round trip.
                lost |= real.astype(FLOAT64) >= np.iinfo(whole.dtype).max + 1.0
    if lost.any():
        expected = "0 or 1" if dtype == BOOL else f"values that {dtype} can hold"
        raise SchemaError(f"{name}: expected {expected}, got {array[lost][0]} ({array.dtype})")
    return result


def torch_compatible(array: Array) -> Array:
    """`array`, or a copy if torch can't share its memory."""
    fits = array.flags.writeable and min(array.strides, default=0) >= 0
    return array if fits else array.copy()


def to_ids(value: Any, name: str = "ids") -> Array:
    """Returns ids, of any shape, as contiguous int64."""
    if type(value) is np.ndarray and value.dtype is INT64 and value.flags.carray:
        return value
    if (copy := _kernel.copy_ids(value)) is not None:
        return copy
    array = to_array(name, value)
    if array.dtype.kind not in "iu" and array.size:
        # A mask would pass for ids 0 and 1, and float32 rounds ids from 2^24 on.
        raise SchemaError(f"{name}: expected integers, got {array.dtype}")
    return cast(name, array, INT64)


def to_floats(name: str, value: Any) -> Array:
    """Returns priorities or errors as contiguous float32 or float64."""
    if type(value) is np.ndarray and value.dtype is FLOAT32 and value.flags.carray:
        return value
    if (copy := _kernel.copy_floats(value)) is not None:
        return copy
    array = to_array(name, value)
    return cast(name, array, FLOAT32 if array.dtype == FLOAT32 else FLOAT64)


def to_flags(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Returns contiguous bools of this shape. One value may serve them all."""
    flags = cast(name, to_array(name, value), BOOL)
    if flags.ndim == 0:
        return np.full(shape, flags)
    if not same_but_for_unit_axes(flags.shape, shape):
        raise SchemaError(f"{name}: expected one flag, or the shape {shape}, got {flags.shape}")
    return flags.reshape(shape)


def equal_or_nan(a: Any, b: Any) -> Any:
    """For each element of two arrays or tensors."""
    return (a == b) | ((a != a) & (b != b))


def same_but_for_unit_axes(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return shape == other or [n for n in shape if n != 1] == [n for n in other if n != 1]
