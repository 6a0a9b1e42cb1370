"""Adds what is new in a storage to a folder."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from relive import _kernel
from relive._checkpoint.export import Export, Run, Subject, read_early
from relive._checkpoint.folder.manifest import FolderManifest, Part
from relive._checkpoint.folder.parts import (
    PartWriter,
    patch_members,
    segment_members,
    state_members,
)
from relive._checkpoint.folder.plan import Past, plan_segments
from relive._checkpoint.members import FLAGS
from relive._core.saved import Base, Bases, StreamNames
from relive._util.casting import BOOL, Array
from relive._util.progress import progress
from relive._util.system import sync_file

SCANNED_AT_ONCE = 1 << 17  # steps, for their priorities and rewrites


def write_parts(
    folder: Path, token: str, past: Past, subject: Subject, bases: Bases
) -> FolderManifest:
    """Writes and syncs the new files, and returns the manifest that would make them count."""
    if subject.storage is None:
        return FolderManifest(token, subject.empty_manifest(), 0, [], [], None)
    with ExitStack() as files:
        with subject.storage.snapshot(subject.streams, past.base.names) as snapshot:
            subject.on_begin()
            export = Export(subject.storage, snapshot, subject.lineage)
            stored = range(export.first, export.end)
            kept, new = plan_segments(past, stored, export.step_bytes)
            sweep = _Sweep(export, past, _Parts(folder, token, files))
            with progress("saving", sum(map(len, new)) * export.step_bytes) as advance:
                for part, run in read_early(sweep.runs(new)):
                    advance(part.append(run))
            rest = {"writer": snapshot.kept_streams(), "open_steps": snapshot.open_steps()}
            names = StreamNames(*snapshot.names())
        sweep.state.append(rest | export.dictionaries)
        segments = sorted([*kept, *map(_finish, sweep.segments)], key=lambda part: part.first)
        patches = [part for part in past.patches if part.end > stored.start]
        patches += map(_finish, sweep.patches)
        state = _finish(sweep.state)
    bases.add(token, Base(snapshot.epoch, names))
    return FolderManifest(token, export.document, names.issued, segments, patches, state)


def _finish(writer: PartWriter) -> Part:
    part = writer.finish()
    sync_file(writer.file.fileno())
    return part


class _Parts:
    def __init__(self, folder: Path, token: str, files: ExitStack) -> None:
        self._folder, self._token, self._files, self._count = folder, token, files, 0

    def new(self, kind: str, members: list[str], first: int, end: int) -> PartWriter:
        self._count += 1
        path = self._folder / f"{self._token}-{self._count}.relive-{kind}"
        return PartWriter(self._files.enter_context(path.open("xb")), members, first, end)


class _Sweep:
    """One pass over the stored ids, oldest first, so that evictions can follow it."""

    def __init__(self, export: Export, past: Past, parts: _Parts) -> None:
        self._export, self._past, self._parts = export, past, parts
        self.state = parts.new("state", state_members(export.manifest), export.first, export.end)
        self.segments: list[PartWriter] = []
        self.patches: list[PartWriter] = []  # one at most
        # An episode can end at its newest step with no update, so no epoch shows that.
        was_open = past.open_ids[slice(*past.open_ids.searchsorted([export.first, past.end]))]
        has_ended = export.snapshot.rows(was_open, [])[FLAGS.index("is_last")].view(BOOL)
        self._known_ids = np.union1d(past.merged_ids, was_open[has_ended])

    def runs(self, new: list[range]) -> Iterator[tuple[PartWriter, Run]]:
        export = self._export
        first = export.first
        for ids in (*new, range(export.end, export.end)):
            for start in range(first, ids.start, SCANNED_AT_ONCE):
                yield from self._pass(start, min(start + SCANNED_AT_ONCE, ids.start))
            first, logs = ids.start, _kernel.LogExporter()
            if ids:
                members = segment_members(export.manifest)
                self.segments.append(self._parts.new("steps", members, ids.start, ids.stop))
            while (start := first) < ids.stop:
                first, run = export.steps(start, ids.stop, logs)
                yield from self._pass(start, first)
                yield self.segments[-1], run

    def _pass(self, first: int, end: int) -> Iterator[tuple[PartWriter, Run]]:
        """Takes what is left to take from these steps, and lets go of them."""
        export = self._export
        for run in export.rewritable(self._rewritten(first, min(end, self._past.end))):
            if not self.patches:
                members = patch_members(export.manifest)
                self.patches.append(self._parts.new("patch", members, int(run["id"][0]), 0))
            self.patches[0].end = int(run["id"][-1]) + 1
            yield self.patches[0], run
        priorities = export.priorities(first, end)
        export.snapshot.release_before(end)
        if priorities:
            yield self.state, priorities

    def _rewritten(self, first: int, end: int) -> Array:
        """Also where a segment is written again, since an older patch would undo its values."""
        known = self._known_ids[slice(*self._known_ids.searchsorted([first, end]))]
        if first >= end:
            return known
        ids = self._export.snapshot.rewritten(first, end, self._past.base.epoch)
        return np.union1d(ids, known) if len(known) else ids
