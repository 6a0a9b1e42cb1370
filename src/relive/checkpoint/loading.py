"""Rebuilds a buffer from a checkpoint, by adding its steps again."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np

from relive.casting import INT64, UINT8, Array
from relive.checkpoint.manifest import COUNTERS, FLAGS
from relive.checkpoint.reading import Checkpoint
from relive.errors import CheckpointError, SchemaError
from relive.progress import progress
from relive.samplers.base import PrioritySampler
from relive.schema import Field
from relive.storage.host import Storage
from relive.storage.interface import Pen


class Loading:
    """`options` are the arguments of the buffer to build, and `restore` fills that."""

    def __init__(self, file: BinaryIO, overrides: dict[str, Any]) -> None:
        self.checkpoint = Checkpoint(file)
        self.manifest = manifest = self.checkpoint.manifest
        self.reseeded = "seed" in overrides
        self.options: dict[str, Any] = manifest.options | {"schema": manifest.schema} | overrides
        if overrides.get("device") is not None:  # a device keeps whole, uncompressed observations
            self.options |= {"frame_stack": None, "compress": False} | overrides
        if self.options["frame_stack"] is None and "stack_axis" not in overrides:
            self.options["stack_axis"] = 0
        if manifest.schema and self.options["schema"] not in (manifest.schema, None):
            raise SchemaError(
                f"schema: the checkpoint has {manifest.schema}, not {overrides['schema']}"
            )
        self.options["schema"] = manifest.schema or self.options["schema"]

    def restore(self, storage: Storage) -> Pen:
        """Returns the pen of the default writer, with its streams as they were."""
        pen = storage.pen()
        if not self.manifest.schema:
            return pen
        saved, settings = self.manifest.progress, storage.settings
        skipped = max(saved.steps - settings.capacity, 0)
        # Prioritized draws go by slot, so an exact resume needs the same slots.
        same_capacity = settings.capacity == self.manifest.options["capacity"]
        storage.store.start_at(saved.first_id + skipped, saved.first_slot if same_capacity else 0)
        renumbered = self._add_steps(storage, pen, skipped)

        kept = self.checkpoint.writer.tolist()
        pen.renumber([(number, int(renumbered[at]), bool(mid)) for number, at, mid in kept])
        if not (settings.check_continuity and self.manifest.options["check_continuity"]):
            pen.end_episodes(None)  # nothing would notice that the environments have been reset

        resumed = storage.store.progress()
        for name in COUNTERS:
            setattr(resumed, name, getattr(saved, name))
        if not self.reseeded:
            resumed.random = saved.random
            if settings.sampler == self.manifest.options["sampler"]:
                resumed.sampler_state = saved.sampler_state
        try:
            storage.store.set_progress(resumed)
        except ValueError as error:
            raise CheckpointError(f"the manifest is inconsistent: {error}") from error

        return pen

    def _add_steps(self, storage: Storage, pen: Pen, skipped: int) -> Array:
        """Returns the number under which each of the file's streams was added, or -1."""
        # The entry past the last serves the writer's streams that have no steps, which are -1.
        renumbered = np.full(self.checkpoint.stream_count + 1, -1, INT64)
        writes = self._writes(storage, skipped, renumbered)
        # One thread reads and verifies the next run while this one adds the last.
        with (
            ThreadPoolExecutor(1) as reader,
            progress("loading", self.checkpoint.steps - skipped) as advance,
        ):
            coming = reader.submit(next, writes, None)
            while write := coming.result():
                coming = reader.submit(next, writes, None)
                pen.write(*write)
                advance(write[0])
        return renumbered

    def _writes(self, storage: Storage, skipped: int, renumbered: Array) -> Iterator[Any]:
        """The arguments of `Pen.write` for each run of steps."""
        checkpoint, manifest = self.checkpoint, self.manifest
        bookkeeping, columns = checkpoint.bookkeeping(), checkpoint.columns()
        readers = checkpoint.frame_readers()
        # Frames go in as they are stored, unless they are to be split or compressed differently.
        same_frames = manifest.channels == storage.layout.channels
        as_stored = same_frames and manifest.options["compress"] == storage.settings.compress
        if as_stored:
            storage.store.settle_dictionary(b"".join(reader.dictionary for reader in readers))
        prioritized = isinstance(storage.settings.sampler, PrioritySampler)
        streams_added = 0

        for first, count in checkpoint.runs():
            # Steps that won't fit are read all the same, for their checksums.
            kept = slice(max(skipped - first, 0), None)
            book = {name: column.read(count)[kept] for name, column in bookkeeping.items()}
            values: dict[Field, Any] = {f: c.read(count)[kept] for f, c in columns.items()}
            values |= {storage.fields[name]: book[name] for name in ("terminated", "truncated")}
            for reader in readers:
                frames = reader.read(count)
                frames.numbers = frames.numbers[kept]
                both = frames.as_pieces() if as_stored else reader.as_stacks(frames)
                values[reader.channel.obs], values[reader.channel.next_obs] = both
            streams = renumbered.take(book["stream"])
            if not len(streams):
                continue
            if streams.min() < 0:
                new = np.unique(book["stream"][streams < 0])
                renumbered[new] = streams_added + np.arange(len(new))
                streams, streams_added = renumbered.take(book["stream"]), streams_added + len(new)
            entries = _entries(book) if prioritized and checkpoint.has_priorities else None
            yield len(streams), [values[f] for f in storage.written], streams, entries, _marks(book)


def _marks(book: dict[str, Array]) -> Array:
    first, last = (
        book[name].view(UINT8) * np.uint8(FLAGS[name]) for name in ("is_first", "is_last")
    )
    return first | last


def _entries(book: dict[str, Array]) -> Array:
    """The kernel's form of a priority: its bits, with the sign set if it is explicit."""
    return np.where(book["priority_is_explicit"], -book["priority"], book["priority"]).view(INT64)
