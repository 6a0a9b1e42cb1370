"""Presents a folder as the columns that a single file would have."""

import errno
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from relive._checkpoint.folder import parts
from relive._checkpoint.folder.manifest import NAME, FolderManifest, Part
from relive._checkpoint.manifest import MAX_BYTES, Manifest
from relive._checkpoint.pieces import Adjust, Column, Member, Piece, require
from relive._core.saved import StreamNames
from relive._util.casting import INT64, UINT32, Array
from relive.errors import CheckpointError


def read_manifest(folder: Path) -> FolderManifest:
    try:
        # On Windows a save can't replace the manifest while it is open, so close it at once.
        is_too_long = (folder / NAME).stat().st_size > MAX_BYTES
        return FolderManifest.from_json(b"" if is_too_long else (folder / NAME).read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "no save has been completed", str(folder)) from None


def open_folder(folder: Path, files: ExitStack) -> "FolderReader":
    """Opens all of a folder's files at once, so that a later save may safely remove them."""
    while True:
        listing = read_manifest(folder)
        with ExitStack() as attempt:
            try:
                opened = {
                    part: attempt.enter_context((folder / part.name).open("rb", buffering=0))
                    for part in listing.parts
                }
            except FileNotFoundError as error:
                if read_manifest(folder).save != listing.save:
                    continue
                missing = Path(error.filename).name
                raise CheckpointError(f"the file is damaged: {missing} is missing") from None
            files.enter_context(attempt.pop_all())
        return FolderReader(listing, opened)  # type: ignore[arg-type]


def read_ids(name: str, pieces: list[Piece]) -> Array:
    column = Column(Member(name, pieces), INT64, None)
    ids = column.read(column.rows)
    column.require((ids[1:] > ids[:-1]).all(), "has ids out of order")
    return ids


class FolderReader:
    def __init__(self, listing: FolderManifest, files: dict[Part, BinaryIO]) -> None:
        self.manifest = manifest = Manifest.from_document(listing.buffer)
        self.save, self.size, self.evicted = listing.save, sum(part.size for part in files), 0
        self.streams = _StreamNumbers(listing.streams)
        if manifest.schema is None:
            return
        require(listing.state, "the state's file isn't listed")
        assert listing.state
        self._first = first = manifest.state.first_id
        segments = listing.segments
        start, end = (segments[0].first, segments[-1].end) if segments else (first, first)
        covers = start <= first and end == first + manifest.state.steps == listing.state.end
        follow = all(one.first < one.end == other.first for one, other in pairwise(segments))
        require(covers and follow, "the segments don't hold the steps")
        self.evicted, self._steps = first - start, [part.end - part.first for part in segments]

        def pieces_of(listed: list[Part], members: list[str]) -> list[dict[str, list[Piece]]]:
            return [parts.read_pieces(files[part], part, members) for part in listed]

        self._segments = pieces_of(segments, parts.segment_members(manifest))
        (self._state,) = pieces_of([listing.state], parts.state_members(manifest))
        self._patches = [
            (read_ids("id", patch["id"]), patch)
            for patch in pieces_of(listing.patches, parts.patch_members(manifest))
        ]
        self._logs = {log.name: log for log in manifest.logs}
        self._members: dict[str, Member] = {}

    def column(
        self, name: str, dtype: np.dtype[Any], rows: int | None, shape: tuple[int, ...] = ()
    ) -> Column:
        if name == "writer":
            member = Member(name, self._state[name])
            return Column(member, dtype, rows, shape, adjust=self.streams.renumber_own)
        if name in self._state:
            return Column(Member(name, self._state[name]), dtype, rows, shape)
        if name not in self._members:
            pieces = [piece for segment in self._segments for piece in segment[name]]
            self._members[name] = Member(name, pieces)
        open_as = partial(Column, self._members[name], dtype, rows, shape)
        log, _, part = name.rpartition("/")
        if log in self._logs:
            return open_as() if part == "data" else open_as(adjust=self._shift(log, part))
        adjust = self.streams.renumber if name == "stream" else self._patch(name, dtype, shape)
        return open_as(self.evicted, adjust)

    def _shift(self, log: str, part: str) -> Adjust:
        """An `adjust` that joins the segments, which each count entries and bytes from 0."""

        def sizes(name: str) -> list[int]:
            return [sum(piece.size for piece in s[f"{log}/{name}"]) for s in self._segments]

        entry_bytes = self._logs[log].entry_bytes
        entries = [size // (entry_bytes or 8) for size in sizes("data" if entry_bytes else "ends")]
        rows, shifts = (self._steps, entries) if part == "references" else (entries, sizes("data"))
        bounds = np.array(list(accumulate(rows, initial=0)), INT64)
        offsets = np.array(list(accumulate(shifts, initial=0)), INT64)[:-1]

        def shift(first: int, values: Array) -> None:
            counts = np.diff(bounds.clip(first, first + len(values)))
            require(counts.sum() == len(values), f"{log}/{part} doesn't match the segments")
            values.T[...] += offsets.repeat(counts)

        return shift

    def _patch(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Adjust:
        """An `adjust` that applies the patches to a column, oldest first."""
        patches = [
            (ids, Column(Member(f"a patch of {name}", patch[name]), dtype, len(ids), shape))
            for ids, patch in self._patches
            if name in patch
        ]
        checked = False

        def patch(first: int, values: Array) -> None:
            nonlocal checked
            for ids, column in patches:
                if not checked:
                    column.check()
                first_id = self._first + first
                start, end = ids.searchsorted([first_id, first_id + len(values)]).tolist()
                values[ids[start:end] - first_id] = column.peek(start, end - start)
            checked = True

        return patch


class _StreamNumbers:
    """Turns a folder's lasting stream names into a file's numbers, in order of first use."""

    def __init__(self, issued: int) -> None:
        self._issued = issued
        self._of_name = np.zeros(issued + 1, UINT32)  # the number plus 1, or 0. Name -1 stays 0
        self._names: list[int] = []

    def renumber(self, first: int, streams: Array) -> None:
        """Replaces names by numbers. The first pass over the steps must be in order."""
        require((streams < self._issued).all(), "a stream has no name")
        numbers = self._of_name.take(streams)
        if not numbers.all():
            names, firsts = np.unique(streams[numbers == 0], return_index=True)
            self._of_name[names[firsts.argsort()]] = len(self._names) + 1 + np.arange(len(names))
            self._names += names[firsts.argsort()].tolist()
            numbers = self._of_name.take(streams)
        np.subtract(numbers, 1, out=streams)

    def renumber_own(self, first: int, table: Array) -> None:
        names = table[:, 1]
        require(((names >= -1) & (names < self._issued)).all(), "a stream has no name")
        table[:, 1] = self._of_name[names].astype(INT64) - 1

    def names_for(self, in_kernel: Array) -> StreamNames:
        """The names of a restored buffer's streams, given each one's number there, or 0."""
        of_stream = np.zeros(in_kernel.max(initial=0) + 1, INT64)
        of_stream[in_kernel] = np.array(self._names, INT64) + 1
        return StreamNames([0, *of_stream[1:].tolist()], self._issued)
