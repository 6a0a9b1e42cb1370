"""Writes a storage's steps as a checkpoint, a column at a time and each in chunks."""

import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from relive import _kernel
from relive._checkpoint.manifest import CUT_BIT, FLAGS, IS_CUT, NAME, Manifest, column_name
from relive._checkpoint.zip_file import CHUNK_BYTES, write_member, write_zip
from relive._storage.layout import FrameField, ItemField
from relive._storage.protocol import Storage
from relive._storage.settings import Settings
from relive._util.casting import BOOL, FLOAT64, INT64, UINT8, UINT32, Array
from relive._util.progress import progress
from relive.samplers.base import PrioritySampler


def write_checkpoint(
    file: BinaryIO, settings: Settings, storage: Storage | None, streams: _kernel.Streams | None
) -> None:
    """`streams` are the buffer's own, which the loaded buffer will go on with."""

    def write(archive: zipfile.ZipFile) -> None:
        if storage is None:
            manifest = Manifest.of(settings, None, [], _kernel.ResumeState())
            archive.writestr(zipfile.ZipInfo(NAME), manifest.to_json())
            return
        with storage.snapshot() as snapshot:
            state, dictionaries = snapshot.resume_state(), storage.dictionaries()
            manifest = Manifest.of(settings, storage.schema, storage.frame_fields, state)
            is_long = any(len(frames) > 1 for frames in dictionaries.values())
            archive.writestr(zipfile.ZipInfo(NAME), manifest.to_json(is_long))
            step_bytes = sum(field.nbytes for field in manifest.plain_fields)
            total = state.steps * step_bytes + storage.frame_bytes() + storage.item_bytes()
            with progress("saving", total) as advance:
                writer = _ColumnWriter(archive, storage, snapshot, advance)
                writer.write_steps_and_streams(manifest, streams)
                for number, framed in enumerate(manifest.frame_fields):
                    writer.write_frames(number, framed, dictionaries.get(framed))
                for number, items in enumerate(manifest.item_fields, len(manifest.frame_fields)):
                    writer.write_items(number, items)

    write_zip(file, write)


class _ColumnWriter:
    def __init__(
        self,
        archive: zipfile.ZipFile,
        storage: Storage,
        snapshot: _kernel.Snapshot,
        advance: Callable[[int], None],
    ) -> None:
        self.archive, self.storage = archive, storage
        self.snapshot, self.advance = snapshot, advance
        self.steps = snapshot.resume_state().steps

    def write_steps_and_streams(self, manifest: Manifest, streams: _kernel.Streams | None) -> None:
        snapshot = self.snapshot
        self.write_steps("stream", UINT32, (), snapshot.streams)
        for name, bit in (FLAGS | {IS_CUT: CUT_BIT}).items():
            self.write_steps(name, BOOL, (), lambda *at, bit=bit: snapshot.flags(*at) & bit != 0)
        if isinstance(self.storage.settings.sampler, PrioritySampler):

            def signed(first: int, count: int) -> Array:
                """The sign bit says that a priority is explicit."""
                return snapshot.packed_priorities(first, count).view(FLOAT64)

            self.write_steps("priority", FLOAT64, (), lambda *at: np.abs(signed(*at)))
            self.write_steps("priority_is_explicit", BOOL, (), lambda *at: np.signbit(signed(*at)))

        table = np.array(snapshot.kept_streams(streams) if streams else [], INT64)
        write_member(self.archive, "writer", INT64, (len(table), 3), [table])

        for field in manifest.plain_fields:
            export = partial(self.storage.export, snapshot, field)
            self.write_steps(column_name(field), field.dtype, field.shape, export, self.advance)

    def ranges(self, step_bytes: int) -> Iterator[tuple[int, int]]:
        size = max(CHUNK_BYTES // max(step_bytes, 32), 1)
        for first in range(0, self.steps, size):
            yield first, min(size, self.steps - first)

    def write_steps(
        self,
        name: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        read: Callable[..., Array],
        advance: Callable[[int], None] = lambda amount: None,
    ) -> None:
        def chunks() -> Iterator[Array]:
            for at in self.ranges(int(np.prod(shape)) * dtype.itemsize):
                yield (chunk := read(*at))
                advance(chunk.nbytes)

        write_member(self.archive, name, dtype, (self.steps, *shape), chunks())

    def write_frames(self, number: int, framed: FrameField, dictionary: list[bytes] | None) -> None:
        name, stack = f"frames/{column_name(framed.obs)}", framed.stack
        size = stack.frame_bytes if dictionary is None else None
        self._write_log(name, number, stack.frames, framed.obs.nbytes, size)
        if dictionary is not None:
            content = np.frombuffer(b"".join(dictionary), UINT8)
            write_member(self.archive, f"{name}/dictionary", UINT8, content.shape, [content])

    def write_items(self, number: int, items: ItemField) -> None:
        step_bytes = self.storage.item_bytes() // max(self.steps, 1)
        self._write_log(f"items/{column_name(items.obs)}", number, 1, step_bytes, None)

    def _write_log(
        self, name: str, number: int, depth: int, step_bytes: int, size: int | None
    ) -> None:
        """A member's size goes before it, so the entries are gone over once for each member.

        `size` is that of every entry, or None if they differ.
        """
        count = total_bytes = 0

        def parts(with_data: bool) -> Iterator[tuple[Array, Array, Array]]:
            frames = _kernel.FrameExporter(number)
            for _, steps in self.ranges(step_bytes if with_data else 32 * depth):
                yield self.snapshot.frames(frames, steps, with_data)

        def references() -> Iterator[Array]:
            nonlocal count, total_bytes
            for numbers, sizes, _ in parts(False):
                count, total_bytes = count + len(sizes), total_bytes + int(sizes.sum())
                yield numbers

        def data() -> Iterator[Array]:
            for _, _, chunk in parts(True):
                yield chunk
                self.advance(chunk.nbytes)

        def ends() -> Iterator[Array]:
            before = 0
            for _, sizes, _ in parts(False):
                yield before + sizes.cumsum()
                before += int(sizes.sum())

        write = partial(write_member, self.archive)
        write(f"{name}/references", INT64, (self.steps, 2, depth), references())
        if size is not None:
            write(f"{name}/data", UINT8, (count, size), data())
        else:
            write(f"{name}/ends", INT64, (count,), ends())
            write(f"{name}/data", UINT8, (total_bytes,), data())
