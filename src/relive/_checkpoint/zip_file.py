"""A zip of uncompressed `.npy` members, written and read in chunks."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from relive import _kernel
from relive._util.casting import Array
from relive.errors import CheckpointError

CHUNK_BYTES = 4 << 20
LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the sizes of the name and the extra


def write_zip(file: BinaryIO, write: Callable[[zipfile.ZipFile], None]) -> None:
    archive = zipfile.ZipFile(file, "w")
    try:
        write(archive)
        archive.close()
    finally:
        archive.fp = None  # closing one that was cut off would raise, and hide the reason


def write_member(
    archive: zipfile.ZipFile,
    name: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    chunks: Iterable[Array],
) -> None:
    """`chunks` are contiguous, and together have the member's bytes."""
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(member, header)
        for chunk in chunks:
            member.write(chunk.reshape(-1).view(np.uint8).data)


class ZipReader:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = file.seek(0, io.SEEK_END)
        if self.size == 0:
            raise CheckpointError("the file is empty")
        file.seek(0)
        if not b"PK\3\4".startswith(file.read(4)):
            raise CheckpointError("this is not a relive checkpoint")
        try:
            self.entries = {entry.filename: entry for entry in zipfile.ZipFile(file).infolist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
            raise CheckpointError(
                "the file is cut short, or the table of contents at its end is damaged"
            ) from error

    def locate(self, name: str) -> tuple[int, zipfile.ZipInfo]:
        """Where a member's bytes start, all of which lie within the file."""
        entry = self.entries.get(name)
        if entry is None:
            raise CheckpointError(f"the file is damaged: {name} is missing")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{name} is compressed: the file is damaged, or was zipped anew")
        signature, *sizes = LOCAL_HEADER.unpack(
            self.read(entry.header_offset, LOCAL_HEADER.size).data
        )
        start = entry.header_offset + LOCAL_HEADER.size + sum(sizes)
        if signature != b"PK\3\4" or start + entry.file_size > self.size:
            raise CheckpointError(f"the file is damaged: {name} is not where it should be")
        return start, entry

    def read(self, start: int, count: int) -> Array:
        if not 0 <= start <= start + count <= self.size:
            raise CheckpointError("the file is cut short, or its table of contents is damaged")
        data = _kernel.empty_bytes(count)
        self.file.seek(start)
        if self.file.readinto(data) != count:  # type: ignore[attr-defined]
            raise CheckpointError("the file was cut short while it was being read")
        return data

    def check(self, name: str) -> None:
        """Verifies a whole member's checksum."""
        start, entry = self.locate(name)
        checksum, end = 0, start + entry.file_size
        for at in range(start, end, CHUNK_BYTES):
            checksum = zlib.crc32(self.read(at, min(CHUNK_BYTES, end - at)).data, checksum)
        if checksum != entry.CRC:
            raise checksum_error(name)


def checksum_error(name: str) -> CheckpointError:
    return CheckpointError(f"the file has been altered: the checksum of {name} doesn't match")


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise CheckpointError(f"the file is inconsistent: {problem}")


class Column:
    """A member's rows. Reading all of them in order verifies the checksum."""

    def __init__(
        self,
        archive: ZipReader,
        name: str,
        dtype: np.dtype[Any],
        rows: int | None,
        shape: tuple[int, ...] = (),
    ) -> None:
        """The member must have this dtype and the shape `(rows, *shape)`. None is any number."""
        self.name, self.dtype, self.shape = f"{name}.npy", dtype, shape
        self._archive, self._row_bytes = archive, math.prod(shape) * dtype.itemsize
        start, self._entry = archive.locate(self.name)
        prefix = io.BytesIO(archive.read(start, min(self._entry.file_size, 1024)).data)
        try:
            npy.read_magic(prefix)
            found_shape, fortran_order, found_dtype = npy.read_array_header_1_0(prefix)
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError):
            found_shape, fortran_order, found_dtype = (), False, dtype
        self.rows = found_shape[0] if rows is None and found_shape else rows or 0
        self._start = start + prefix.tell()
        data_bytes = self._entry.file_size - prefix.tell()
        found = found_shape, fortran_order, found_dtype, data_bytes
        expected = (self.rows, *shape), False, dtype, self.rows * self._row_bytes
        self.require(found == expected, f"isn't {dtype}{[self.rows, *shape]}")
        self._next_row, self._checksum = 0, zlib.crc32(prefix.getbuffer()[: prefix.tell()])
        if not self.rows:
            self.read(0)

    def require(self, condition: Any, problem: str) -> None:
        """A problem is put down to damage if the checksum is wrong too."""
        if not condition:
            self._archive.check(self.name)
            require(False, f"{self.name} {problem}")

    def chunks(self) -> Iterator[Array]:
        size = max(CHUNK_BYTES // max(self._row_bytes, 1), 1)
        while self._next_row < self.rows:
            yield self.read(min(size, self.rows - self._next_row))

    def read(self, count: int) -> Array:
        """The next rows."""
        rows = self.peek(self._next_row, count)
        self._next_row += count
        self._checksum = zlib.crc32(rows.reshape(-1).view(np.uint8).data, self._checksum)
        if self._next_row == self.rows and self._checksum != self._entry.CRC:
            raise checksum_error(self.name)
        return rows

    def peek(self, first: int, count: int) -> Array:
        """Any rows, unverified."""
        self.require(0 <= first <= first + count <= self.rows, "has too few rows")
        data = self._archive.read(self._start + first * self._row_bytes, count * self._row_bytes)
        return np.ndarray((count, *self.shape), self.dtype, data)
