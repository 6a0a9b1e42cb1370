"""Adds what is new in a storage to a folder."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from relive import _kernel
from relive._checkpoint.export import Export, Run, Subject, read_early
from relive._checkpoint.folder import parts
from relive._checkpoint.folder.manifest import FolderManifest
from relive._checkpoint.folder.parts import PartWriter
from relive._checkpoint.folder.plan import Past, plan_segments
from relive._checkpoint.members import FLAGS
from relive._core.saved import Base, Bases, StreamNames
from relive._util.casting import BOOL, Array
from relive._util.progress import progress

SCANNED_AT_ONCE = 1 << 17  # steps, for their priorities and rewrites


def write_parts(
    folder: Path, token: str, past: Past, subject: Subject, bases: Bases
) -> FolderManifest:
    """Writes and syncs the new files, and returns a manifest that lists them."""
    if subject.storage is None:
        return FolderManifest(token, subject.empty_manifest(), 0, [], [], None)
    with ExitStack() as files:
        with subject.storage.snapshot(subject.streams, past.base.names) as snapshot:
            subject.on_begin()
            export = Export(subject.storage, snapshot, subject.lineage)
            stored = range(export.first, export.end)
            oldest_new_item = snapshot.oldest_new_item(past.base.epoch)
            kept, new = plan_segments(past, stored, export.step_bytes, oldest_new_item)
            sweep = _Sweep(export, past, folder / token, files)
            with progress("saving", sum(map(len, new)) * export.step_bytes) as advance:
                for part, run in read_early(sweep.runs(new), lambda pair: pair[1]):
                    advance(part.append(run))
            rest = {"writer": snapshot.kept_streams(), "open_steps": snapshot.open_steps()}
            names = StreamNames(*snapshot.names())
        sweep.state.append(rest | export.dictionaries)
        new_segments = list(map(PartWriter.finish, sweep.segments))
        new_patches = list(map(PartWriter.finish, sweep.patches))
        state = sweep.state.finish()
    # These stay outside the `with`, whose exit Python 3.12 to 3.14 skip after a Ctrl-C that comes
    # just as a loop ends on an `if`.
    segments = sorted([*kept, *new_segments], key=lambda part: part.first)
    patches = [part for part in past.patches if part.end > stored.start] + new_patches
    bases.add(token, Base(snapshot.epoch, names))
    document = export.manifest.to_document()
    return FolderManifest(token, document, names.issued, segments, patches, state)


class _Sweep:
    """One pass over the stored ids, oldest first, so that adds can evict the steps behind it."""

    def __init__(self, export: Export, past: Past, prefix: Path, files: ExitStack) -> None:
        self._export, self._past, self._prefix, self._files = export, past, prefix, files
        self._file_count = 0
        members = parts.state_members(export.manifest)
        self.state = self._new_part("state", members, export.first, export.end)
        self.segments: list[PartWriter] = []
        self.patches: list[PartWriter] = []  # one at most
        # An episode can end at its newest step with no update, so no epoch shows that.
        was_open = past.open_ids[slice(*past.open_ids.searchsorted([export.first, past.end]))]
        has_ended = export.snapshot.rows(was_open, [])[FLAGS.index("is_last")].view(BOOL)
        self._known_ids = np.union1d(past.merged_ids, was_open[has_ended])

    def runs(self, new: list[range]) -> Iterator[tuple[PartWriter, Run]]:
        """Each run to write, with its file. `new` has the ids of each new segment."""
        export = self._export
        first = export.first
        for ids in (*new, range(export.end, export.end)):
            for start in range(first, ids.start, SCANNED_AT_ONCE):
                yield from self._changes(start, min(start + SCANNED_AT_ONCE, ids.start))
            first, logs = ids.start, _kernel.LogExporter()
            if ids:
                members = parts.segment_members(export.manifest)
                self.segments.append(self._new_part("steps", members, ids.start, ids.stop))
            while (start := first) < ids.stop:
                first, run = export.steps(start, ids.stop, logs)
                yield self.segments[-1], run
                yield from self._changes(start, first)

    def _new_part(self, kind: str, members: list[str], first: int, end: int) -> PartWriter:
        self._file_count += 1
        path = Path(f"{self._prefix}-{self._file_count}.relive-{kind}")
        return PartWriter(self._files.enter_context(path.open("xb")), members, first, end)

    def _changes(self, first: int, end: int) -> Iterator[tuple[PartWriter, Run]]:
        """Reads these steps' rewritten rows and their `state`, and then lets adds evict them."""
        export = self._export
        for run in export.rewritable(self._rewritten(first, min(end, self._past.end))):
            if not self.patches:
                members = parts.patch_members(export.manifest)
                self.patches.append(self._new_part("patch", members, int(run["id"][0]), 0))
            self.patches[0].end = int(run["id"][-1]) + 1
            yield self.patches[0], run
        state = export.state(first, end)
        export.snapshot.release_before(end)
        if state:
            yield self.state, state

    def _rewritten(self, first: int, end: int) -> Array:
        """The ids from `first` to `end` that the new patch must hold.

        Ids in a segment that is written again count too, since an older patch would undo them.
        """
        known = self._known_ids[slice(*self._known_ids.searchsorted([first, end]))]
        if first >= end:
            return known
        ids = self._export.snapshot.rewritten(first, end, self._past.base.epoch)
        return np.union1d(ids, known) if len(known) else ids
