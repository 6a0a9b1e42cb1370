"""Read-only copies of stored data. A write to a copy would be lost, so it raises."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch


class ReadOnlyTensor(torch.Tensor):
    """A tensor that refuses writes, as do its views. A result or a copy is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        guarded = list(_guarded_in([args, list(kwargs.values())]))
        with torch._C.DisableTorchFunctionSubclass():
            # Torch counts a tensor's changes, so no list of the calls that write is needed.
            versions = [tensor._version for tensor in guarded]
            result = func(*args, **kwargs)
            sets_data = func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
            if sets_data or versions != [tensor._version for tensor in guarded]:
                raise RuntimeError(
                    "this is a read-only copy of the buffer's steps. Change a clone() of it, or "
                    "the stored rewards with memory.buffer.update"
                )
            return _guard_views(result, {_memory_of(tensor) for tensor in guarded})

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.clone())


class LazyStorage:
    """Stands for AgileRL's `_storage`, from which a subclass's `sample` takes a few rows.

    Indices of stored rows read only those. Any other use builds all `max_size` rows, read-only.
    """

    def __init__(self, memory: Any) -> None:
        self._memory = memory

    @cached_property
    def _whole(self) -> Any:
        rows = self._memory.storage
        blank = rows.new_zeros(self._memory.max_size - len(rows), *rows.batch_size[1:])
        return read_only(torch.cat([rows, blank]))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, torch.Tensor | np.ndarray):
            slots = torch.as_tensor(index)
            is_plain = slots.ndim == 1 and slots.dtype in (torch.int32, torch.int64)
            if is_plain and ((slots >= 0) & (slots < len(self._memory))).all():
                return self._memory._rows_at(slots)
        return self._whole[index]

    def __setitem__(self, index: Any, values: Any) -> None:
        self._whole[index] = values  # raises, since that is read-only

    def __len__(self) -> int:
        return int(self._memory.max_size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)


def read_only(data: Any) -> Any:
    """A TensorDict on the same memory, whose keys and values can't be changed."""
    with torch.inference_mode(False):
        return data.apply(_guard).lock_()


def _guard(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor made in inference mode doesn't count its changes.
    return (tensor.clone() if tensor.is_inference() else tensor).as_subclass(ReadOnlyTensor)


def _guarded_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, ReadOnlyTensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _guarded_in(item)


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _guard_views(result: Any, memory: set[int]) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_guard_views(item, memory) for item in result)
    if type(result) is torch.Tensor and result.layout is torch.strided:
        return result.as_subclass(ReadOnlyTensor) if _memory_of(result) in memory else result
    if isinstance(result, np.ndarray) and isinstance(result.base, torch.Tensor):
        result.flags.writeable = _memory_of(result.base) not in memory
    return result
