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
from relive._checkpoint.pieces import CHUNK_BYTES, Piece, require
from relive._core.row_format import FrameField, ItemField
from relive._core.saved import SeparateFrames
from relive._schema.fields import unit_bytes
from relive._schema.items import TEXT, decode_texts
from relive._util.casting import INT64, UINT8, Array
from relive.ragged import offsets_of

MAX_GAP = 8  # frames this close together are fetched in one read
SMALL_GAP_BYTES = 64  # likewise for items
ENDS_AT_ONCE = 1 << 12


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
        self._steps_read = self._frames_read = self._bytes_read = 0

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
        self._skip_evicted()
        return self._read(steps, with_older)

    def steps_that_fit(self, steps: int, with_older: bool) -> int:
        """How many of the next `steps` one `read` can take in bounded memory. At least one."""
        self._skip_evicted()
        return self._fit(steps, with_older)

    def _skip_evicted(self) -> None:
        """Reads past a folder's evicted steps, whose entries stored steps may share."""
        while self._evicted:
            count = self._fit(min(self._evicted, 1 << 14), with_older=False)
            self._read(count, with_older=False)
            self._evicted -= count

    def _fit(self, steps: int, with_older: bool) -> int:
        numbers = self._references.peek(self._steps_read, steps).reshape(steps, -1)
        first = self._frames_read
        # For each step, the count of the entries that it and the steps before it are first to use.
        counts = (np.maximum.accumulate(numbers.ravel()) + 1 - first).clip(0)
        counts = counts[numbers.shape[1] - 1 :: numbers.shape[1]]
        if not self._ends:
            return _within_budget(counts * self._size)
        ends = np.append(self._bytes_read, self._ends.peek(first, int(counts[-1])))
        totals = ends[counts] - self._bytes_read
        steps = _within_budget(totals)
        if not with_older:
            return steps
        is_old = numbers[:steps] < first
        old, uses = np.unique(numbers[:steps][is_old], return_index=True)
        starts, stops = self._bounds(old)
        old_bytes = np.bincount(is_old.nonzero()[0][uses], stops - starts, steps)
        return _within_budget(totals[:steps] + old_bytes.cumsum())

    def _bounds(self, numbers: Array) -> tuple[Array, Array]:
        """Where these entries of varying size start and stop. `numbers` must ascend."""
        assert self._ends
        bounds = [np.empty((2, 0), INT64)]
        for some in _split(numbers, np.diff(numbers // ENDS_AT_ONCE) > 0):
            first = max(int(some[0]) - 1, 0)
            ends = np.append(0, self._ends.peek(first, int(some[-1]) + 1 - first))
            bounds.append(ends[np.stack([some, some + 1]) - first])
        starts, stops = np.concatenate(bounds, axis=1)
        return starts, stops

    def _are_apart(self, numbers: Array) -> Array:
        """Tells for each pair of neighbouring entries whether they need separate reads."""
        return np.diff(numbers) > MAX_GAP

    def _read(self, steps: int, with_older: bool) -> Entries:
        numbers, first = self._references.read(steps), self._frames_read
        count = max(int(numbers.max()) + 1 - first, 0)
        self._steps_read += steps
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
        if not old.size:
            return Entries(data, sizes, numbers - first)
        spans = _split(old, self._are_apart(old))
        read = np.concatenate([np.arange(span[0], span[-1] + 1) for span in spans])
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


def _within_budget(totals: Array) -> int:
    """How many steps to read, given the bytes up to each. The first step may have any size."""
    return int(totals.searchsorted(totals[0] + 2 * CHUNK_BYTES, "right"))


def _split(numbers: Array, are_apart: Array) -> list[Array]:
    return np.split(numbers, np.flatnonzero(are_apart) + 1) if numbers.size else []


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

    def _are_apart(self, numbers: Array) -> Array:
        """An item in a gap may have any size, so the gap's bytes count too."""
        starts, stops = self._bounds(numbers)
        is_large = starts[1:] - stops[:-1] > (stops - starts)[1:] + SMALL_GAP_BYTES
        apart: Array = super()._are_apart(numbers) | is_large
        return apart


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
        return self.decompress(frames.data, len(frames.sizes)) if self._ends else frames.data

    @cached_property
    def decompress(self) -> Callable[[Array, int], Array]:
        from relive._core.codec import Codec  # needs an optional package

        return Codec(b"".join(self.dictionary), self.framed.stack.frame_bytes).decode

    def read_numbers(self, steps: int) -> Entries:
        """As `read`, but with each frame's number in place of its bytes. Not for a folder."""
        distinct, places = np.unique(numbers := self._references.read(steps), return_inverse=True)
        sizes = np.full(len(distinct), INT64.itemsize, INT64)
        return Entries(distinct.view(UINT8), sizes, places.reshape(numbers.shape))

    def place_in_file(self) -> tuple[Piece, Array | None]:
        """Where a single file has the frames and, if they are compressed, each one's bounds."""
        bounds = np.append(0, self._ends.peek(0, self._ends.rows)) if self._ends else None
        return self._data.only_piece(), bounds

    def as_stacks(self, frames: Entries) -> list[Any]:
        """`obs` and `next_obs` as whole arrays."""
        field, data = self.framed.obs, self.decoded(frames)
        halves = (frames.numbers[:, half].copy() for half in (0, 1))
        joined = (
            _kernel.join_frames(data, len(frames.sizes), h, *self.framed.stack) for h in halves
        )
        return [half.view(field.dtype).reshape(-1, *field.shape) for half in joined]
