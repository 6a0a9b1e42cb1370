"""Reads one frame field's frames from a checkpoint, a run of steps at a time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from relive import _kernel
from relive._checkpoint.manifest import column_name
from relive._checkpoint.zip_file import Column, ZipReader, require
from relive._storage.layout import FrameField
from relive._storage.protocol import SeparateFrames
from relive._util.casting import INT64, UINT8, Array

if TYPE_CHECKING:
    from relive._storage.codec import Codec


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


class FrameReader:
    def __init__(
        self, archive: ZipReader, framed: FrameField, steps: int, compressed: bool
    ) -> None:
        name, stack = f"frames/{column_name(framed.obs)}", framed.stack
        self.framed = framed
        self._codec: Codec | None = None
        self._references = Column(archive, f"{name}/references", INT64, steps, (2, stack.frames))
        self._ends, self.dictionary = None, b""
        if compressed:
            self._ends = Column(archive, f"{name}/ends", INT64, None)
            self._data = Column(archive, f"{name}/data", UINT8, None)
            stored = Column(archive, f"{name}/dictionary", UINT8, None)
            allowed = (stack.frame_bytes,) if steps else (0, stack.frame_bytes)
            require(stored.rows in allowed, f"{stored.name} has the wrong size")
            self.dictionary = stored.read(stored.rows).tobytes()
        else:
            self._data = Column(archive, f"{name}/data", UINT8, None, (stack.frame_bytes,))
        self._frames_read = self._bytes_read = 0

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
        if self._ends:
            size, end = self.framed.stack.frame_bytes, 0
            for ends in self._ends.chunks():
                sizes = np.diff(ends, prepend=end)
                possible = (ends > 0) & (sizes > 0) & (sizes <= size + size // 256 + 64)
                self._ends.require(possible.all(), "has a frame of an impossible size")
                end = ends[-1]
            self._ends.require(end == self._data.rows, "doesn't match the frames")

    def read(self, steps: int, with_older: bool = True) -> Frames:
        """Without `with_older`, only the frames that these steps bring in, and no `numbers`."""
        numbers, first = self._references.read(steps), self._frames_read
        count = max(int(numbers.max()) + 1 - first, 0)
        self._frames_read += count
        if self._ends:
            sizes = np.diff(self._ends.read(count), prepend=self._bytes_read)
            data = self._data.read(int(sizes.sum()))
            self._bytes_read += len(data)
        else:
            sizes = np.full(count, self.framed.stack.frame_bytes, INT64)
            data = self._data.read(count).reshape(-1)
        if not with_older:
            return Frames(data, sizes, numbers[:0])

        is_old = numbers < first
        older, places = np.unique(numbers[is_old], return_inverse=True)
        numbers -= first
        numbers[is_old] = count + places
        old_frames = [self._peek(number) for number in older.tolist()]
        all_sizes = np.concatenate([sizes, np.array(list(map(len, old_frames)), INT64)])
        joined = _kernel.empty_bytes(int(all_sizes.sum()))
        return Frames(np.concatenate([data, *old_frames], out=joined), all_sizes, numbers)

    def _peek(self, number: int) -> Array:
        if not self._ends:
            return self._data.peek(number, 1).reshape(-1)
        start = self._ends.peek(number - 1, 1).item() if number else 0
        return self._data.peek(start, self._ends.peek(number, 1).item() - start)

    def decoded(self, frames: Frames) -> Array:
        """The frames' own bytes."""
        if not self._ends:
            return frames.data
        if self._codec is None:
            from relive._storage.codec import Codec

            self._codec = Codec(self.dictionary)
        return self._codec.decode(frames.data, len(frames.sizes))

    def as_stacks(self, frames: Frames) -> list[Any]:
        """`obs` and `next_obs` as whole arrays."""
        field, data = self.framed.obs, self.decoded(frames)
        halves = (frames.numbers[:, half].copy() for half in (0, 1))
        joined = (
            _kernel.join_frames(data, len(frames.sizes), h, *self.framed.stack) for h in halves
        )
        return [half.view(field.dtype).reshape(-1, *field.shape) for half in joined]
