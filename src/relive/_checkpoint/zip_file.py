"""A zip of a manifest and uncompressed `.npy` members, written and read in pieces."""

import io
import math
import struct
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from tokenize import TokenError
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.lib import format as npy

from relive import _kernel
from relive._checkpoint.manifest import MAX_BYTES, NAME, Manifest, parse_json
from relive._checkpoint.pieces import Column, Member, Piece, require, write_pieces
from relive._util.casting import UINT8, Array
from relive.errors import CheckpointError

Shapes: TypeAlias = dict[str, tuple[np.dtype[Any], tuple[int, ...]]]

LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the sizes of the name and the extra
# The zip version, the date 1980-01-01, and the size that means "see the extra field".
ZIP64, FIRST_DAY, IN_THE_EXTRA = 45, 33, 0xFFFFFFFF


@dataclass
class _Entry:
    name: bytes
    offset: int
    start: bytes  # the `.npy` header, or the whole text of the manifest
    size: int
    checksum: int
    position: int = 0  # where in the file the member's next bytes go

    def header(self, is_local: bool) -> bytes:
        """The local header, which precedes the member, or its entry in the table of contents."""
        large = (self.size, self.size) if is_local else (self.size, self.size, self.offset)
        extra = struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large)
        sizes = IN_THE_EXTRA, IN_THE_EXTRA, len(self.name), len(extra)
        common = struct.pack("<5H3L2H", ZIP64, 0, 0, 0, FIRST_DAY, self.checksum, *sizes)
        if is_local:
            return b"PK\3\4" + common + self.name + extra
        place = struct.pack("<10xL", IN_THE_EXTRA)
        return b"PK\1\2" + struct.pack("<H", ZIP64) + common + place + self.name + extra


class ZipWriter:
    """Fills all the members side by side, which `zipfile` can't."""

    def __init__(self, file: BinaryIO, manifest: str, shapes: Shapes) -> None:
        self._file, self.size = file, 0
        self._entries = {NAME: self._place(NAME, manifest.encode(), 0)}
        for name, (dtype, shape) in shapes.items():
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(start := io.BytesIO(), header)
            row_bytes = math.prod(shape) * dtype.itemsize
            self._entries[name] = self._place(f"{name}.npy", start.getvalue(), row_bytes)

    def _place(self, name: str, start: bytes, rest: int) -> _Entry:
        checksum = _kernel.crc32(np.frombuffer(start, UINT8))
        entry = _Entry(name.encode(), self.size, start, len(start) + rest, checksum)
        entry.position = self.size + len(entry.header(True)) + len(start)
        self.size = entry.position + rest
        return entry

    def append(self, arrays: Mapping[str, Array]) -> int:
        """Appends each array to the member of its name, if any. Returns the bytes written."""
        given = [(entry, arrays[name]) for name, entry in self._entries.items() if name in arrays]
        pieces = [(array, entry.position, entry.checksum) for entry, array in given]
        for (entry, array), checksum in zip(given, write_pieces(self._file, pieces), strict=True):
            entry.position, entry.checksum = entry.position + array.nbytes, checksum
        return sum(array.nbytes for _, array in given)

    def finish(self) -> None:
        entries = list(self._entries.values())
        ends = [*(entry.offset for entry in entries[1:]), self.size]
        assert [entry.position for entry in entries] == ends, "a member's size was misjudged"
        table, count = b"".join(entry.header(False) for entry in entries), len(entries)
        where = count, count, len(table), self.size
        end = struct.pack("<4sQ2H8x4Q", b"PK\6\6", 44, ZIP64, ZIP64, *where)
        end += struct.pack("<4s4xQL", b"PK\6\7", self.size + len(table), 1)
        end += b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2)
        texts = {entry.offset: entry.header(True) + entry.start for entry in entries}
        texts[self.size] = table + end
        write_pieces(self._file, [(np.frombuffer(t, UINT8), at, 0) for at, t in texts.items()])


class ZipReader:
    evicted = 0

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        if self.size == 0:
            raise CheckpointError("the file is empty")
        file.seek(0)
        if not b"PK\3\4".startswith(file.read(4)):
            raise CheckpointError("this is not a relive checkpoint")
        try:
            self._entries = {entry.filename: entry for entry in zipfile.ZipFile(file).infolist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
            raise CheckpointError(
                "the file is cut short, or the table of contents at its end is damaged"
            ) from error
        if NAME not in self._entries:
            foreign = "stream.npy" not in self._entries
            reason = "this is not a relive checkpoint" if foreign else "the file is damaged"
            raise CheckpointError(f"{reason}: it has no {NAME}")
        member = Member(NAME, [self._locate(NAME)])
        require(member.size <= MAX_BYTES, f"{NAME} is absurdly large")
        self.manifest = Manifest.from_document(parse_json(member.read_all().tobytes()))

    def column(
        self, name: str, dtype: np.dtype[Any], rows: int | None, shape: tuple[int, ...] = ()
    ) -> Column:
        whole = self._locate(name := f"{name}.npy")
        start = Member(name, [whole]).read(0, min(whole.size, 1024))
        try:
            npy.read_magic(prefix := io.BytesIO(start.data))
            found = npy.read_array_header_1_0(prefix)
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError):
            found = (), False, dtype
        rows = found[0][0] if rows is None and found[0] else rows or 0
        header = prefix.tell()
        before = _kernel.crc32(start[:header])
        piece = Piece(self._file, whole.start + header, whole.size - header, whole.checksum, before)
        column = Column(Member(name, [piece]), dtype, rows, shape)
        column.require(found == ((rows, *shape), False, dtype), f"isn't {dtype}{[rows, *shape]}")
        return column

    def _locate(self, name: str) -> Piece:
        """Finds a member's bytes, and makes sure that they lie within the file."""
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"the file is damaged: {name} is missing")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"{name} is compressed: the file is damaged, or was zipped anew")
        if not 0 <= entry.header_offset <= self.size - LOCAL_HEADER.size:
            raise CheckpointError("the file is cut short, or its table of contents is damaged")
        self._file.seek(entry.header_offset)
        signature, *sizes = LOCAL_HEADER.unpack(self._file.read(LOCAL_HEADER.size))
        start = entry.header_offset + LOCAL_HEADER.size + sum(sizes)
        if signature != b"PK\3\4" or start + entry.file_size > self.size:
            raise CheckpointError(f"the file is damaged: {name} is not where it should be")
        return Piece(self._file, start, entry.file_size, entry.CRC)
