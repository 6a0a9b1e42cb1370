"""The tensors of a storage on a device, in which step i lies in row i mod capacity."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from relive._util.casting import Array
from relive._util.system import on_fork
from relive._util.transfer import RUN_BYTES, from_bytes, to_device, torch_dtype
from relive.errors import SchemaError
from relive.schema import Field

_everyone: "weakref.WeakSet[DeviceRows]" = weakref.WeakSet()
_held_for_fork = threading.local()


class DeviceRows:
    """The tensors hold bytes, so that every dtype can be indexed and compared alike.

    The kernel's part of a call and the tensors' part must happen as one. So each use is
    `with rows.lock:`, and begins with `catch_up()`.
    """

    def __init__(self, fields: list[Field], capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        self.steps_in_a_run = max(RUN_BYTES // max(sum(field.nbytes for field in fields), 1), 1)
        self.lock = threading.RLock()
        # The tensors' part of a change that Ctrl-C or a signal handler may have interrupted.
        # The function returns whether that part is done, and may be called again.
        self.unfinished: Callable[[], bool] | None = None
        for field in fields:
            try:
                torch.empty(0, dtype=torch_dtype(field.dtype), device=device)
            except TypeError as error:
                raise SchemaError(
                    f"{field.name}: {device} has no {field.dtype} ({error})"
                ) from None
        with torch.inference_mode(False):  # tensors made within it can't be written outside it
            self.tensors = {
                field: torch.empty((capacity + 1, field.nbytes), dtype=torch.uint8, device=device)
                for field in fields
            }
        for tensor in self.tensors.values():
            tensor[capacity] = 0  # what padding reads
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        _everyone.add(self)

    def catch_up(self) -> None:
        """Makes every earlier change visible to the caller."""
        if self._stream is not None:
            # CUDA orders work only within one stream, and a learner may have one of its own.
            stream = torch.cuda.current_stream(self.device)
            if stream != self._stream:
                stream.wait_stream(self._stream)
                # However the tensors come to be freed, their memory then waits for this stream.
                for tensor in self.tensors.values():
                    tensor.record_stream(stream)
                self._stream = stream
        if self.unfinished and self.unfinished():
            self.unfinished = None

    def free(self) -> None:
        with self.lock:
            self.tensors.clear()
            self.unfinished = None

    def change(self, in_kernel: Callable[[], None], copy_in: Callable[[], bool]) -> None:
        """Does both parts of a change. `copy_in` must do nothing until the kernel's is done."""
        try:
            self.unfinished = copy_in
            in_kernel()
        finally:
            # At once, since the caller may reuse its arrays, even after Ctrl-C.
            self.unfinished = copy_in
            try:
                self.catch_up()
            finally:
                self.catch_up()
                self.unfinished = None

    def slots(self, ids: Array) -> Array:
        return np.where(ids < 0, self.capacity, ids % self.capacity).ravel()

    def write(self, first_id: int, count: int, raw: dict[Field, torch.Tensor]) -> None:
        """Stores the bytes of consecutive steps, or of as many of the newest as fit."""
        row = max(count - self.capacity, 0)
        while row < count:
            slot = (first_id + row) % self.capacity
            rows = min(count - row, self.capacity - slot, self.steps_in_a_run)
            for field, tensor in raw.items():
                part = tensor if rows == count else tensor[row : row + rows]
                self.tensors[field][slot : slot + rows].copy_(to_device(part, self.device))
            row += rows

    def gather(
        self, field: Any, slots: torch.Tensor, rows: tuple[int, ...], substitutes: Any
    ) -> torch.Tensor:
        """A field's values in these slots, with the leading axes `rows`.

        `substitutes` is None, or another field, its slots, and the entries that those replace.
        """
        raw = self.tensors[field].index_select(0, slots)
        if substitutes:
            other, its_slots, replaced = substitutes
            raw.index_copy_(0, replaced, self.tensors[other].index_select(0, its_slots))
        values: torch.Tensor = from_bytes(raw, field.dtype, rows + field.shape)
        return values


def _lock_all() -> None:
    """A fork waits for the locks, since their holders won't exist in the child."""
    _held_for_fork.locks = []
    for rows in sorted(_everyone, key=id):
        rows.lock.acquire()
        _held_for_fork.locks.append(rows.lock)


def _unlock_all() -> None:
    for lock in _held_for_fork.locks:
        lock.release()


on_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)
