"""Storage in the host's memory, where the kernel holds every field as it was given."""

import math
from collections.abc import Mapping
from typing import Any

from relive import _kernel
from relive._schema.fields import convert_step
from relive._storage.columns import fast_writer, prepare_read, restore_columns
from relive._storage.kernel_backed import KernelBacked, NumpyBatches
from relive._storage.layout import Layout
from relive._storage.protocol import Read, SavedSteps, StorageWriter
from relive._util.casting import Array
from relive._util.nests import Nest


class HostStorage(KernelBacked, NumpyBatches):
    def writer(self, streams: _kernel.Streams) -> StorageWriter:
        return _HostWriter(self._layout, streams)

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None:
        restore_columns(restorer, self._layout, steps)

    def _prepare(self, plan: Nest, deliver: bool) -> Read:
        return prepare_read(self._store, self._layout, plan)


class _HostWriter:
    def __init__(self, layout: Layout, streams: _kernel.Streams) -> None:
        self._layout, self._streams = layout, streams
        self.fast_path = fast_writer(layout, streams)

    def write(
        self,
        step: Mapping[str, Any],
        rows: tuple[int, ...],
        streams: Array,
        priorities: Array | None,
    ) -> int:
        arrays = self._layout.in_write_order(convert_step(self._layout.fields, step, rows))
        return _kernel.write(self._streams, math.prod(rows), arrays, streams, priorities)
