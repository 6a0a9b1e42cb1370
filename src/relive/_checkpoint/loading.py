"""Restores a storage from a checkpoint."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from relive import _kernel
from relive._checkpoint.container import Container
from relive._checkpoint.folder.reading import FolderReader
from relive._checkpoint.frames import FrameReader
from relive._checkpoint.in_place import OpenFrames
from relive._checkpoint.manifest import COUNTERS
from relive._checkpoint.members import IS_CUT
from relive._checkpoint.reading import Checkpoint
from relive._core.core import Core
from relive._core.in_place import InPlaceStorage, in_place_format
from relive._core.lineage import branched
from relive._core.memory import new_files
from relive._core.row_format import FrameField
from relive._core.saved import Base, Bases, SavedSteps, pack_ends
from relive._core.settings import Settings
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import INT64, Array
from relive._util.progress import progress
from relive._util.read_ahead import read_ahead
from relive.errors import CheckpointError, SchemaError
from relive.schema import FLAG_KEYS, Field, Schema, with_ragged


class Loader:
    """Loads a checkpoint in two stages: build a buffer from `options`, and then `restore` it."""

    def __init__(self, container: Container, overrides: dict[str, Any]) -> None:
        overrides = dict(overrides)
        self.in_place = arguments.boolean("in_place", overrides.pop("in_place", False))
        if self.in_place:
            _require_fit_for_in_place(container, overrides)
            overrides["shared"] = False
        self.checkpoint = Checkpoint(container)
        self.manifest = manifest = self.checkpoint.manifest
        self.reseeded = "seed" in overrides
        self.options: dict[str, Any] = manifest.options | {"schema": manifest.schema} | overrides
        if overrides.get("device") is not None:  # a device keeps whole, uncompressed observations
            self.options |= {"frame_stack": None, "compress": False, "shared": False} | overrides
        if self.options["frame_stack"] is None and "stack_axis" not in overrides:
            self.options["stack_axis"] = 0
        if manifest.schema and self.options["schema"] not in (manifest.schema, None):
            raise SchemaError(
                f"schema: the checkpoint has {manifest.schema}, not {overrides['schema']}"
            )
        names = (ragged,) if isinstance(ragged := self.options["ragged"], str) else ragged
        if manifest.schema and with_ragged(manifest.schema, names) != manifest.schema:
            raise SchemaError(
                f"ragged: the checkpoint has {manifest.schema}, which a load can't change"
            )
        self.options["schema"] = manifest.schema or self.options["schema"]
        if self.in_place and manifest.schema:
            self.options["schema"] = None  # `restore` builds a storage of another kind

    def restore(self, core: Core) -> None:
        if self.in_place and self.manifest.schema:
            core.storage = self._storage_in_place(self.manifest.schema, core.settings)
        if core.storage and self.manifest.schema:
            core.own_streams = self._restore_steps(core.storage, core.bases)
            core.lineage = branched(self.manifest.lineage or core.lineage, core.storage.counts())

    def _storage_in_place(self, schema: Schema, settings: Settings) -> Storage:
        row_format = in_place_format(schema, settings)
        readers = {reader.framed: reader for reader in self.checkpoint.frame_readers()}
        if not readers.keys() >= set(row_format.frame_fields):
            raise CheckpointError("its frames are split in an older way: load it, and save it anew")
        frames = {framed: OpenFrames(readers[framed]) for framed in row_format.frame_fields}
        with new_files(settings.scratch_dir, shared=False) as files:
            return InPlaceStorage(schema, settings, row_format, files, frames)

    def _frames_as_stored(self, storage: Storage) -> list[FrameField]:
        """The leaves whose frames go in as they are. The others are joined, and split anew."""
        ours, compress = storage.row_format.frame_fields, storage.settings.compress
        alike = [framed for framed in ours if framed in self.manifest.frame_fields]
        if compress != self.manifest.options["compress"] or (compress and alike != ours):
            return []
        return alike

    def _restore_steps(self, storage: Storage, bases: Bases) -> _kernel.Streams:
        """Fills the storage, and returns the buffer's own streams."""
        manifest, settings = self.manifest, storage.settings
        readers, saved = self.checkpoint.frame_readers(), manifest.state
        as_stored = self._frames_as_stored(storage)
        skipped = max(saved.steps - settings.capacity, 0)
        # Prioritized draws go by slot, so an exact resume needs the same slots.
        same_capacity = settings.capacity == manifest.options["capacity"]
        restorer = storage.begin_restore(
            saved.first_id + skipped,
            saved.first_slot if same_capacity else 0,
            {reader.framed: reader.dictionary for reader in readers if reader.framed in as_stored},
        )

        # The number under which each of the file's streams is restored, or -1. An own stream
        # with no steps is -1 in the file, which indexes the extra last entry and so stays -1.
        renumbered = np.full(self.checkpoint.stream_count + 1, -1, INT64)
        runs = self._read_runs(storage, readers, as_stored, skipped, renumbered)
        # One thread reads and verifies the next run while this one restores the last.
        with progress("loading", saved.steps - skipped) as advance:
            for steps in read_ahead(runs):
                storage.restore(restorer, steps)
                advance(len(steps.streams))

        # Later incremental saves can add to the folder, if its frames are stored as ours are.
        is_alike = as_stored == manifest.frame_fields == storage.row_format.frame_fields
        is_alike &= manifest.options["compress"] == settings.compress
        if is_alike and isinstance(folder := self.checkpoint.container, FolderReader):
            in_kernel = np.append(restorer.streams(), 0)[renumbered[:-1]]
            names = folder.streams.names_for(in_kernel)
            bases.add(folder.save, Base(storage.store.begin_epoch(), names))
        own = self.checkpoint.own_streams.tolist()
        kept = [(number, int(renumbered[at]), bool(is_open)) for number, at, is_open in own]
        try:
            streams = restorer.finish(kept, self._state_for(settings))
        except ValueError as error:
            raise CheckpointError(f"the manifest is inconsistent: {error}") from error
        if not (settings.check_continuity and manifest.options["check_continuity"]):
            streams.end_episodes(None)  # nothing would notice that the environments have been reset
        return streams

    def _state_for(self, settings: Settings) -> _kernel.ResumeState:
        """The saved state, less what the overrides replace."""
        state, saved = _kernel.ResumeState(), self.manifest.state
        for name in (*COUNTERS, "completed", "given_before"):
            setattr(state, name, getattr(saved, name))
        if not self.reseeded:
            state.random, state.copies = saved.random, saved.copies
            if settings.sampler == self.manifest.options["sampler"]:
                state.sampler_state = saved.sampler_state
        return state

    def _read_runs(
        self,
        storage: Storage,
        readers: list[FrameReader],
        as_stored: list[FrameField],
        skipped: int,
        renumbered: Array,
    ) -> Iterator[SavedSteps]:
        checkpoint = self.checkpoint
        item_readers = checkpoint.item_readers()
        sampler, saved_sampler = storage.settings.sampler, self.manifest.options["sampler"]
        prioritized = sampler._has_priorities and checkpoint.has_priorities
        floor = 0.0 if sampler == saved_sampler else sampler._least_priority
        streams_added = 0

        for first, count, links, columns in checkpoint.runs(
            item_readers, with_frames=not self.in_place
        ):
            # Steps that won't fit are read all the same, for their checksums.
            kept = slice(max(skipped - first, 0), None)
            links = {name: array[kept] for name, array in links.items()}
            values: dict[Field, Any] = {field: array[kept] for field, array in columns.items()}
            values |= {storage.fields[name]: links[name] for name in FLAG_KEYS}
            for reader in readers:
                stays = reader.framed in storage.frames_in_file
                frames = reader.read_numbers(count) if stays else reader.read(count)
                frames.numbers = frames.numbers[kept]
                both = frames.separate() if reader.framed in as_stored else reader.as_stacks(frames)
                values[reader.framed.obs], values[reader.framed.next_obs] = both
            for item_reader in item_readers:
                items = item_reader.read(count)
                items.numbers = items.numbers[kept]
                values.update(zip(item_reader.items, items.separate(), strict=True))
            streams = renumbered.take(links["stream"])
            if not len(streams):
                continue
            if streams.min() < 0:
                new = np.unique(links["stream"][streams < 0])
                renumbered[new] = streams_added + np.arange(len(new))
                streams, streams_added = renumbered.take(links["stream"]), streams_added + len(new)
            priorities = _pack(links, floor) if prioritized else None
            ends = pack_ends(links["is_last"], links[IS_CUT], links.get("lacks_next_obs"))
            usage = None
            if self.manifest.has_marks:
                usage = links["uses"].astype(INT64) | links["is_retired"].astype(INT64) << 31
            yield SavedSteps(values, streams, links["is_first"], ends, priorities, usage)


def _require_fit_for_in_place(container: Container, overrides: dict[str, Any]) -> None:
    if isinstance(container, FolderReader):
        raise ValueError("in_place=True takes a file: load the folder, and save it as one")
    kept = container.manifest.options | {"device": None, "shared": False}
    for name in ("frame_stack", "stack_axis", "compress", "device", "shared"):
        if overrides.get(name, kept[name]) != kept[name]:
            raise ValueError(f"{name} can't go with in_place=True, which leaves frames as they are")


def _pack(links: dict[str, Array], floor: float) -> Array:
    """The kernel's form of a priority: its bits, with the sign set if it is explicit."""
    priorities = links["priority"]
    explicit = -np.maximum(priorities, floor)
    return np.where(links["priority_is_explicit"], explicit, priorities).view(INT64)
