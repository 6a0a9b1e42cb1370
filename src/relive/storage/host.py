"""Storage in the host's memory: the kernel's store, and the translation of fields to columns."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from relive import _kernel
from relive.casting import BOOL, FLOAT32, INT64, Array
from relive.nests import Nest, map_leaves
from relive.schema import STEP_KEYS, Field, Schema, convert_step, pair_up
from relive.storage.interface import Pen, Quantity, Read, Take
from relive.storage.layout import Layout
from relive.storage.memory import Files
from relive.storage.settings import Settings

_DTYPES: dict[Quantity, np.dtype[Any]] = {
    Quantity.FRAME_DATA: np.dtype(np.uint8),
    Quantity.FRAME_SIZES: INT64,
    Quantity.ID: INT64,
    Quantity.STEPS: INT64,
    Quantity.TERMINATED: BOOL,
    Quantity.TRUNCATED: BOOL,
    Quantity.IS_FIRST: BOOL,
    Quantity.IS_LAST: BOOL,
    Quantity.VALID: BOOL,
}


class Storage:
    def __init__(self, schema: Schema, settings: Settings, layout: Layout, files: Files) -> None:
        self.schema, self.settings, self.layout = schema, settings, layout
        self.fields = schema.fields
        # The order in which a pen takes a step's arrays.
        self.written = [*layout.column_of, self.fields["terminated"], self.fields["truncated"]]
        self._reads: dict[Hashable, Read] = {}
        pace = None
        if limit := settings.limit:
            pace = _kernel.RateLimit(limit.samples_per_insert, limit.min_size, limit.tolerance)
        self.store = _kernel.Store(
            files,
            settings.capacity,
            layout.for_kernel,
            settings.sampler._factory(),
            np.random.SeedSequence(settings.seed).generate_state(4, np.uint64).tolist(),
            pace,
        )

    def pen(self) -> Pen:
        return self.kernel_pen()

    def kernel_pen(self) -> _kernel.Writer:
        numbers = {field: number for number, field in enumerate(self.written)}
        patterns = map_leaves(numbers.__getitem__, self.fields)
        arguments = [patterns.pop(key) for key in STEP_KEYS]
        types = [(field.dtype, field.shape) for field in self.written]
        return _kernel.Writer(self.store, types, (*arguments, patterns))

    def convert(self, step: Mapping[str, Any], rows: tuple[int, ...]) -> list[Any]:
        """Checks the values of a write, and returns them as `Pen.write` takes them."""
        arrays = convert_step(self.fields, step, rows)
        return [arrays[field] for field in self.written]

    def update(self, ids: Array, values: Mapping[str, Any]) -> int:
        """Rewrites the named fields of stored steps."""
        arrays = [
            (self.layout.column_of[field], field.convert(value, ids.shape))
            for name in values
            for field, value in pair_up(self.fields[name], values[name], (name,))
        ]
        return self.store.update(ids, arrays)

    def counts(self) -> dict[str, int]:
        return self.store.counts()

    def close(self) -> None:
        self.store.close()

    def snapshot(self) -> _kernel.Snapshot:
        return _kernel.Snapshot(self.store)

    def export(self, snapshot: _kernel.Snapshot, field: Field, first: int, count: int) -> Array:
        """The bytes of a field that isn't in the frame log, for steps counted from the oldest."""
        return snapshot.column(self.layout.column_of[field], first, count)

    def reader(self, plan: Callable[..., Nest], *options: Hashable) -> Read:
        """The read of `plan(storage, *options)`, a nest of `Take`. It is prepared only once."""
        key = (plan, options)
        read = self._reads.get(key)
        if read is None:
            read = self._reads[key] = self._prepare(plan(self, *options))
        return read

    # A read gives each field as this storage's own kind of array. Views handle those through these.

    def to_host(self, nest: Nest) -> Nest:
        """A read's arrays as NumPy arrays."""
        return nest

    def deliver(self, values: Nest) -> Nest:
        """A read's arrays as the user is to get them."""
        return values

    def overwrite(self, target: Any, rows: Array, source: Array) -> None:
        """Copies a NumPy array's rows into a read's array, where the mask `rows` is set."""
        if not _kernel.copy_rows(target, rows, source):
            target[rows] = source[rows]

    def _prepare(self, takes: Nest) -> Read:
        outputs: list[_kernel.Output] = []

        def number(take: Take) -> int:
            outputs.append(self._output(take))
            return len(outputs) - 1

        pattern = map_leaves(number, takes)
        return _kernel.Reader(self.store, outputs, pattern).read

    def _output(self, take: Take) -> "_kernel.Output":
        rows, what, form = take.rows, take.what, take.form
        if isinstance(what, Quantity):
            shape = self.fields["reward"].shape if what is Quantity.RETURN else ()
            return rows, what, 0, _DTYPES.get(what, FLOAT32), shape
        column = self.layout.column_of[what]
        if form is Quantity.COLUMN:
            return rows, form, column, what.dtype, what.shape
        if form is Quantity.FRAME_NUMBERS:
            return rows, form, column, INT64, (self.layout.channel_of[what].stack.frames,)
        return rows, form, column, _DTYPES[form], ()
