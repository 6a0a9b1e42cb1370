"""Writes a checkpoint as one file.

The oldest steps go first, since adds will evict them first. Each run of steps adds to every member,
so the members' places in the file are settled beforehand.
"""

import json
from collections.abc import Iterator
from typing import BinaryIO

from relive import _kernel
from relive._checkpoint.export import Export, Run, Subject, read_early
from relive._checkpoint.members import LINKS, column_name
from relive._checkpoint.zip_file import Shapes, ZipWriter
from relive._util.casting import INT64, UINT8
from relive._util.progress import progress


def write_checkpoint(file: BinaryIO, subject: Subject) -> None:
    attached: Shapes = {name: (a.dtype, a.shape) for name, a in subject.attachments.items()}
    if subject.storage is None:
        zipped = ZipWriter(file, json.dumps(subject.empty_manifest(), indent=1), attached)
    else:
        with subject.storage.snapshot(subject.streams) as snapshot:
            subject.on_begin()
            export = Export(subject.storage, snapshot, subject.lineage)
            export.manifest.is_archive = bool(subject.attachments)
            zipped = _write_steps(file, export, attached)
    zipped.append(subject.attachments)
    zipped.finish()


def _write_steps(file: BinaryIO, export: Export, attached: Shapes) -> ZipWriter:
    reader = _StepReader(export)
    runs = read_early(reader.runs(), lambda run: run)
    shapes = _shapes(export, reader.log_totals()) | attached
    zipped = ZipWriter(file, json.dumps(export.manifest.to_document(), indent=1), shapes)
    with progress("saving", zipped.size) as advance:
        for run in runs:
            advance(zipped.append(run))
    zipped.append({"writer": export.snapshot.kept_streams(), **export.dictionaries})
    return zipped


class _StepReader:
    def __init__(self, export: Export) -> None:
        self._export, self._next, self._logs = export, export.first, _kernel.LogExporter()

    def runs(self) -> Iterator[Run]:
        export = self._export
        while (first := self._next) < export.end:
            self._next, run = export.steps(first, export.end, self._logs)
            run |= export.state(first, self._next)
            export.snapshot.release_before(self._next)
            yield run

    def log_totals(self) -> list[tuple[int, int]]:
        """The entries and the bytes that each log will have, once all the runs are read."""
        return self._export.log_totals(self._next, self._logs)


def _shapes(export: Export, log_totals: list[tuple[int, int]]) -> Shapes:
    manifest, steps = export.manifest, export.end - export.first
    links = LINKS | manifest.state_columns
    shapes: Shapes = {name: (dtype, (steps,)) for name, dtype in links.items()}
    shapes["writer"] = INT64, (len(export.snapshot.kept_streams()) // 3, 3)
    shapes |= {column_name(f): (f.dtype, (steps, *f.shape)) for f in manifest.plain_fields}
    for log, (entries, size) in zip(export.logs, log_totals, strict=True):
        references, ends, data = log.parts
        shapes[references] = INT64, (steps, 2, log.depth)
        if log.entry_bytes is None:
            shapes[ends], shapes[data] = (INT64, (entries,)), (UINT8, (size,))
        else:
            shapes[data] = UINT8, (entries, log.entry_bytes)
    return shapes | {name: (UINT8, array.shape) for name, array in export.dictionaries.items()}
