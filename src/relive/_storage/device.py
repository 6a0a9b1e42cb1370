"""Storage on a torch device. The kernel keeps the links, flags, rewards and priorities, and
tensors keep the other fields.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from relive import _kernel
from relive._storage.columns import prepare_read, restore_columns, update_columns
from relive._storage.device_casts import DeviceCasts
from relive._storage.device_rows import DeviceRows
from relive._storage.kernel_backed import KernelBacked
from relive._storage.layout import Layout
from relive._storage.memory import Files
from relive._storage.protocol import (
    NoFastPath,
    Output,
    OutputKind,
    Read,
    SavedSteps,
    StorageWriter,
    View,
)
from relive._storage.settings import Settings
from relive._util.casting import Array, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive.schema import Field, Schema, match_fields


class DeviceStorage(KernelBacked):
    def __init__(self, schema: Schema, settings: Settings, files: Files) -> None:
        on_host = Layout(
            Schema({"obs": (), "action": (), "reward": schema.fields["reward"]}), settings
        )
        super().__init__(schema, settings, on_host, files)
        on_device = [field for field in leaves(self.fields) if field not in on_host.write_order]
        self._rows = DeviceRows(on_device, settings.capacity, settings.device)

    def writer(self, streams: _kernel.Streams) -> StorageWriter:
        return _DeviceWriter(self, streams)

    def update(self, ids: Array, values: Mapping[str, Any]) -> int:
        rows, casts = self._rows, DeviceCasts()
        raw = {
            field: rows.as_bytes(
                field, casts.cast(field, self._convert(field, value, ids.shape)), ids.size
            )
            for name in values.keys() - {"reward"}
            for field, value in match_fields(self.fields[name], values[name], (name,))
        }
        casts.fetch({})
        on_host = {name: values[name] for name in values.keys() & {"reward"}}
        # With duplicates the last wins, which an indexed write doesn't promise.
        distinct, from_the_end = np.unique(ids.ravel()[::-1], return_index=True)
        self._store.wait_for_save()  # before taking the lock, so that draws can go on
        with rows.lock:
            stored = distinct >= self._store.oldest_id()
            applied = update_columns(self._store, self._layout, ids, on_host)
            slots = rows.slots(distinct[stored])
            entries = rows.upload(ids.size - 1 - from_the_end[stored])
            for field, tensor in raw.items():
                rows.tensors[field].index_copy_(0, slots, tensor[entries])
        return applied

    def to_host(self, nest: Nest) -> Nest:
        return map_leaves(lambda values: to_array("batch", values), nest)

    def deliver(self, values: Nest) -> Nest:
        upload = self._rows.upload
        return map_leaves(lambda v: v if isinstance(v, torch.Tensor) else upload(v), values)

    def overwrite(self, target: Any, rows: Array, source: Array) -> None:
        target[self._rows.upload(np.flatnonzero(rows))] = self._rows.upload(source[rows])

    def counts(self) -> dict[str, int]:
        counts, rows = super().counts(), self._rows
        # The host takes pages as they are first written, and a device takes all at once.
        held = min(counts["added"], rows.capacity) if rows.device.type == "cpu" else rows.capacity
        counts["nbytes"] += held * sum(field.nbytes for field in rows.tensors)
        return counts

    def close(self) -> None:
        super().close()
        with self._rows.lock:
            self._rows.tensors.clear()

    def snapshot(self) -> _kernel.Snapshot:
        with self._rows.lock:  # no write is then half done
            return super().snapshot()

    def export(self, snapshot: _kernel.Snapshot, field: Field, first: int, count: int) -> Array:
        if field not in self._rows.tensors:
            return super().export(snapshot, field, first, count)
        ids = snapshot.resume_state().first_id + first + np.arange(count)
        return self._rows.tensors[field][self._rows.slots(ids)].numpy(force=True)

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None:
        rows, count, first = self._rows, len(steps.streams), self._next_id()
        restore_columns(restorer, self._layout, steps)
        rows.write(
            first, count, {f: rows.as_bytes(f, steps.values[f], count) for f in rows.tensors}
        )

    def _prepare(self, plan: Nest) -> Read:
        rows = self._rows
        on_device = {output for output in leaves(plan) if output.what in rows.tensors}
        ids_of = {output.rows: Output(output.rows, OutputKind.ID) for output in on_device}
        on_host = map_leaves(lambda output: () if output in on_device else output, plan)
        read_host = prepare_read(self._store, self._layout, (on_host, ids_of))

        def read(steps: int | Array, n_step: int, gamma: float, beta: float, view: View) -> Nest:
            with rows.lock:
                values, ids = read_host(steps, n_step, gamma, beta, view)
                slots = {row_set: (rows.slots(ids[row_set]), ids[row_set].shape) for row_set in ids}

                def fetch(output: Any, value: Any) -> Any:
                    if output not in on_device:
                        return value
                    return rows.gather(output.what, *slots[output.rows])

                return map_leaves(fetch, plan, values)

        return read

    def _convert(self, field: Field, value: Any, rows: tuple[int, ...]) -> Any:
        """A tensor that is on the device already stays there, and has only its shape checked."""
        if not (isinstance(value, torch.Tensor) and value.device == self._rows.device) or (
            value.is_complex() or value.layout != torch.strided
        ):
            return field.convert(value, rows)
        field.check_shape(tuple(value.shape), rows)
        return value.detach().reshape(rows + field.shape)

    def _next_id(self) -> int:
        return self._store.counts()["added"]


class _DeviceWriter:
    fast_path = NoFastPath()

    def __init__(self, storage: DeviceStorage, streams: _kernel.Streams) -> None:
        self._storage, self._rows, self._streams = storage, storage._rows, streams
        pairs = zip(leaves(storage.fields["obs"]), leaves(storage.fields["next_obs"]), strict=True)
        self._compared = list(pairs) if storage.settings.check_continuity else []

    def write(
        self,
        step: Mapping[str, Any],
        rows: tuple[int, ...],
        streams: Array,
        priorities: Array | None,
    ) -> int:
        storage, count, casts = self._storage, math.prod(rows), DeviceCasts()
        values = {
            field: casts.cast(field, storage._convert(field, value, rows))
            for field, value in match_fields(storage.fields, step)
        }
        raw = {f: self._rows.as_bytes(f, values.pop(f), count) for f in self._rows.tensors}
        storage._store.wait_for_save()  # before taking the lock, so that draws can go on
        with self._rows.lock:
            stream_of_row = np.broadcast_to(streams.ravel(), count).copy()
            breaks = self._find_breaks(raw, stream_of_row) if self._compared else None
            fetched = casts.fetch({**values, "breaks": breaks})
            arrays, first = storage._layout.in_write_order(fetched), storage._next_id()
            try:
                _kernel.write(self._streams, count, arrays, streams, priorities, fetched["breaks"])
                self._rows.write(first, count, raw)
            except BaseException:
                if storage._next_id() > first:  # Ctrl-C must not leave half a row
                    self._rows.write(first, count, raw)
                raise
        return first

    def _find_breaks(self, raw: dict[Field, torch.Tensor], streams: Array) -> torch.Tensor:
        """Whether each `obs` differs from its stream's last `next_obs`, in this write or stored."""
        rows = self._rows
        slots = rows.slots(self._streams.newest_ids(streams))
        order = np.argsort(streams, kind="stable")
        repeats = streams[order[1:]] == streams[order[:-1]]
        later, earlier = (rows.upload(part[repeats]) for part in (order[1:], order[:-1]))
        differs = torch.zeros(len(streams), dtype=torch.bool, device=rows.device)
        for obs, next_obs in self._compared:
            previous = rows.tensors[next_obs].index_select(0, slots)
            previous[later] = raw[next_obs][earlier]
            differs |= (previous != raw[obs]).any(dim=1)
        return differs
