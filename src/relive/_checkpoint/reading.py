"""Opens a checkpoint, and makes sure of its structure before anything is built from it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from relive import _kernel
from relive._checkpoint.container import Container
from relive._checkpoint.folder.reading import open_folder
from relive._checkpoint.frames import FrameReader, ItemReader
from relive._checkpoint.members import IS_CUT, LINKS, MARKS, column_name
from relive._checkpoint.pieces import CHUNK_BYTES, Column, require
from relive._checkpoint.zip_file import ZipReader
from relive._util.casting import BOOL, INT64, Array
from relive.errors import CheckpointError
from relive.schema import Field


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Container]:
    """Opens a file or a folder. A `CheckpointError` in the block is prefixed with the path."""
    place = Path(path).expanduser()
    try:
        with ExitStack() as files:
            if place.is_dir():
                yield open_folder(place, files)
            else:
                yield ZipReader(files.enter_context(place.open("rb")))
    except CheckpointError as error:
        raise CheckpointError(f"{os.fspath(path)}: {error}") from error.__cause__


class Checkpoint:
    """A checkpoint whose manifest, shapes, links and references are known to be sound.

    The bulk is verified as it is read. Memory use doesn't grow with the number of steps, beyond a
    byte for each stream.
    """

    def __init__(self, container: Container) -> None:
        self.container, self.manifest = container, container.manifest
        self.steps, self.has_priorities = self.manifest.state.steps, self.manifest.has_priorities
        self.stream_count = 0
        if self.manifest.schema:
            self._columns()  # opening a column checks its shape and size
            self.own_streams = self._check_links()
            self._check_marks()
            self._check_numbers(self.manifest.schema.fields["reward"])
            for reader in (*self.frame_readers(), *self.item_readers()):
                reader.check_structure()

    def frame_readers(self) -> list[FrameReader]:
        fields, compressed = self.manifest.frame_fields, self.manifest.compressed
        return [FrameReader(self.container, f, self.steps, compressed) for f in fields]

    def item_readers(self) -> list[ItemReader]:
        return [ItemReader(self.container, f, self.steps) for f in self.manifest.item_fields]

    def runs(
        self, item_readers: list[ItemReader], with_older: bool = True, with_frames: bool = True
    ) -> Iterator[tuple[int, int, dict[str, Array], dict[Field, Array]]]:
        """Reads and verifies the steps, in small runs of `(first, count, links, plain fields)`.

        The caller reads each run's items by `read(count, with_older)`. A run ends early where
        they are large.
        """
        link_columns, columns = self._link_columns(), self._columns()
        size = self._steps_in_a_run(with_frames)
        first = 0
        while first < self.steps:
            count = min(size, self.steps - first)
            for reader in item_readers:
                count = reader.steps_that_fit(count, with_older)
            links = {name: column.read(count) for name, column in link_columns.items()}
            links.setdefault(IS_CUT, np.zeros(count, BOOL))
            yield first, count, links, {f: c.read(count) for f, c in columns.items()}
            first += count

    def _link_columns(self) -> dict[str, Column]:
        """The columns that aren't fields: the streams, the flags, the priorities and the marks."""
        dtypes = LINKS | self.manifest.state_columns
        if not self.manifest.has_cut_column:
            del dtypes[IS_CUT]
        return {
            name: self.container.column(name, dtype, self.steps) for name, dtype in dtypes.items()
        }

    def _column(self, field: Field) -> Column:
        return self.container.column(column_name(field), field.dtype, self.steps, field.shape)

    def _columns(self) -> dict[Field, Column]:
        return {field: self._column(field) for field in self.manifest.plain_fields}

    def _steps_in_a_run(self, with_frames: bool) -> int:
        fields = self.manifest.frame_fields  # without frames, their references take the room
        framed = sum(2 * f.obs.nbytes if with_frames else 256 * f.stack.frames for f in fields)
        step_bytes = 32 + framed // 4 + sum(field.nbytes for field in self.manifest.plain_fields)
        step_bytes += sum(reader.nbytes for reader in self.item_readers()) // max(self.steps, 1)
        size = max(CHUNK_BYTES // step_bytes, 1)
        # Each stream's first step in a run reads its whole stack again, so longer runs read less.
        # With very many streams, even a longer run has too few steps of each to repay its memory.
        if framed and self.stream_count <= 2 * size:
            return max(size, 4 * min(size, self.stream_count))
        return size

    def _check_links(self) -> Array:
        """Checks the streams and the flags, and returns the table of the buffer's own streams."""
        columns = self._link_columns()
        names = [name for name in LINKS if name in columns]
        for name in names:
            columns[name].check()
        # For each stream: whether its last step so far ended an episode.
        ended = np.zeros(0, BOOL)
        size = CHUNK_BYTES // 32
        for first in range(0, self.steps, size):
            count = min(size, self.steps - first)
            streams, *flags = (columns[name].peek(first, count) for name in names)
            require(all(f.view(np.uint8).max() <= 1 for f in flags), "a flag is neither 0 nor 1")
            terminated, truncated, is_first, is_last, *is_cut = flags
            require(not is_cut or (is_last >= is_cut[0]).all(), "an episode goes on past a cut")
            may_go_on = self.manifest.version >= 3
            ends_there = may_go_on or (is_last >= (terminated | truncated)).all()
            require(ends_there, "an episode goes on past its end")
            so_far = np.maximum.accumulate(np.concatenate([[len(ended) - 1], streams]))
            require((streams <= so_far[:-1] + 1).all(), "a stream number is out of range")

            order, starts = group_by_stream(streams)
            known, ended = len(ended), np.pad(ended, (0, so_far[-1] + 1 - len(ended)))
            is_first, is_last = is_first.take(order), is_last.take(order)
            follows_an_end = np.roll(is_last, 1)
            heads = streams[order[starts]]
            follows_an_end[starts] = np.where(heads < known, ended[heads], is_first[starts])
            require((follows_an_end == is_first).all(), "episodes start and end out of turn")
            ended[heads] = is_last[np.append(starts[1:], count) - 1]
        self.stream_count = len(ended)

        column = self.container.column("writer", INT64, None, (3,))
        column.require(column.rows <= _kernel.MAX_STREAMS, "has too many streams")
        table = column.read(column.rows)
        limits = _kernel.MAX_STREAMS, self.stream_count, 2
        in_range = ((table >= (0, -1, 0)) & (table < limits)).all()
        distinct = all(len(set(c[c >= 0].tolist())) == (c >= 0).sum() for c in table.T[:2])
        column.require(in_range and distinct, "has a stream out of range, or twice")
        return table

    def _check_marks(self) -> None:
        if not self.manifest.has_marks:
            return
        columns, size = self._link_columns(), CHUNK_BYTES // 8
        for first in range(0, self.steps, size):
            count = min(size, self.steps - first)
            uses, retired, lacks, is_last = (columns[n].read(count) for n in (*MARKS, "is_last"))
            columns["uses"].require(uses.max() < 2**31, "has a count out of range")
            for name, flags in (("is_retired", retired), ("lacks_next_obs", lacks)):
                columns[name].require(flags.view(np.uint8).max() <= 1, "is neither 0 nor 1")
            columns["lacks_next_obs"].require((is_last >= lacks).all(), "is set in mid-episode")

    def _check_numbers(self, reward: Field) -> None:
        rewards = self._column(reward)
        for chunk in rewards.chunks():
            rewards.require(np.isfinite(chunk).all(), "has a reward that isn't finite")
        if self.has_priorities:
            priorities = self._link_columns()["priority"]
            largest = 1e290 ** (1 / max(self.manifest.options["sampler"].alpha, 1))
            for chunk in priorities.chunks():
                in_range = ~np.signbit(chunk) & (chunk <= largest)
                priorities.require(in_range.all(), "has a priority out of range")


def group_by_stream(streams: Array) -> tuple[Array, Array]:
    """The order that puts each stream's steps together, and where each stream starts in it."""
    # NumPy sorts short integers in linear time.
    narrow = streams.astype(np.uint16) if streams.max() < 2**16 else streams
    order = np.argsort(narrow, kind="stable")
    grouped = narrow.take(order)
    return order, np.append(0, np.flatnonzero(grouped[1:] != grouped[:-1]) + 1)
