"""Holds an iterator's episodes, since a read goes over them twice: first to count the steps."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import IO, Any

import numpy as np

from relive._util.casting import Array, is_tensor, to_array

LEAST_ROW_BYTES = 1024  # arrays with smaller rows stay in memory


@contextmanager
def spooled(episodes: Iterable[Any], scratch_dir: Any) -> Iterator[list[Any]]:
    """Copies each episode, whose arrays the iterator may use again. Large ones go to a file."""

    def held(name: str, node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: held(f"{name}/{key}", node[key]) for key in node}
        try:
            array = to_array(name, node) if is_tensor(node) else np.asarray(node)
        except ValueError:  # the rows differ in length
            return [np.array(row) for row in node]
        is_large = array.ndim > 1 and array[:1].nbytes >= LEAST_ROW_BYTES
        return Spooled(file, array) if is_large and not array.dtype.hasobject else array.copy()

    with tempfile.TemporaryFile(dir=scratch_dir and os.path.expanduser(scratch_dir)) as file:
        yield [
            held(f"episode {number}", episode)
            if isinstance(episode, Mapping)
            else deepcopy(episode)
            for number, episode in enumerate(episodes)
        ]


class Spooled:
    """An array that has been appended to a file."""

    def __init__(self, file: IO[bytes], array: Array) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._file, self._offset = file, file.seek(0, 2)
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._offset + start * row_bytes)
        data = self._file.read((stop - start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])
