"""Writes a storage's steps as a checkpoint, a column at a time and each in pieces."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from relive import _kernel
from relive.casting import BOOL, FLOAT64, INT64, UINT8, UINT32, Array
from relive.checkpoint.archive import PIECE_BYTES, write_member
from relive.checkpoint.manifest import FLAGS, NAME, Manifest, column_name
from relive.progress import progress
from relive.samplers.base import PrioritySampler
from relive.storage.host import Storage
from relive.storage.interface import Pen
from relive.storage.layout import Channel
from relive.storage.settings import Settings


def write_checkpoint(
    file: BinaryIO, settings: Settings, storage: Storage | None, pen: Pen | None
) -> None:
    """`pen` is the default writer's, whose streams the loaded buffer will go on with."""
    with zipfile.ZipFile(file, "w") as archive:
        if storage is None:
            manifest = Manifest.of(settings, None, [], _kernel.Progress())
            archive.writestr(zipfile.ZipInfo(NAME), manifest.to_json())
            return
        with closing(storage.snapshot()) as snapshot:
            manifest = Manifest.of(
                settings, storage.schema, storage.layout.channels, snapshot.progress()
            )
            archive.writestr(zipfile.ZipInfo(NAME), manifest.to_json())
            step_bytes = sum(field.nbytes for field in manifest.plain_fields)
            total = manifest.progress.steps * step_bytes + storage.store.frame_bytes()
            with progress("saving", total) as advance:
                _Columns(archive, storage, snapshot, advance).write_all(manifest, pen)


class _Columns:
    def __init__(
        self,
        archive: zipfile.ZipFile,
        storage: Storage,
        snapshot: _kernel.Snapshot,
        advance: Callable[[int], None],
    ) -> None:
        self.archive, self.storage, self.snapshot, self.advance = (
            archive,
            storage,
            snapshot,
            advance,
        )
        self.steps = snapshot.progress().steps

    def write_all(self, manifest: Manifest, pen: Pen | None) -> None:
        snapshot = self.snapshot
        self.write_steps("stream", UINT32, (), snapshot.streams)
        for name, bit in FLAGS.items():
            self.write_steps(name, BOOL, (), lambda *at, bit=bit: snapshot.flags(*at) & bit != 0)
        if isinstance(self.storage.settings.sampler, PrioritySampler):

            def signed(first: int, count: int) -> Array:
                """The sign bit says that a priority is explicit."""
                return snapshot.priority_entries(first, count).view(FLOAT64)

            self.write_steps("priority", FLOAT64, (), lambda *at: np.abs(signed(*at)))
            self.write_steps("priority_is_explicit", BOOL, (), lambda *at: np.signbit(signed(*at)))

        streams = pen.streams() if pen else []
        table = np.array([(n, snapshot.number_of(at), mid) for n, at, mid in streams], INT64)
        write_member(self.archive, "writer", INT64, (len(table), 3), [table])

        for field in manifest.plain_fields:
            export = partial(self.storage.export, snapshot, field)
            self.write_steps(column_name(field), field.dtype, field.shape, export, self.advance)
        dictionaries = np.frombuffer(self.storage.store.settle_dictionary(b""), UINT8)
        for number, channel in enumerate(manifest.channels):
            dictionary, dictionaries = np.split(dictionaries, [channel.stack.frame_bytes])
            self.write_frames(number, channel, dictionary if manifest.compressed else None)

    def ranges(self, step_bytes: int) -> Iterator[tuple[int, int]]:
        size = max(PIECE_BYTES // max(step_bytes, 32), 1)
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
        def pieces() -> Iterator[Array]:
            for at in self.ranges(int(np.prod(shape)) * dtype.itemsize):
                yield (piece := read(*at))
                advance(piece.nbytes)

        write_member(self.archive, name, dtype, (self.steps, *shape), pieces())

    def write_frames(self, number: int, channel: Channel, dictionary: Array | None) -> None:
        """A member's size goes before it, so the frames are gone over once for each member."""
        name, stack = f"frames/{column_name(channel.obs)}", channel.stack
        count = total_bytes = 0

        def parts(with_data: bool) -> Iterator[tuple[Array, Array, Array]]:
            frames = _kernel.FramePass(number)
            for _, steps in self.ranges(channel.obs.nbytes if with_data else 32 * stack.frames):
                yield self.snapshot.frames(frames, steps, with_data)

        def references() -> Iterator[Array]:
            nonlocal count, total_bytes
            for numbers, sizes, _ in parts(False):
                count, total_bytes = count + len(sizes), total_bytes + int(sizes.sum())
                yield numbers

        def data() -> Iterator[Array]:
            for _, _, piece in parts(True):
                yield piece
                self.advance(piece.nbytes)

        def ends() -> Iterator[Array]:
            before = 0
            for _, sizes, _ in parts(False):
                yield before + sizes.cumsum()
                before += int(sizes.sum())

        write = partial(write_member, self.archive)
        write(f"{name}/references", INT64, (self.steps, 2, stack.frames), references())
        if dictionary is None:
            write(f"{name}/data", UINT8, (count, stack.frame_bytes), data())
        else:
            write(f"{name}/dictionary", UINT8, dictionary.shape, [dictionary])
            write(f"{name}/ends", INT64, (count,), ends())
            write(f"{name}/data", UINT8, (total_bytes,), data())
