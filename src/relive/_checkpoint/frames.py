"""Reads one field's frames or items from a checkpoint, a run of steps at a time."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from relive._core.codec import Codec

MAX_GAP = 8  # frames


@dataclass
class Frames:
    """The frames that a run of steps refers to, end to end in `data`."""

    data: Array
    sizes: Array
    numbers: Array  # (steps, 2, depth): the frames of each step's obs and next_obs

    def separate(self) -> list[SeparateFrames]:
        """`obs` and `next_obs` frame by frame, as they are stored."""
        starts = self.sizes.cumsum() - self.sizes
        halves = (self.numbers[:, half].ravel() for half in (0, 1))
        return [SeparateFrames(self.data, starts[half], self.sizes[half]) for half in halves]


class LogReader:
    """Numbered entries that steps refer to: frames, or the items of a ragged field."""

    def __init__(
        self, container: Container, name: str, steps: int, depth: int, size: int | range
    ) -> None:
        """`size` is that of every entry, or the sizes that one may have."""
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
        """Every frame is brought in by a step, in order, and has a possible size. It uses up the
        reader.
        """
        references, highest = self._references, -1
        for chunk in references.chunks():
            numbers = chunk.ravel()
            so_far = np.maximum.accumulate(np.concatenate([[highest], numbers]))
            in_range = (numbers >= 0) & (numbers <= so_far[:-1] + 1)
            references.require(in_range.all(), "has a reference out of range")
            highest = so_far[-1]
        references.require(
            highest + 1 == (self._ends or self._data).rows, "doesn't match the frames"
        )
        if self._ends and isinstance(allowed := self._size, range):
            end = 0
            for ends in self._ends.chunks():
                sizes = np.diff(ends, prepend=end)
                possible = (ends >= 0) & (sizes >= allowed.start) & (sizes < allowed.stop)
                possible &= sizes % allowed.step == 0
                self._ends.require(possible.all(), "has a frame of an impossible size")
                end = ends[-1]
            self._ends.require(end == self._data.rows, "doesn't match the frames")

    def read(self, steps: int, with_older: bool = True) -> Frames:
        """Without `with_older`, only the frames that these steps bring in, and no `numbers`."""
        while self._evicted:  # stored steps may share their frames
            at_once = CHUNK_BYTES * self._references.rows // (self.nbytes + 1)
            count = min(max(at_once, 1), 1 << 14, self._evicted)
            self._read(count, with_older=False)
            self._evicted -= count
        return self._read(steps, with_older)

    def _read(self, steps: int, with_older: bool) -> Frames:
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
            return Frames(data, sizes, numbers[:0])

        # With many streams, most frames were brought in by earlier runs. Those lie close together,
        # so they are read in spans, with whatever lies in the small gaps between them.
        is_old = numbers < first
        old = np.unique(numbers[is_old])
        spans = np.split(old, np.flatnonzero(np.diff(old) > MAX_GAP) + 1) if old.size else []
        read = np.concatenate([old[:0], *(np.arange(span[0], span[-1] + 1) for span in spans)])
        numbers[is_old] = first + count + read.searchsorted(numbers[is_old])
        parts = [(data, sizes), *(self._peek(int(span[0]), int(span[-1]) + 1) for span in spans)]
        all_data, all_sizes = zip(*parts, strict=True)
        joined = np.concatenate(all_data, out=_kernel.empty_bytes(sum(map(len, all_data))))
        return Frames(joined, np.concatenate(all_sizes), numbers - first)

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

    def read(self, steps: int, with_older: bool = True) -> Frames:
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
        self._codec: Codec | None = None
        self.dictionary: list[bytes] = []
        if compressed:
            stored = container.column(dictionary_name(framed), UINT8, None)
            frames, rest = divmod(stored.rows, size)
            fits = bool(steps) <= frames <= _kernel.MAX_DICTIONARY_FRAMES and not rest
            require(fits, f"{stored.name} has the wrong size")
            self.dictionary = [
                row.tobytes() for row in stored.read(stored.rows).reshape(frames, size)
            ]

    def decoded(self, frames: Frames) -> Array:
        """The frames' own bytes."""
        if not self._ends:
            return frames.data
        if self._codec is None:
            from relive._core.codec import Codec

            self._codec = Codec(b"".join(self.dictionary), self.framed.stack.frame_bytes)
        return self._codec.decode(frames.data, len(frames.sizes))

    def as_stacks(self, frames: Frames) -> list[Any]:
        """`obs` and `next_obs` as whole arrays."""
        field, data = self.framed.obs, self.decoded(frames)
        halves = (frames.numbers[:, half].copy() for half in (0, 1))
        joined = (
            _kernel.join_frames(data, len(frames.sizes), h, *self.framed.stack) for h in halves
        )
        return [half.view(field.dtype).reshape(-1, *field.shape) for half in joined]
