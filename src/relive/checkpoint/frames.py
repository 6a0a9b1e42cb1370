"""Reads one channel's frames from a checkpoint, a run of steps at a time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from relive import _kernel
from relive.casting import INT64, UINT8, Array
from relive.checkpoint.archive import Archive, Column, require
from relive.checkpoint.manifest import column_name
from relive.storage.layout import Channel

if TYPE_CHECKING:
    from relive.storage.codec import Codec


@dataclass
class Frames:
    """The frames that a run of steps refers to, end to end in `data`."""

    data: Array
    sizes: Array
    numbers: Array  # (steps, 2, depth): the frames of each step's obs and next_obs

    def as_pieces(self) -> list[tuple[Array, Array, Array]]:
        """`obs` and `next_obs` as a pen takes frames."""
        starts = self.sizes.cumsum() - self.sizes
        halves = (self.numbers[:, half].ravel() for half in (0, 1))
        return [(self.data, starts[numbers], self.sizes[numbers]) for numbers in halves]


class FrameReader:
    def __init__(self, archive: Archive, channel: Channel, steps: int, compressed: bool) -> None:
        name, stack = f"frames/{column_name(channel.obs)}", channel.stack
        self.channel = channel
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
        for piece in references.pieces():
            numbers = piece.ravel()
            so_far = np.maximum.accumulate(np.concatenate([[highest], numbers]))
            in_range = (numbers >= 0) & (numbers <= so_far[:-1] + 1)
            references.require(in_range.all(), "has a reference out of range")
            highest = so_far[-1]
        references.require(
            highest + 1 == (self._ends or self._data).rows, "doesn't match the frames"
        )
        if self._ends:
            size, end = self.channel.stack.frame_bytes, 0
            for ends in self._ends.pieces():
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
            sizes = np.full(count, self.channel.stack.frame_bytes, INT64)
            data = self._data.read(count).reshape(-1)
        if not with_older:
            return Frames(data, sizes, numbers[:0])

        is_old = numbers < first
        older, places = np.unique(numbers[is_old], return_inverse=True)
        numbers -= first
        numbers[is_old] = count + places
        pieces = [self._peek(number) for number in older.tolist()]
        all_sizes = np.concatenate([sizes, np.array(list(map(len, pieces)), INT64)])
        joined = _kernel.empty_bytes(int(all_sizes.sum()))
        return Frames(np.concatenate([data, *pieces], out=joined), all_sizes, numbers)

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
            from relive.storage.codec import Codec

            self._codec = Codec(self.dictionary)
        return self._codec.decode(frames.data, len(frames.sizes))

    def as_stacks(self, frames: Frames) -> list[Any]:
        """`obs` and `next_obs` as whole arrays."""
        field, data = self.channel.obs, self.decoded(frames)
        halves = (frames.numbers[:, half].copy() for half in (0, 1))
        joined = (
            _kernel.join_frames(data, len(frames.sizes), h, *self.channel.stack) for h in halves
        )
        return [half.view(field.dtype).reshape(-1, *field.shape) for half in joined]
