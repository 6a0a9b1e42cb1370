"""The tensors of a storage on a device, in which step i lies in row i mod capacity."""

import threading
from typing import Any

import numpy as np
import torch

from relive._util.casting import Array, torch_compatible
from relive.schema import Field


class DeviceRows:
    """The tensors. They hold bytes, so that every dtype can be indexed and compared alike."""

    def __init__(self, fields: list[Field], capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        # The kernel's part of a call and the tensors' part must happen as one.
        self.lock = threading.RLock()
        with torch.inference_mode(False):  # tensors made within it can't be written outside it
            self.tensors = {
                field: torch.empty((capacity + 1, field.nbytes), dtype=torch.uint8, device=device)
                for field in fields
            }
        for tensor in self.tensors.values():
            tensor[capacity] = 0  # what padding reads

    def upload(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(torch_compatible(array)).to(self.device, non_blocking=True)

    def slots(self, ids: Array) -> torch.Tensor:
        return self.upload(np.where(ids < 0, self.capacity, ids % self.capacity).ravel())

    def as_bytes(self, field: Field, values: Any, count: int) -> torch.Tensor:
        tensor = values if isinstance(values, torch.Tensor) else self.upload(values)
        if not tensor.numel():
            return tensor.new_empty((count, field.nbytes), dtype=torch.uint8)
        # An axis of size 1 counts as contiguous with any stride, which a view as bytes refuses.
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        return flat.view(torch.uint8).view(count, field.nbytes)

    def write(self, first_id: int, count: int, raw: dict[Field, torch.Tensor]) -> None:
        """Stores the bytes of consecutive steps, or of as many of the newest as fit."""
        kept = min(count, self.capacity)
        slots = self.slots(np.arange(first_id + count - kept, first_id + count))
        for field, tensor in raw.items():
            self.tensors[field].index_copy_(0, slots, tensor[count - kept :])

    def gather(self, field: Field, slots: torch.Tensor, rows: tuple[int, ...]) -> torch.Tensor:
        raw, dtype = self.tensors[field].index_select(0, slots), torch_dtype(field)
        typed = raw.view(-1).view(dtype) if raw.numel() else raw.to(dtype)
        return typed.view(rows + field.shape)


def torch_dtype(field: Field) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, field.dtype.name)
    return dtype
