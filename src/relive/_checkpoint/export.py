"""Reads a snapshot of a storage as a checkpoint's members, a run of steps at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from relive import _kernel
from relive._checkpoint.manifest import LATER_OPTIONS, SAVED_OPTIONS, Manifest
from relive._checkpoint.members import FLAGS, LINKS, column_name, dictionary_name
from relive._core.core import Core
from relive._core.lineage import Lineage
from relive._core.settings import Settings
from relive._core.storage import Storage
from relive._util.casting import INT64, UINT8, Array
from relive.schema import Field

T = TypeVar("T")
Run: TypeAlias = dict[str, Array]  # the next bytes of some members

RUN_BYTES = 8 << 20  # an add may wait for one run to be read
RUNS_AHEAD = 8
MEASURED_AT_ONCE = 1 << 15  # steps


@dataclass
class Subject:
    """What is to be saved. `on_begin` is called once later changes can't get into the save."""

    settings: Settings
    storage: Storage | None
    streams: _kernel.Streams | None  # the buffer's own streams, which a loaded buffer goes on with
    lineage: Lineage
    on_begin: Callable[[], object] = lambda: None
    attachments: Mapping[str, Array] = field(default_factory=dict)  # an archive's further members

    @classmethod
    def of(cls, core: Core) -> "Subject":
        return cls(core.settings, core.if_built(), core.own_streams, core.lineage)

    def empty_manifest(self) -> dict[str, Any]:
        """Begins the save of a buffer that has no schema yet, and returns all there is to save."""
        self.on_begin()
        return Manifest(
            _saved_options(self.settings),
            None,
            [],
            _kernel.ResumeState(),
            is_archive=bool(self.attachments),
        ).to_document()


class Export:
    """Reads a snapshot, whose ids run from `first` to `end`. Ask for them in ascending order."""

    def __init__(self, storage: Storage, snapshot: _kernel.Snapshot, lineage: Lineage) -> None:
        self.snapshot, self._storage = snapshot, storage
        state = snapshot.resume_state()
        self.first, self.end = state.first_id, state.first_id + state.steps
        options, frame_fields = _saved_options(storage.settings), storage.row_format.frame_fields
        self.manifest = Manifest(
            options, storage.schema, frame_fields, state, lineage, has_marks=snapshot.has_marks
        )
        self.dictionaries = {
            dictionary_name(framed): np.frombuffer(b"".join(frames), UINT8)
            for framed, frames in storage.dictionaries().items()
        }
        self.logs = self.manifest.logs
        self._fields = _Fields(storage, self.manifest.plain_fields)
        of_frames = dict(zip(frame_fields, self.logs, strict=False))  # the logs of items come last
        self._in_file = [(of_frames[f], frames) for f, frames in storage.frames_in_file.items()]
        self._bytes_before = dict.fromkeys(self.logs, 0)  # read so far, for logs in `_in_file`
        # The kernel can't tell how large a run will be, if the frames are in a file.
        most_bytes = sum(2 * framed.obs.nbytes for framed in storage.frames_in_file)
        self._steps_in_a_run = min(self._fields.steps_in_a_run, RUN_BYTES // max(most_bytes, 1) + 1)
        self._rewritable = _Fields(storage, self.manifest.rewritable_fields)
        in_logs = storage.store.frame_bytes() + storage.store.item_bytes()
        self.step_bytes = self._fields.step_bytes + in_logs // max(state.steps, 1)  # roughly

    def steps(self, first: int, end: int, logs: _kernel.LogExporter) -> tuple[int, Run]:
        """Reads one run of steps from `first` on. Returns the id after its last, and the run."""
        fields = self._fields
        end = min(end, first + self._steps_in_a_run)
        count, arrays = self.snapshot.steps(first, end, RUN_BYTES, fields.columns, logs)
        parts = (name for log in self.logs for name in log.parts)
        run = dict(zip((*LINKS, *fields.names, *parts), arrays, strict=True))
        self._fetch_frames(run)
        return first + count, run | fields.outside_the_kernel(range(first, first + count))

    def log_totals(self, first: int, logs: _kernel.LogExporter) -> list[tuple[int, int]]:
        """The entries and bytes that each log will have, once the steps from `first` are read."""
        logs, sizes = _kernel.LogExporter(logs), dict(self._bytes_before)
        parts = [name for log in self.logs for name in log.parts]
        while first < self.end and self.logs:
            end = min(first + MEASURED_AT_ONCE, self.end)
            if not self._in_file:
                self.snapshot.measure(first, end, logs)
                first = end
                continue
            count, arrays = self.snapshot.steps(first, end, RUN_BYTES, [], logs)
            run, first = dict(zip((*LINKS, *parts), arrays, strict=True)), first + count
            for log, frames in self._in_file:
                sizes[log] += int(frames.sizes(run[log.parts[2]]).sum())
        totals = zip(self.logs, self.snapshot.totals(logs), strict=True)
        in_file = dict(self._in_file)
        return [
            (entries, sizes[log] if log in in_file else size) for log, (entries, size) in totals
        ]

    def _fetch_frames(self, run: Run) -> None:
        """Replaces the numbers of frames that lie in a file by those frames."""
        for log, frames in self._in_file:
            _, ends, data = log.parts
            if not len(numbers := run[data]):
                continue
            # Each of a folder's segments counts its bytes from 0.
            is_new_log = run[ends].view(INT64)[0] == INT64.itemsize
            before = 0 if is_new_log else self._bytes_before[log]
            run[ends], run[data] = before + frames.sizes(numbers).cumsum(), frames.stored(numbers)
            self._bytes_before[log] = before + len(run[data])

    def rewritable(self, ids: Array) -> Iterator[Run]:
        """Reads all that can have changed in these steps, except their `state`."""
        fields = self._rewritable
        for start in range(0, len(ids), fields.steps_in_a_run):
            some, names = ids[start : start + fields.steps_in_a_run], (*FLAGS, *fields.names)
            run = dict(zip(names, self.snapshot.rows(some, fields.columns), strict=True))
            run |= {"id": some} | fields.outside_the_kernel(some)
            yield run

    def state(self, first: int, end: int) -> Run:
        """Reads the `state_columns` of these steps."""
        arrays = self.snapshot.priorities(first, end) if self.manifest.has_priorities else []
        arrays += self.snapshot.marks(first, end) if self.manifest.has_marks else []
        return dict(zip(self.manifest.state_columns, arrays, strict=True))


class _Fields:
    """Fields to export. `names` and `columns` list those that the kernel holds."""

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


def _saved_options(settings: Settings) -> dict[str, Any]:
    names = *SAVED_OPTIONS, *LATER_OPTIONS, "sampler", "frame_stack", "limit"
    return {name: getattr(settings, name) for name in names}


def read_early(items: Iterator[T], run_of: Callable[[T], Run]) -> Iterator[T]:
    """Reads up to `RUNS_AHEAD` runs now, and then stays that far ahead of the caller.

    An add waits only if it would evict a step that hasn't been read, so adds get a head start.
    Large steps make large runs, so no more is read once another like the last would pass
    `RUNS_AHEAD * RUN_BYTES`. A run is emptied when the caller asks for the next.
    """
    ahead: deque[T] = deque()
    sizes: deque[int] = deque()

    def top_up() -> None:
        while not ahead or (
            len(ahead) < RUNS_AHEAD and sum(sizes) + sizes[-1] <= RUNS_AHEAD * RUN_BYTES
        ):
            if (item := next(items, None)) is None:
                return
            ahead.append(item)
            sizes.append(sum(array.nbytes for array in run_of(item).values()))

    def in_order() -> Iterator[T]:
        while ahead:
            yield ahead[0]
            run_of(ahead.popleft()).clear()
            sizes.popleft()
            top_up()

    top_up()
    return in_order()
