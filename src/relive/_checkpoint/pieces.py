"""Columns whose bytes lie in one piece of a file or in many, each piece under a checksum."""

import io
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from relive import _kernel
from relive._util.casting import Array
from relive.errors import CheckpointError

CHUNK_BYTES = 4 << 20

Adjust: TypeAlias = Callable[[int, Array], None]


def write_pieces(file: BinaryIO, pieces: Sequence[tuple[Array, int, int]]) -> list[int]:
    """Writes each `(array, offset, checksum so far)`, and returns the checksums after them."""
    if not isinstance(file, io.BytesIO):
        return _kernel.write_pieces(file.fileno(), pieces)
    for array, offset, _ in pieces:
        file.seek(offset)
        file.write(array.reshape(-1).view(np.uint8).data)
    return _kernel.write_pieces(None, pieces)


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise CheckpointError(f"the file is inconsistent: {problem}")


class Piece(NamedTuple):
    file: BinaryIO
    start: int
    size: int
    checksum: int
    before: int = 0  # the checksum of a header that `checksum` covers too


class Member:
    """One array of a checkpoint, as the bytes of its pieces laid end to end."""

    def __init__(self, name: str, pieces: Sequence[Piece]) -> None:
        self.all_pieces = pieces
        self.name, self._pieces = name, [piece for piece in pieces if piece.size]
        self._starts = list(accumulate((piece.size for piece in self._pieces), initial=0))
        self.size = self._starts[-1]
        if any(piece.checksum != piece.before for piece in pieces if not piece.size):
            raise self._altered()

    def read(self, start: int, count: int) -> Array:
        """Reads any range of the bytes, without verifying them."""
        data = _kernel.empty_bytes(count)
        for piece, offset, part in self._parts(start, data):
            piece.file.seek(piece.start + offset)
            if piece.file.readinto(part) != len(part):  # type: ignore[attr-defined]
                raise CheckpointError("the file was cut short while it was being read")
        return data

    def read_all(self) -> Array:
        """Reads and verifies the whole member."""
        self.verify(0, data := self.read(0, self.size), 0)
        return data

    def verify(self, start: int, data: Array, checksum: int) -> int:
        """Verifies bytes that are read in order. Returns the `checksum` for the next call."""
        for piece, offset, part in self._parts(start, data):
            checksum = _kernel.crc32(part, checksum if offset else piece.before)
            if offset + len(part) == piece.size and checksum != piece.checksum:
                raise self._altered()
        return checksum

    def check(self, end: int | None = None) -> int:
        """Verifies the member, or its bytes up to `end`. Returns the checksum so far."""
        checksum, end = 0, self.size if end is None else end
        for start in range(0, end, CHUNK_BYTES):
            checksum = self.verify(start, self.read(start, min(CHUNK_BYTES, end - start)), checksum)
        return checksum

    def _parts(self, start: int, data: Array) -> Iterator[tuple[Piece, int, Array]]:
        number, done = bisect_right(self._starts, start) - 1, 0
        while done < len(data):
            piece, offset = self._pieces[number], start + done - self._starts[number]
            yield piece, offset, data[done : done + piece.size - offset]
            number, done = number + 1, done + piece.size - offset

    def _altered(self) -> CheckpointError:
        return CheckpointError(
            f"the file has been altered: the checksum of {self.name} doesn't match"
        )


class Column:
    """A member's rows. Reading all of them in order verifies the checksums.

    Args:
        rows: How many there must be, or None for any number.
        skipped: Rows that precede `rows` in the member, and are only verified.
        adjust: Called with the first row's number and the rows read, to change them in place.
    """

    def __init__(
        self,
        member: Member,
        dtype: np.dtype[Any],
        rows: int | None,
        shape: tuple[int, ...] = (),
        skipped: int = 0,
        adjust: Adjust = lambda first, rows: None,
    ) -> None:
        self.name, self.dtype, self.shape = member.name, dtype, shape
        self._member, self._adjust = member, adjust
        self._row_bytes = math.prod(shape) * dtype.itemsize
        self.rows = member.size // self._row_bytes if rows is None else rows
        self._start, self._next_row, self._checksum = skipped * self._row_bytes, 0, 0
        fits = member.size == self._start + self.rows * self._row_bytes
        self.require(fits, f"isn't {dtype}{[self.rows, *shape]}")

    def check(self) -> None:
        self._member.check()

    def only_piece(self) -> Piece:
        (piece,) = self._member.all_pieces
        return piece

    def require(self, condition: Any, problem: str) -> None:
        """Raises unless the condition holds. A wrong checksum is reported before `problem`."""
        if not condition:
            self.check()
            require(False, f"{self.name} {problem}")

    def chunks(self) -> Iterator[Array]:
        size = max(CHUNK_BYTES // max(self._row_bytes, 1), 1)
        while self._next_row < self.rows:
            yield self.read(min(size, self.rows - self._next_row))

    def read(self, count: int) -> Array:
        """Reads and verifies the next rows."""
        first = self._next_row
        start, data = self._bytes(first, count)
        before = self._checksum if first else self._member.check(start)
        self._next_row, self._checksum = first + count, self._member.verify(start, data, before)
        return self._as_rows(first, count, data)

    def peek(self, first: int, count: int) -> Array:
        """Reads any rows, without verifying them."""
        return self._as_rows(first, count, self._bytes(first, count)[1])

    def _bytes(self, first: int, count: int) -> tuple[int, Array]:
        self.require(0 <= first <= first + count <= self.rows, "has too few rows")
        start = self._start + first * self._row_bytes
        return start, self._member.read(start, count * self._row_bytes)

    def _as_rows(self, first: int, count: int, data: Array) -> Array:
        rows: Array = np.ndarray((count, *self.shape), self.dtype, data)
        self._adjust(first, rows)
        return rows
