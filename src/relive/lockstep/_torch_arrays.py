"""The algorithm's array operations, in torch."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from relive._util.casting import FLOAT32, FLOAT64, Array
from relive._util.transfer import download, to_device, torch_dtype, upload
from relive.lockstep._arrays import Outline, Reduction, Run

# torch has few operations on unsigned dtypes, so their rows are moved as signed integers.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class TorchArrays:
    lib = torch
    integer = torch.int64
    copies_what_it_reads = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def adopt(self, array: torch.Tensor) -> Any:
        return to_device(array.detach(), self.device)

    def held_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return FLOAT32 if self.device.type == "mps" and dtype == FLOAT64 else dtype

    def dtype_for(self, dtype: np.dtype[Any]) -> Any:
        return torch_dtype(self.held_as(dtype))

    def kind(self, dtype: torch.dtype) -> str:
        if dtype.is_complex:
            return "other"
        return "f" if dtype.is_floating_point else "b" if dtype == torch.bool else "i"

    def from_host(self, array: Array) -> Any:
        return upload([array], self.device)[0]

    def to_host(self, arrays: Sequence[torch.Tensor]) -> list[Array]:
        return [np.asarray(array) for array in download(arrays)]

    def allocate(self, shape: tuple[int, ...], value: float, dtype: torch.dtype) -> torch.Tensor:
        if self.device.type != "cpu" or not math.prod(shape):
            return self.full(shape, value, dtype)
        # NumPy asks for huge pages, with which rows at random places are read sooner.
        memory = np.empty(shape, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)
        memory.fill(value)
        return torch.from_numpy(memory)

    def from_runs(self, outlines: Sequence[Outline], runs: Iterable[Run]) -> list[torch.Tensor]:
        arrays = [self.allocate(shape, 0, self.dtype_for(dtype)) for shape, dtype in outlines]
        for number, rows, values in runs:
            self.put(arrays[number], *upload([rows, values], self.device))
        return arrays

    def full(self, shape: tuple[int, ...], value: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def arange(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self.device)

    def astype(self, array: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return array.to(dtype)

    def reinterpret(self, array: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return array.resolve_neg().view(dtype)

    def wrap(self, places: torch.Tensor, length: int) -> torch.Tensor:
        return places % length

    def select(self, mask: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        if signed := _SIGNED.get(chosen.dtype):
            return torch.where(mask, chosen.view(signed), other.view(signed)).view(chosen.dtype)
        return torch.where(mask, chosen, other)

    def rows_differ(self, bits: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        if bits.ndim == 1:
            return bits != others
        changes, axes = bits ^ others, tuple(range(1, bits.ndim))
        if self.device.type != "cpu" or bits.dtype == torch.bool or not bits.numel():
            return changes.any(axes).bool()
        # On a CPU, `any` takes several times as long as these two together.
        return (changes.amax(axes) | changes.amin(axes)) != 0

    def count_each(self, masks: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return torch.stack(masks).sum(1)

    def running_max(self, array: torch.Tensor) -> torch.Tensor:
        return array.cummax(0).values

    def reduce_rows(self, rows: torch.Tensor, reduction: Reduction) -> torch.Tensor:
        return rows.sum(1) if reduction == "sum" else rows.amax(1)

    def choose(self, rows: torch.Tensor, fractions: torch.Tensor) -> torch.Tensor:
        # `cumsum` may add in any order, and its rounding could give an empty column a sliver.
        ends = torch.stack(list(accumulate(rows.unbind(1))))
        return (ends <= fractions * ends[-1]).sum(0, dtype=torch.uint8) % len(ends)

    def take(self, array: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        if array.dtype in _SIGNED:
            return self.take(array.view(_SIGNED[array.dtype]), rows).view(array.dtype)
        if rows.ndim == 1:
            return array.index_select(0, rows)
        return array.index_select(0, rows.reshape(-1)).view(rows.shape + array.shape[1:])

    def put(self, array: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if signed := _SIGNED.get(array.dtype):
            array.view(signed).index_copy_(0, rows, values.view(signed))
            return array
        return array.index_copy_(0, rows, values.to(array.dtype))

    def put_some(
        self, array: torch.Tensor, rows: torch.Tensor, values: torch.Tensor, spare: int
    ) -> torch.Tensor:
        return self.put(array, rows, values)

    def put_max(
        self, array: torch.Tensor, rows: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        return array.scatter_reduce_(0, rows, values.to(array.dtype), "amax")

    def iterate(
        self, step: Callable[[torch.Tensor], torch.Tensor], start: torch.Tensor, count: int
    ) -> torch.Tensor:
        results = [start]
        for _ in range(count):
            results.append(step(results[-1]))
        return torch.stack(results[1:], -1)


class SplitMix:
    """SplitMix64 (Steele et al., 2014), whose numbers are a hash of a counter.

    `torch.compile` can't trace a `torch.Generator`, and a CUDA graph must be told of one. SplitMix
    is plain arithmetic, and gives the same numbers on every device.
    """

    def __init__(self, position: torch.Tensor) -> None:
        self.position = position

    def integers(self, count: int, bound: torch.Tensor) -> torch.Tensor:
        return (self._next(count) & (2**63 - 1)) % bound

    def fractions(self, shape: tuple[int, int]) -> torch.Tensor:
        return (self._next(math.prod(shape)) & (2**24 - 1)).float().view(shape) * 2.0**-24

    def part(self, number: int) -> None:
        """Moves to an unrelated place in the sequence, so that each copy draws other numbers."""
        self.position.copy_(self._next(1)[0] + number)
        self.position.copy_(self._next(1)[0])

    def _next(self, count: int) -> torch.Tensor:
        bits = self.position + torch.arange(count, device=self.position.device)
        self.position.add_(count)
        for factor, shift in (
            (0x9E3779B97F4A7C15, 30),
            (0xBF58476D1CE4E5B9, 27),
            (0x94D049BB133111EB, 31),
        ):
            bits = bits * (factor - 2**64)  # the same bits, as a signed number
            bits = bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))
        return bits
