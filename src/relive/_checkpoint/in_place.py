"""Reads frames from a checkpoint's file whenever a draw needs them.

The file is read, and not mapped. A process that touches a mapping of a file that someone has cut
short is killed, while a read just fails. The system's cache is shared between processes either way.
"""

import os
import weakref
from io import FileIO

import numpy as np

from relive import _kernel
from relive._checkpoint.frames import FrameReader
from relive._util.casting import INT64, Array
from relive._util.system import read_at
from relive.errors import CheckpointError
from relive.ragged import offsets_of


class OpenFrames:
    """A `FramesInFile`, for a checkpoint whose references and offsets have been checked."""

    def __init__(self, reader: FrameReader) -> None:
        piece, self._bounds = reader.place_in_file()
        self.dictionary, self._path = reader.dictionary, piece.file.name
        self._start, self._frame_bytes = piece.start, reader.framed.stack.frame_bytes
        self._decompress = None if self._bounds is None else reader.decompress
        # Keeps the descriptor, since a later save may put another file at the path.
        self._file = FileIO(os.dup(piece.file.fileno()))
        self.close = weakref.finalize(self, self._file.close)
        self._version = self._current_version()

    def sizes(self, numbers: Array) -> Array:
        starts, ends = self._extents(numbers)
        sizes: Array = ends - starts
        return sizes

    def stored(self, numbers: Array) -> Array:
        starts, ends = self._extents(numbers)
        places = offsets_of(ends - starts)
        data = _kernel.empty_bytes(int(places[-1]))
        # Frames that follow each other, as those of a stack do, take one read.
        firsts = np.flatnonzero(starts != np.append(-1, ends[:-1]))
        begins, view = places[firsts].tolist(), data.data
        for start, at, end in zip(
            starts[firsts].tolist(), begins, [*begins[1:], len(data)], strict=False
        ):
            while at < end and (count := read_at(self._file, view[at:end], self._start + start)):
                start, at = start + count, at + count
            if at < end:
                raise CheckpointError(f"{self._path}: the file was cut short while it was open")
        if self._current_version() != self._version:
            raise CheckpointError(f"{self._path}: the file was altered while it was open in place")
        return data

    def decode(self, numbers: Array, count: int) -> Array:
        data = self.stored(numbers)
        return self._decompress(data, count) if self._decompress else data

    def _extents(self, numbers: Array) -> tuple[Array, Array]:
        numbers = numbers.view(INT64)
        if self._bounds is None:
            return numbers * self._frame_bytes, (numbers + 1) * self._frame_bytes
        return self._bounds[numbers], self._bounds[numbers + 1]

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
