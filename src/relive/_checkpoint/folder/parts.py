"""A folder's files. Each holds runs, with a piece of every member, then a table of pieces."""

import os
from collections.abc import Mapping
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from relive._checkpoint.folder.manifest import Part
from relive._checkpoint.manifest import Manifest
from relive._checkpoint.members import FLAGS, LINKS, MARKS, PRIORITIES, column_name, dictionary_name
from relive._checkpoint.pieces import Member, Piece, require, write_pieces
from relive._util.casting import INT64, UINT8, Array
from relive._util.system import sync_file
from relive.errors import CheckpointError

NOTHING = np.empty(0, UINT8)


def segment_members(manifest: Manifest) -> list[str]:
    of_logs = (name for log in manifest.logs for name in log.members)
    return [*LINKS, *map(column_name, manifest.plain_fields), *of_logs]


def patch_members(manifest: Manifest) -> list[str]:
    return ["id", *FLAGS, *map(column_name, manifest.rewritable_fields)]


def state_members(manifest: Manifest) -> list[str]:
    marks, dictionaries = (
        MARKS if manifest.has_marks else {},
        map(dictionary_name, manifest.frame_fields),
    )
    return ["writer", "open_steps", *PRIORITIES, *marks, *dictionaries]


class PartWriter:
    def __init__(self, file: BinaryIO, members: list[str], first: int, end: int) -> None:
        self.file, self.first, self.end = file, first, end
        self._members, self._size = members, 0
        self._table: list[list[tuple[int, int]]] = []  # the size and the checksum of each piece

    def append(self, run: Mapping[str, Array]) -> int:
        """Writes a run, and returns its bytes. A member that the run lacks gets an empty piece."""
        arrays = [run.get(name, NOTHING) for name in self._members]
        sizes = [array.nbytes for array in arrays]
        *offsets, self._size = accumulate(sizes, initial=self._size)
        pieces = [(array, offset, 0) for array, offset in zip(arrays, offsets, strict=True)]
        self._table.append(list(zip(sizes, write_pieces(self.file, pieces), strict=True)))
        return sum(sizes)

    def finish(self) -> Part:
        """Writes the table, and syncs the file."""
        table = np.array(self._table, INT64)
        (checksum,) = write_pieces(self.file, [(table, self._size, 0)])
        sync_file(self.file.fileno())
        name, size = os.path.basename(self.file.name), self._size + table.nbytes
        return Part(name, self.first, self.end, len(table), size, checksum)


def read_pieces(file: BinaryIO, part: Part, members: list[str]) -> dict[str, list[Piece]]:
    """Where each member lies in a file."""
    if os.fstat(file.fileno()).st_size != part.size:
        raise CheckpointError(f"the file is cut short or damaged: {part.name} has the wrong size")
    table_bytes = part.runs * len(members) * 2 * INT64.itemsize
    require(0 < table_bytes <= part.size, f"{part.name} has no room for its table")
    table = Member(part.name, [Piece(file, part.size - table_bytes, table_bytes, part.checksum)])
    sizes, checksums = table.read_all().view(INT64).reshape(-1, 2).T.tolist()
    *starts, end = accumulate(sizes, initial=0)
    require(min(sizes) >= 0 and end == part.size - table_bytes, f"{part.name} has a wrong table")
    pieces = [Piece(file, *place) for place in zip(starts, sizes, checksums, strict=True)]
    return {name: pieces[number :: len(members)] for number, name in enumerate(members)}
