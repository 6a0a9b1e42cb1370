"""One moment of a storage as the members of a checkpoint, a run of steps at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from relive import _kernel
from relive._checkpoint.manifest import Manifest, column_name
from relive._checkpoint.members import (
    FLAGS,
    LINKS,
    LOG_PARTS,
    PRIORITIES,
    dictionary_name,
    logs_of,
    rewritable_fields,
)
from relive._core.core import Core
from relive._core.settings import Settings
from relive._core.storage import Storage
from relive._util.casting import UINT8, Array
from relive.schema import Field

T = TypeVar("T")
Run: TypeAlias = dict[str, Array]  # the next bytes of some members

RUN_BYTES = 8 << 20  # an add may wait for one run to be read
RUNS_AHEAD = 8


@dataclass
class Subject:
    """What is to be saved. `on_begin` is called once later changes can't get into the save."""

    settings: Settings
    storage: Storage | None
    streams: _kernel.Streams | None  # the buffer's own, which a loaded buffer goes on with
    lineage: str | None
    on_begin: Callable[[], object] = lambda: None
    attachments: Mapping[str, Array] = field(default_factory=dict)  # further members of a file

    @classmethod
    def of(cls, core: Core) -> "Subject":
        return cls(core.settings, core.if_built(), core.own_streams, core.lineage)

    def empty_manifest(self) -> dict[str, Any]:
        """For a buffer that has no schema yet."""
        self.on_begin()
        return Manifest.of(self.settings, None, [], _kernel.ResumeState()).to_document()


class Export:
    """It reads the ids from `first` to `end`, in ascending order."""

    def __init__(self, storage: Storage, snapshot: _kernel.Snapshot, lineage: str | None) -> None:
        self.snapshot, self._storage = snapshot, storage
        state = snapshot.resume_state()
        self.first, self.end = state.first_id, state.first_id + state.steps
        frame_fields = storage.row_format.frame_fields
        self.manifest = Manifest.of(storage.settings, storage.schema, frame_fields, state)
        self.manifest.lineage = lineage
        self.document = self.manifest.to_document()
        self.dictionaries = {
            dictionary_name(framed): np.frombuffer(b"".join(frames), UINT8)
            for framed, frames in storage.dictionaries().items()
        }
        self.logs = logs_of(self.manifest)
        self._fields = _Fields(storage, self.manifest.plain_fields)
        self._rewritable = _Fields(storage, rewritable_fields(self.manifest))
        in_logs = storage.store.frame_bytes() + storage.store.item_bytes()
        self.step_bytes = self._fields.step_bytes + in_logs // max(state.steps, 1)  # roughly

    def steps(self, first: int, end: int, logs: _kernel.LogExporter) -> tuple[int, Run]:
        """A run of the steps from `first` on, and the id at which it ends."""
        fields = self._fields
        end = min(end, first + fields.steps_in_a_run)
        count, arrays = self.snapshot.steps(first, end, RUN_BYTES, fields.columns, logs)
        parts = (f"{log.name}/{part}" for log in self.logs for part in LOG_PARTS)
        run = dict(zip((*LINKS, *fields.names, *parts), arrays, strict=True))
        return first + count, run | fields.outside_the_kernel(range(first, first + count))

    def rewritable(self, ids: Array) -> Iterator[Run]:
        """All that can have changed in these steps, but for their priorities."""
        fields = self._rewritable
        for start in range(0, len(ids), fields.steps_in_a_run):
            some = ids[start : start + fields.steps_in_a_run]
            arrays = self.snapshot.rows(some, fields.columns)
            run = dict(zip((*FLAGS, *fields.names), arrays, strict=True))
            yield {"id": some} | run | fields.outside_the_kernel(some)

    def priorities(self, first: int, end: int) -> Run:
        if not self.manifest.has_priorities:
            return {}
        return dict(zip(PRIORITIES, self.snapshot.priorities(first, end), strict=True))


class _Fields:
    def __init__(self, storage: Storage, fields: list[Field]) -> None:
        columns = {f: storage.row_format.column_of.get(f) for f in fields}
        self._storage = storage
        self._outside = [f for f, column in columns.items() if column is None]
        self.names = [column_name(f) for f, column in columns.items() if column is not None]
        self.columns = [column for column in columns.values() if column is not None]
        self.step_bytes = 16 + sum(f.nbytes for f in fields)
        self.steps_in_a_run = max(RUN_BYTES // max(self.step_bytes, 128), 1)

    def outside_the_kernel(self, ids: range | Array) -> Run:
        arrays = self._storage.export(self._outside, ids)
        return dict(zip(map(column_name, self._outside), arrays, strict=True))


def read_early(runs: Iterator[T]) -> Iterator[T]:
    """Reads several runs at once, and stays so far ahead.

    An add waits only if it would evict a step that hasn't been read, so this is its head start.
    """
    ahead = deque(run for _, run in zip(range(RUNS_AHEAD), runs, strict=False))

    def in_order() -> Iterator[T]:
        for run in runs:
            ahead.append(run)
            yield ahead.popleft()
        while ahead:
            yield ahead.popleft()

    return in_order()
