"""Reads one field's log of frames or items from a checkpoint, a run of steps at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relive import _kernel
from relive._checkpoint.container import Container
from relive._checkpoint.members import dictionary_name, log_name
from relive._checkpoint.pieces import CHUNK_BYTES, require
from relive._core.row_format import FrameField, ItemField
from relive._core.saved import SeparateFrames
from relive._schema.fields import unit_bytes
from relive._schema.items import TEXT, decode_texts
from relive._util.casting import INT64, UINT8, Array
from relive.ragged import offsets_of

MAX_GAP = 8  # frames this close together are fetched in one read


@dataclass
class Entries:
    """The frames or items that a run of steps refers to, end to end in `data`."""

    data: Array
    sizes: Array
    numbers: Array  # (steps, 2, depth): the frames of each step's obs and next_obs

    def separate(self) -> list[SeparateFrames]:
        """`obs` and `next_obs` frame by frame, as they are stored."""
        starts = self.sizes.cumsum() - self.sizes
        halves = (self.numbers[:, half].ravel() for half in (0, 1))
        return [SeparateFrames(self.data, starts[half], self.sizes[half]) for half in halves]


class LogReader:
    """Reads a log: the numbered frames, or items of a ragged field, that steps refer to."""

    def __init__(
        self, container: Container, name: str, steps: int, depth: int, size: int | range
    ) -> None:
        """`size` is the bytes of every entry, or the range of them if entries vary in size."""
        self._evicted, rows = container.evicted, container.evicted + steps
        self._references = container.column(f"{name}/references", INT64, rows, (2, depth))
        self._ends, self._size = None, size
        if isinstance(size, range):
            self._ends = container.column(f"{name}/ends", INT64, None)
            self._data = container.column(f"{name}/data", UINT8, None)
        else:
            self._data = container.column(f"{name}/data", UINT8, None, (size,))
        self._frames_read = self._bytes_read = 0

    @property
    def nbytes(self) -> int:
        return self._data.rows * math.prod(self._data.shape)

    def check_structure(self) -> None:
        """Checks the entries' order of first use and their sizes. This uses up the reader."""
        references, highest = self._references, -1
        for chunk in references.chunks():
            numbers = chunk.ravel()
            so_far = np.maximum.accumulate(np.concatenate([[highest], numbers]))
            in_range = (numbers >= 0) & (numbers <= so_far[:-1] + 1)
            references.require(in_range.all(), "has a reference out of range")
            highest = so_far[-1]
        entry_count = (self._ends or self._data).rows
        references.require(highest + 1 == entry_count, "doesn't match the frames")
        if self._ends and isinstance(allowed := self._size, range):
            end = 0
            for ends in self._ends.chunks():
                sizes = np.diff(ends, prepend=end)
                possible = (ends >= 0) & (sizes >= allowed.start) & (sizes < allowed.stop)
                possible &= sizes % allowed.step == 0
                self._ends.require(possible.all(), "has a frame of an impossible size")
                end = ends[-1]
            self._ends.require(end == self._data.rows, "doesn't match the frames")

    def read(self, steps: int, with_older: bool = True) -> Entries:
        """Reads the entries of the next steps.

        Without `with_older`, entries that earlier steps used are left out, and so is `numbers`.
        """
        while self._evicted:  # read past evicted steps, whose frames stored steps may share
            at_once = CHUNK_BYTES * self._references.rows // (self.nbytes + 1)
            count = min(max(at_once, 1), 1 << 14, self._evicted)
            self._read(count, with_older=False)
            self._evicted -= count
        return self._read(steps, with_older)

    def _read(self, steps: int, with_older: bool) -> Entries:
        numbers, first = self._references.read(steps), self._frames_read
        count = max(int(numbers.max()) + 1 - first, 0)
        self._frames_read += count
        if self._ends:
            sizes = np.diff(self._ends.read(count), prepend=self._bytes_read)
            data = self._data.read(int(sizes.sum()))
            self._bytes_read += len(data)
        else:
            sizes = np.full(count, self._size, INT64)
            data = self._data.read(count).reshape(-1)
        if not with_older:
            return Entries(data, sizes, numbers[:0])

        # With many streams, most frames were first used in earlier runs. Such frames lie close
        # together, so they are read in spans, which include the small gaps between them.
        is_old = numbers < first
        old = np.unique(numbers[is_old])
        spans = np.split(old, np.flatnonzero(np.diff(old) > MAX_GAP) + 1) if old.size else []
        read = np.concatenate([old[:0], *(np.arange(span[0], span[-1] + 1) for span in spans)])
        numbers[is_old] = first + count + read.searchsorted(numbers[is_old])
        parts = [(data, sizes), *(self._peek(int(span[0]), int(span[-1]) + 1) for span in spans)]
        all_data, all_sizes = zip(*parts, strict=True)
        joined = np.concatenate(all_data, out=_kernel.empty_bytes(sum(map(len, all_data))))
        return Entries(joined, np.concatenate(all_sizes), numbers - first)

    def _peek(self, first: int, end: int) -> tuple[Array, Array]:
        """The bytes and the sizes of frames that have been verified already."""
        if not self._ends:
            sizes = np.full(end - first, self._size, INT64)
            return self._data.peek(first, end - first).reshape(-1), sizes
        start = self._ends.peek(first - 1, 1).item() if first else 0
        ends = self._ends.peek(first, end - first)
        return self._data.peek(start, int(ends[-1]) - start), np.diff(ends, prepend=start)


class ItemReader(LogReader):
    def __init__(self, container: Container, items: ItemField, steps: int) -> None:
        sizes = range(0, _kernel.MAX_ITEM_BYTES + 1, unit_bytes(items.obs))
        super().__init__(container, log_name(items), steps, 1, sizes)
        self.items = items

    def read(self, steps: int, with_older: bool = True) -> Entries:
        frames = super().read(steps, with_older)
        if self.items.obs.dtype == TEXT:
            try:
                decode_texts(frames.data, offsets_of(frames.sizes), (-1,))
            except UnicodeDecodeError:
                self._data.require(False, "has text that isn't UTF-8")
        return frames


class FrameReader(LogReader):
    def __init__(
        self, container: Container, framed: FrameField, steps: int, compressed: bool
    ) -> None:
        name, size = log_name(framed), framed.stack.frame_bytes
        sizes = range(1, size + size // 256 + 65) if compressed else size
        super().__init__(container, name, steps, framed.stack.frames, sizes)
        self.framed = framed
        self.dictionary: list[bytes] = []
        if compressed:
            stored = container.column(dictionary_name(framed), UINT8, None)
            frames, rest = divmod(stored.rows, size)
            fits = bool(steps) <= frames <= _kernel.MAX_DICTIONARY_FRAMES and not rest
            require(fits, f"{stored.name} has the wrong size")
            rows = stored.read(stored.rows).reshape(frames, size)
            self.dictionary = [row.tobytes() for row in rows]

    def decoded(self, frames: Entries) -> Array:
        """The frames' bytes, decompressed if need be."""
        return self._decode(frames.data, len(frames.sizes)) if self._ends else frames.data

    @cached_property
    def _decode(self) -> Callable[[Array, int], Array]:
        from relive._core.codec import Codec  # needs an optional package

        return Codec(b"".join(self.dictionary), self.framed.stack.frame_bytes).decode

    def as_stacks(self, frames: Entries) -> list[Any]:
        """`obs` and `next_obs` as whole arrays."""
        field, data = self.framed.obs, self.decoded(frames)
        halves = (frames.numbers[:, half].copy() for half in (0, 1))
        joined = (
            _kernel.join_frames(data, len(frames.sizes), h, *self.framed.stack) for h in halves
        )
        return [half.view(field.dtype).reshape(-1, *field.shape) for half in joined]
