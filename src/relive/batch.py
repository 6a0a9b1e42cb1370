"""What a read returns."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import numpy as np

from relive import _kernel
from relive._util import arguments
from relive._util.casting import cast, equal_or_nan, is_tensor, to_array
from relive._util.kinds import Device, Kind
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.pytrees import register_node
from relive._util.tensordicts import as_in_torchrl, with_string_keys
from relive._util.transfer import download, upload, viewed_in_numpy
from relive.errors import MissingKey, SchemaError, needs
from relive.ragged import Ragged, on_host

if TYPE_CHECKING:
    import jax
    import torch
    from tensordict import TensorDict

_PER_SEQUENCE = ("weight", "probability", "anchor_id", "source")

_WHY_MISSING = {
    "discount": "pass gamma= to the call that made it. There is no default, since a wrong one "
    "would train silently",
    "relabelled": "pass hindsight= to the call that made it",
    "is_pad": "pass offsets= to the call that made it",
    "to": "to_torch(device) gives tensors",
    "probability": "the buffer's sampler has no priorities",
}


class Batch(Mapping[str, Any], Generic[Kind]):
    """A read-only mapping from keys to arrays, in the nesting that was stored.

    `batch.obs` is `batch["obs"]`, and an index that isn't a string selects rows. `size` counts
    rows, and `len` counts keys. An extra named like a method, such as `values`, is reached by
    `batch["values"]` only. `batch | {"reward": clipped}` is a new batch. It is a pytree for JAX and
    torch, and so passes through `jit`, `vmap` and `torch.compile`.

    To a type checker it is generic in its kind of array, as in `Batch[torch.Tensor]`.
    """

    __slots__ = ("_values",)

    # Every key that relive itself may put in a batch. Those of the type `Any` may be nests.
    obs: Any
    action: Any
    next_obs: Any
    reward: Kind
    terminated: Kind
    truncated: Kind
    discount: Kind
    steps: Kind
    id: Kind
    weight: Kind
    probability: Kind
    valid: Kind
    is_first: Kind
    is_last: Kind
    anchor_id: Kind
    relabelled: Kind
    source: Kind
    local_id: Kind
    uses: Kind
    is_pad: dict[str, Kind]

    def __init__(self, values: dict[str, Nest]) -> None:
        self._values = values

    @property
    def size(self) -> int:
        """The number of rows: 1 for a row that an integer selected."""
        shape = self._values["weight"].shape
        return int(shape[0]) if shape else 1

    def to_torch(self, device: Device | None = None) -> Batch[torch.Tensor]:
        """The same batch as tensors. On the CPU they share the arrays' memory.

        To an accelerator they go in one copy, which doesn't wait for the device. Text is left
        as it is.
        """
        import torch

        if device is not None:
            target = torch.device(device)
        elif torch.overrides.has_torch_function_unary(None):  # true once a default device is set
            target = torch.get_default_device()
        else:
            target = _cpu()
        if target == _cpu() and (shared := _kernel.map_arrays(torch.from_numpy, self._values)):
            return Batch(shared)
        arrays = [array for _, array in _numbers_in(self._values)]
        if device is not None and target != _cpu():
            arrays = list(map(viewed_in_numpy, arrays))
        uploaded = iter(upload([array for array in arrays if type(array) is np.ndarray], target))
        tensors = (
            next(uploaded) if type(array) is np.ndarray else torch.as_tensor(array, device=device)
            for array in arrays
        )
        return Batch(_with_numbers(self._values, tensors))

    def to_jax(self, device: Any = None) -> Batch[jax.Array]:
        """The same batch as JAX arrays, on a device or a sharding. They may share its memory.

        Raises:
            SchemaError: JAX is without its 64-bit types, and a value doesn't fit in 32 bits.
        """
        with needs("jax", "jax"):
            import jax

        def narrowed(name: str, array: Any) -> Any:
            if isinstance(array, jax.Array):
                return array
            array = to_array(name, array)
            dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
            try:  # JAX's own cast would wrap around without a word
                return array if array.dtype == dtype else cast(name, array, dtype)
            except SchemaError as error:
                raise SchemaError(f"{error}. Set jax_enable_x64 to keep 64 bits") from None

        names, given = zip(*_numbers_in(self._values), strict=True)
        arrays = list(map(narrowed, names, download(given)))
        return Batch(_with_numbers(self._values, jax.device_put(arrays, device)))

    def to_tensordict(
        self, device: Device | None = None, *, layout: Literal["relive", "torchrl"] = "relive"
    ) -> TensorDict:
        """The same batch as a TensorDict. A tuple's members get the keys "0", "1" and so on.

        With `layout="torchrl"` it has the keys that TorchRL's losses read, such as `observation`,
        `("next", "reward")` and `steps_to_next_obs`.
        """
        from tensordict import TensorDict

        arguments.choice("layout", layout, ("relive", "torchrl"))
        for key, nest in self._values.items():
            if any(isinstance(leaf, Ragged) or _is_text(leaf) for leaf in leaves(nest)):
                raise SchemaError(
                    f"{key}: a TensorDict can't hold text or a Ragged. Pad or encode it, and put "
                    "that in with batch | {...}"
                )
        values = with_string_keys(self.to_torch(device)._values)
        if layout == "torchrl":
            shape = values["id" if "id" in values else "weight"].shape
            return TensorDict(as_in_torchrl(values, shape), batch_size=shape, device=device)
        return TensorDict(values, batch_size=values["weight"].shape, device=device)

    @overload
    def __getitem__(self, index: str) -> Any: ...
    @overload
    def __getitem__(self, index: Any) -> Batch[Kind]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            try:
                return self._values[index]
            except KeyError:
                reason = _WHY_MISSING.get(index, f"its keys are {', '.join(self._values)}")
                raise MissingKey(f"this batch has no {index!r}: {reason}") from None
        if is_tensor(index) and not is_tensor(self._values["weight"]):
            index = index.numpy(force=True)  # NumPy would take a 1-element tensor for an int
        if index is not None and not isinstance(index, tuple) and getattr(index, "ndim", 1) <= 1:
            return Batch(map_leaves(partial(_select, index), self._values))
        leading = tuple(self["id" if "id" in self else "weight"].shape)
        indices = _one_for_each_axis(index, len(leading))

        def select(key: str, leaf: Any) -> Any:
            has_time = key not in _PER_SEQUENCE and tuple(leaf.shape[: len(leading)]) == leading
            return _select(indices if has_time or "valid" not in self else indices[:-1], leaf)

        return Batch({key: map_leaves(partial(select, key), self[key]) for key in self})

    def __or__(self, values: Mapping[str, Nest]) -> Batch[Kind]:
        """A batch with these keys replaced or added. It shares the other arrays with this one."""
        if not isinstance(values, Mapping):
            return NotImplemented
        rows = tuple(self._values["weight"].shape[:1])
        for key in values:
            if not isinstance(key, str):
                raise TypeError(f"a batch's keys are strings, got {key!r}")
            # An array may also keep its first axis, which is time if the user has put that first.
            before = [tuple(old.shape[:1]) for old in leaves(self._values.get(key, ())) if rows]
            for array in leaves(values[key]) if rows else ():
                if tuple(getattr(array, "shape", ())[:1]) not in (rows, *before):
                    found = _description(array)
                    raise SchemaError(f"{key}: expected an array of {rows[0]} rows, got {found}")
        return Batch({**self._values, **values})

    def __getattr__(self, name: str) -> Any:
        if name == "_values":  # not set yet, while unpickling
            raise AttributeError(name)
        return self[name]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __eq__(self, other: object) -> bool:
        """Whether both hold equal arrays under the same keys. NaN equals NaN."""
        return isinstance(other, Batch) and _equal(self._values, other._values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._values,)

    def __repr__(self) -> str:
        shown = (
            f"{key}={_description(nest)}".replace("'", "") for key, nest in self._values.items()
        )
        return f"Batch({', '.join(shown)})"


@cache
def _cpu() -> torch.device:
    import torch

    return torch.device("cpu")


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, str) or (type(leaf) is np.ndarray and leaf.dtype.kind == "O")


def _select(index: Any, leaf: Any) -> Any:
    return leaf[on_host(index) if type(leaf) is np.ndarray else index]


def _one_for_each_axis(index: Any, axes: int) -> tuple[Any, ...]:
    """An ellipsis stands for leading axes only, since each array has its own number of others."""
    given = list(index) if isinstance(index, tuple) else [None]
    ellipses = [place for place, entry in enumerate(given) if entry is ...]
    at = ellipses[0] if ellipses else len(given)
    given[at : at + 1] = [slice(None)] * (axes - len(given) + len(ellipses[:1]))
    is_plain = all(e is not None and e is not ... and getattr(e, "ndim", 1) <= 1 for e in given)
    if axes < 2 or len(given) != axes or not is_plain:
        raise IndexError(
            "a batch takes one index for its rows, and a batch of sequences a second for "
            "time. For anything else, index its arrays: batch.obs[batch.valid]"
        )
    return tuple(given)


def _numbers_in(values: dict[str, Nest]) -> Iterator[tuple[str, Any]]:
    """Every array of numbers, with the key that it lies under."""
    for key, nest in values.items():
        for leaf in leaves(nest):
            if isinstance(leaf, Ragged):
                yield from ((key, leaf.values), (key, leaf.offsets))
            elif not _is_text(leaf):
                yield key, leaf


def _with_numbers(values: dict[str, Nest], arrays: Iterable[Any]) -> Nest:
    """The same nest with other arrays, in the order of `_numbers_in`."""
    remaining = iter(arrays)

    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return Ragged(next(remaining), next(remaining), leaf.shape)
        return leaf if _is_text(leaf) else next(remaining)

    return map_leaves(replaced, values)


def _description(nest: Nest) -> Nest:
    """The same nest, with each array's dtype and shape as text."""

    def describe(leaf: Any) -> str:
        if not hasattr(leaf, "dtype"):  # a Ragged, or anything that a pytree's map has made
            return repr(leaf) if isinstance(leaf, Ragged) else reprlib.repr(leaf)
        return f"{'text' if _is_text(leaf) else leaf.dtype}{list(leaf.shape)}"

    return map_leaves(describe, nest)


def _equal(a: Nest, b: Nest) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Ragged | str):
        return bool(a == b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return _description(a) == _description(b) and bool(equal_or_nan(a, b).all())


def _key_property(key: str) -> property:
    def read(batch: Batch) -> Any:
        try:
            return batch._values[key]
        except KeyError:
            return batch[key]  # raises, with the reason

    def write(batch: Batch, value: Any) -> None:
        # `batch.reward *= 2` changes the array in place, and then assigns it back.
        if value is not read(batch):
            raise AttributeError(f"a batch is read-only, so {key!r} can't be replaced")

    return property(read, write)


# Python reaches `__getattr__` only after a failed search, which takes ten times as long.
for _key in Batch.__annotations__:
    setattr(Batch, _key, _key_property(_key))

register_node(Batch, lambda batch: (batch._values, ()), lambda values, _: Batch(values))
