"""Where a buffer's bytes live."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from relive import _kernel
from relive._core.columns import convert_columns, fast_writer, prepare_read, restore_columns
from relive._core.memory import Files
from relive._core.outputs import AnyRows, Read, RowRule
from relive._core.row_format import FrameField, RowFormat
from relive._core.saved import Dictionaries, FramesInFile, SavedSteps, StreamNames
from relive._core.settings import Settings
from relive._schema.fields import convert_step
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.ragged import Ragged, replace_rows
from relive.schema import FLAG_KEYS, Field, Schema

T = TypeVar("T")

# A prepared read keeps working memory, and `fields=` can ask for any number of different reads.
MAX_PREPARED = 32


class NoFastPath:
    """Stands in for the kernel's `FastWriter` or `FastReader`, and declines every call."""

    def try_add(self, *arguments: Any) -> None:
        return None

    try_add_batch = try_extend = try_add_where = try_add


class NewSteps(NamedTuple):
    """The steps of one add. The values in `step` are unchecked, with the leading axes `rows`."""

    step: Mapping[str, Any]
    rows: tuple[int, ...]
    streams: Array
    priorities: Any = None  # an array of floats, or a tensor on the storage's own device
    ends: Array | None = None  # as in `SavedSteps`, with `IS_RETIRED`. If None, flags end episodes
    are_copies: bool = False  # whether `ends` alone ends episodes, and no jump of the observations


class StorageWriter(Protocol):
    """Adds steps to a storage, on the streams of one writer."""

    @property
    def fast_path(self) -> _kernel.FastWriter | NoFastPath: ...

    def write(self, steps: NewSteps) -> int:
        """Checks, converts and adds the steps. Returns the first id."""


class Storage:
    """Keeps each field in the kernel's rows, as it was given. Subclasses keep some otherwise.

    The methods here are those that depend on where the bytes are. Ids, episodes, rewards and
    priorities are always the kernel's, so callers ask `store` for them.
    """

    def __init__(
        self, schema: Schema, settings: Settings, row_format: RowFormat, files: Files
    ) -> None:
        self.schema, self.settings, self.row_format = schema, settings, row_format
        self.fields, self.field_bytes = schema.fields, schema._field_bytes()
        # For a buffer that is opened in place, whose frame log holds only the frames' numbers.
        self.frames_in_file: Mapping[FrameField, FramesInFile] = {}
        self._prepared: dict[Hashable, Any] = {}
        rate = None
        if limit := settings.limit:
            rate = _kernel.RateLimit(limit.samples_per_insert, limit.min_size, limit.tolerance)
        self.store = _kernel.Store(
            files,
            settings.capacity,
            row_format.for_kernel,
            settings.sampler._factory(),
            random_state(settings.seed),
            _kernel.Limits(
                rate, _kernel.WhenFull[settings.when_full.upper()], settings.max_uses or 0
            ),
        )

    def writer(self, streams: _kernel.Streams) -> StorageWriter:
        return RowWriter(self.row_format, streams)

    def update(self, ids: Array, values: Mapping[str, Any]) -> int:
        """Rewrites the named fields of stored steps. Flags come as checked arrays."""
        columns = convert_columns(self.row_format, ids, values)
        return self.store.update(ids, columns, *map(values.get, FLAG_KEYS))

    def counts(self) -> dict[str, int]:
        """The kernel's counters, in which `nbytes` covers all that this storage holds."""
        return self.store.counts()

    def close(self) -> None:
        self.store.close()

    # Reads

    def reader(
        self, plan: Callable[..., Nest], *options: Hashable, needs_next_obs: bool = False
    ) -> Read:
        """The read of `plan(storage, *options)`, a nest of `Output`. It is prepared only once.

        The read gives each field as this storage's own kind of array, which views handle through
        `to_host`, `overwrite` and `set_rows`, and hand on through `deliver`. If it
        `needs_next_obs`, it treats a last row that is no transition as absent.
        """
        key = plan, options, False, needs_next_obs
        return self._prepared.get(key) or self._new_reader(*key)

    def batch_reader(
        self, plan: Callable[..., Nest], *options: Hashable, needs_next_obs: bool = False
    ) -> Read:
        """As `reader`, followed by `deliver`."""
        key = plan, options, True, needs_next_obs
        return self._prepared.get(key) or self._new_reader(*key)

    def prepared(self, key: Hashable, prepare: Callable[[], T]) -> T:
        """Keeps what `prepare` returns for the next read with the same key."""
        found: T | None = self._prepared.get(key)
        if found is None:
            if len(self._prepared) >= MAX_PREPARED:
                self._prepared.clear()
            found = self._prepared[key] = prepare()
        return found

    def to_host(self, nest: Nest) -> Nest:
        """A read's arrays as NumPy arrays."""
        return nest

    def deliver(self, values: dict[Any, Nest]) -> dict[Any, Nest]:
        """A read's arrays as the user is to get them."""
        return values

    def overwrite(self, target: Any, rows: Array, source: Array) -> None:
        """Copies a NumPy array's rows into a read's array, where the mask `rows` is set."""
        if not _kernel.copy_rows(target, rows, source):
            target[rows] = source[rows]

    def set_rows(self, target: Any, rows: Array, source: Any) -> None:
        """`target[rows] = source`, for two arrays of reads and the indices `rows`."""
        if isinstance(target, Ragged):
            replace_rows(target, rows, source)
        else:
            target[rows] = source

    def _new_reader(
        self, plan: Callable[..., Nest], options: tuple[Hashable, ...], *manner: bool
    ) -> Read:
        key = plan, options, *manner
        return self.prepared(key, lambda: self._prepare_read(plan(self, *options), *manner))

    def _prepare_read(self, plan: Nest, deliver: bool, needs_next_obs: bool) -> Read:
        return prepare_read(self.store, self.row_format, plan, needs_next_obs)

    # Checkpoints

    def snapshot(
        self, own: _kernel.Streams | None, names: StreamNames | None = None, pauses: bool = False
    ) -> _kernel.Snapshot:
        """The steps as they are now, until the snapshot is closed.

        Args:
            own: The buffer's own streams.
            names: Given for an incremental save, for which the snapshot begins an epoch.
            pauses: Whether every change waits, so that plain reads see the same moment.
        """
        return _kernel.Snapshot(self.store, own, *names or StreamNames(), pauses, bool(names))

    def export(self, fields: Sequence[Field], ids: range | Array) -> list[Array]:
        """The bytes of fields that the kernel doesn't hold, while a snapshot is open."""
        return []

    def dictionaries(self) -> Dictionaries:
        return {}

    def begin_restore(
        self, first_id: int, first_slot: int, dictionaries: Dictionaries
    ) -> _kernel.Restorer:
        """Starts to fill a new storage. `dictionaries` serve frames that will come compressed."""
        return _kernel.Restorer(self.store, first_id, first_slot)

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None:
        restore_columns(restorer, self.row_format, steps)


class RowWriter:
    """The writer of a storage whose fields are all in the kernel."""

    def __init__(
        self,
        row_format: RowFormat,
        streams: _kernel.Streams,
        compressor: _kernel.FrameCompressor | None = None,
    ) -> None:
        self._row_format, self._streams, self._compressor = row_format, streams, compressor
        self.fast_path = fast_writer(row_format, streams, compressor)

    def write(self, steps: NewSteps) -> int:
        step, rows, streams, priorities, ends, are_copies = steps
        arrays = self._row_format.in_write_order(convert_step(self._row_format.fields, step, rows))
        count, compressor = math.prod(rows), self._compressor
        return _kernel.write(
            self._streams, count, arrays, streams, priorities, None, compressor, ends, are_copies
        )


def random_state(seed: int | None) -> list[int]:
    """The state from which the kernel draws its random numbers."""
    state: list[int] = np.random.SeedSequence(seed).generate_state(4, np.uint64).tolist()
    return state


def undoing_on_error(store: _kernel.Store, read: Read) -> Read:
    """Wraps a read that may fail after the kernel has drawn, so that it takes the draw back."""

    def guarded(steps: AnyRows, n_step: int, gamma: float, beta: float, rule: RowRule) -> Nest:
        before = store.save_draw_state()
        try:
            return read(steps, n_step, gamma, beta, rule)
        except BaseException:
            store.restore_draw_state(before)
            raise

    return guarded
