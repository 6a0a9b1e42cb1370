"""Storage on a torch device. The kernel keeps the links, flags, rewards and priorities, and
tensors keep the other fields. A draw makes one upload, and a write waits once.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from relive import _kernel
from relive._core.columns import convert_columns, prepare_read
from relive._core.device_casts import cast_on_device, refuse_losses
from relive._core.device_rows import DeviceRows
from relive._core.memory import Files
from relive._core.outputs import AnyRows, Output, OutputKind, Read, RowRule, RowSet
from relive._core.row_format import RowFormat
from relive._core.saved import SavedSteps, StreamNames
from relive._core.settings import Settings
from relive._core.storage import NewSteps, NoFastPath, Storage, StorageWriter, undoing_on_error
from relive._schema.fields import match_fields
from relive._util.casting import Array, to_array, to_floats
from relive._util.nests import Nest, leaves, map_leaves, replace_leaves
from relive._util.transfer import (
    RUN_BYTES,
    download,
    download_nest,
    is_plain,
    to_bytes,
    to_device,
    upload,
)
from relive.schema import FLAG_KEYS, Field, Schema, refuse_ragged

# torch can't assign by index to the wider unsigned types, and their bits are the same.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class DeviceStorage(Storage):
    def __init__(self, schema: Schema, settings: Settings, files: Files) -> None:
        refuse_ragged(schema, "device= keeps fixed shapes only")
        on_host = RowFormat(
            Schema({"obs": (), "action": (), "reward": schema.fields["reward"]}), settings
        )
        super().__init__(schema, settings, on_host, files)
        on_device = [field for field in leaves(self.fields) if field not in on_host.write_order]
        self._rows = DeviceRows(on_device, settings.capacity, settings.device)
        pairs = [*zip(leaves(self.fields["obs"]), leaves(self.fields["next_obs"]), strict=True)]
        self._other_side: dict[Any, Field] = dict(pairs) | {later: obs for obs, later in pairs}

    def writer(self, streams: _kernel.Streams) -> StorageWriter:
        return _DeviceWriter(self, streams)

    def update(self, ids: Array, values: Mapping[str, Any]) -> int:
        rows = self._rows
        given = (
            pair
            for name in values.keys() - {"reward", *FLAG_KEYS}
            for pair in match_fields(self.fields[name], values[name], (name,))
        )
        raw, losses = self._to_device(given, ids.shape)
        refuse_losses(download_nest(losses))
        on_host = {name: values[name] for name in values.keys() & {"reward"}}
        columns = convert_columns(self.row_format, ids, on_host)
        terminated, truncated = map(values.get, FLAG_KEYS)
        # With duplicates the last wins, which an indexed write doesn't promise.
        distinct, from_the_end = np.unique(ids.ravel()[::-1], return_index=True)
        self.store.wait_for_save()  # before taking the lock, so that draws can go on
        with rows.lock:
            rows.catch_up()
            stored = (distinct >= self.store.oldest_id()) & (distinct < self._next_id())
            indices = rows.slots(distinct[stored]), ids.size - 1 - from_the_end[stored]
            slots, entries = upload(indices, rows.device)

            applied: list[int] = []

            def copy_in() -> bool:
                for field, tensor in raw.items() if applied else ():
                    rows.tensors[field].index_copy_(0, slots, tensor[entries])
                return bool(applied)

            # With `map`, no bytecode runs between the kernel's return and the note of it in
            # `applied`, so Ctrl-C can't come between the two.
            in_kernel = map(self.store.update, [ids], [columns], [terminated], [truncated])
            rows.change(lambda: applied.extend(in_kernel), copy_in)
        return applied[0]

    def to_host(self, nest: Nest) -> Nest:
        arrays = (to_array("batch", values) for values in download(list(leaves(nest))))
        return replace_leaves(nest, arrays)

    def deliver(self, values: dict[Any, Nest]) -> Any:
        on_host = [array for array in leaves(values) if not isinstance(array, torch.Tensor)]
        uploaded = iter(upload(on_host, self._rows.device))
        return map_leaves(lambda v: v if isinstance(v, torch.Tensor) else next(uploaded), values)

    def overwrite(self, target: Any, rows: Array, source: Array) -> None:
        self.set_rows(target, *upload([np.flatnonzero(rows), source[rows]], self._rows.device))

    def set_rows(self, target: Any, rows: Array, source: Any) -> None:
        dtype = _SIGNED.get(target.dtype, target.dtype)
        target.view(dtype)[rows] = source.view(dtype)

    def counts(self) -> dict[str, int]:
        counts, rows = super().counts(), self._rows
        # The host takes pages as they are first written, and a device takes all at once.
        held = min(counts["added"], rows.capacity) if rows.device.type == "cpu" else rows.capacity
        counts["nbytes"] += held * sum(field.nbytes for field in rows.tensors)
        return counts

    def close(self) -> None:
        super().close()
        self._rows.free()

    def snapshot(
        self, own: _kernel.Streams | None, names: StreamNames | None = None, pauses: bool = False
    ) -> _kernel.Snapshot:
        with self._rows.lock:  # no change is then half done
            self._rows.catch_up()
            return super().snapshot(own, names, pauses=True)  # nothing keeps a tensor's old values

    def export(self, fields: Sequence[Field], ids: range | Array) -> list[Array]:
        rows = self._rows
        ids = np.arange(ids.start, ids.stop, dtype=np.int64) if isinstance(ids, range) else ids
        (slots,) = upload([rows.slots(ids)], rows.device)
        return [rows.tensors[field][slots].numpy(force=True) for field in fields]

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None:
        count, first = len(steps.streams), self._next_id()
        super().restore(restorer, steps)
        raw, _ = self._to_device(((f, steps.values[f]) for f in self._rows.tensors), (count,), True)
        self._rows.write(first, count, raw)

    def _prepare_read(self, plan: Nest, deliver: bool, needs_next_obs: bool) -> Read:
        rows, outputs = self._rows, list(leaves(plan))
        on_device = [output.what in rows.tensors for output in outputs]
        on_host = [output for output, there in zip(outputs, on_device, strict=True) if not there]
        indices_of = {
            output: self._indices_for(output) for output in outputs if output not in on_host
        }
        wanted = tuple(dict.fromkeys(index for some in indices_of.values() for index in some))
        read_host = prepare_read(
            self.store, self.row_format, (tuple(on_host), wanted), needs_next_obs
        )
        places_of = [[*map(wanted.index, indices_of.get(output, ()))] for output in outputs]
        are_ids = [index.what is not OutputKind.SUBSTITUTE_ROW for index in wanted]

        def read(steps: AnyRows, n_step: int, gamma: float, beta: float, rule: RowRule) -> Nest:
            def gather(field: Any, ids: int, *others: int) -> torch.Tensor:
                substitutes = None
                if others and found[others[0]].size:
                    substitutes = self._other_side[field], *(uploaded[at] for at in others)
                return rows.gather(field, uploaded[ids], found[ids].shape, substitutes)

            with rows.lock:
                rows.catch_up()
                small, found = read_host(steps, n_step, gamma, beta, rule)
                indices = [
                    rows.slots(a) if ids else a for a, ids in zip(found, are_ids, strict=True)
                ]
                uploaded = upload([*indices, *(small if deliver else ())], rows.device)
                rest = iter(uploaded[len(indices) :] if deliver else small)
                arrays = [
                    gather(output.what, *places) if places else next(rest)
                    for output, places in zip(outputs, places_of, strict=True)
                ]
            return replace_leaves(plan, arrays)

        return undoing_on_error(self.store, read)

    def _indices_for(self, output: Output) -> list[Output]:
        """The ids of an output's steps, and which entries may come from a step's other side.

        That is `next_obs` for an offset of `obs` past the last step, and `obs` for an offset of
        `next_obs` before the first, or for an opening row.
        """
        kinds, what = [OutputKind.ID], output.what
        may_open = output.rows is RowSet.FIRST and what in leaves(self.fields["next_obs"])
        if what in self._other_side and (output.shifts or may_open):
            kinds += OutputKind.SUBSTITUTE_STEP, OutputKind.SUBSTITUTE_ROW
        return [replace(output, what=kind) for kind in kinds]

    def _to_device(
        self, values: Iterable[tuple[Field, Any]], rows: tuple[int, ...], in_runs: bool = False
    ) -> tuple[dict[Field, torch.Tensor], dict[Field, torch.Tensor]]:
        """Returns each field's bytes, a row for each step, and whether its cast lost a value.

        If the caller can take them `in_runs`, large arrays from the host stay there.
        """
        device = self._rows.device
        tensors, arrays, losses = {}, {}, {}
        for field, value in values:
            if isinstance(value, torch.Tensor) and value.device == device and is_plain(value):
                if not value.ndim and field.takes_one_number:
                    value = value.expand(rows).contiguous()
                field.check_shape(tuple(value.shape), rows)
                tensors[field], lost = cast_on_device(field, value.detach())
                if lost is not None:
                    losses[field] = lost
            else:
                arrays[field] = field.convert(value, rows)
        if in_runs and sum(array.nbytes for array in arrays.values()) > RUN_BYTES:
            device = torch.device("cpu")
        tensors |= zip(arrays, upload(list(arrays.values()), device), strict=True)
        count = math.prod(rows)
        return {f: to_bytes(t).view(count, f.nbytes) for f, t in tensors.items()}, losses

    def _next_id(self) -> int:
        return self.store.counts()["added"]


class _DeviceWriter:
    fast_path = NoFastPath()

    def __init__(self, storage: DeviceStorage, streams: _kernel.Streams) -> None:
        self._storage, self._rows, self._streams = storage, storage._rows, streams
        pairs = zip(leaves(storage.fields["obs"]), leaves(storage.fields["next_obs"]), strict=True)
        self._compared = list(pairs) if storage.settings.check_continuity else []

    def write(self, steps: NewSteps) -> int:
        step, rows, streams, priorities, ends, are_copies = steps
        store, tensors = self._storage.store, self._rows
        on_host = self._storage.row_format.write_order
        count, values = math.prod(rows), dict(match_fields(self._storage.fields, step))
        raw, losses = self._storage._to_device(
            ((f, values[f]) for f in tensors.tensors), rows, True
        )
        store.wait_for_save()  # before taking the lock, so that draws can go on
        with tensors.lock:
            tensors.catch_up()
            breaks = (
                self._find_breaks(raw, streams, count)
                if self._compared and not are_copies
                else None
            )
            breaks, priorities, *fetched = download(
                [breaks, priorities, *(values[field] for field in on_host), *losses.values()]
            )
            refuse_losses(dict(zip(losses, fetched[len(on_host) :], strict=True)))
            arrays = tuple(f.convert(v, rows) for f, v in zip(on_host, fetched, strict=False))
            breaks = None if breaks is None else np.asarray(breaks)
            priorities = None if priorities is None else to_floats("priority", priorities)
            first = store.counts()["added"]

            def copy_in() -> bool:
                if is_added := store.counts()["added"] > first:
                    tensors.write(first, count, raw)
                return is_added

            def in_kernel() -> None:
                nonlocal first
                first = _kernel.write(
                    self._streams,
                    count,
                    arrays,
                    streams,
                    priorities,
                    breaks,
                    None,
                    ends,
                    are_copies,
                )

            tensors.change(in_kernel, copy_in)
        return first

    def _find_breaks(self, raw: dict[Field, torch.Tensor], streams: Array, count: int) -> Any:
        """Whether each `obs` differs from its stream's last `next_obs`, in this write or stored."""
        rows, streams = self._rows, np.broadcast_to(streams.ravel(), count).copy()
        order = np.argsort(streams, kind="stable")
        repeats = streams[order[1:]] == streams[order[:-1]]
        earlier = np.full(count, -1)  # the row of each stream's previous step in this write
        earlier[order[1:][repeats]] = order[:-1][repeats]
        stored = rows.slots(self._streams.newest_ids(streams))
        runs = []
        for start in range(0, count, rows.steps_in_a_run):
            run = slice(start, start + rows.steps_in_a_run)
            runs.append(self._breaks_in(raw, run, stored[run], earlier[run]))
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def _breaks_in(
        self, raw: dict[Field, torch.Tensor], run: slice, stored: Array, earlier: Array
    ) -> Any:
        rows, later = self._rows, np.flatnonzero(earlier >= 0)
        indices = [stored, later, earlier[later]] if len(later) else [stored]
        slots, *within = upload(indices, rows.device)
        differs = None
        for obs, next_obs in self._compared:
            previous = rows.tensors[next_obs].index_select(0, slots)
            if within:
                sources = torch.from_numpy(indices[2]) if raw[next_obs].is_cpu else within[1]
                previous[within[0]] = to_device(raw[next_obs][sources], rows.device)
            leaf_differs = (previous != to_device(raw[obs][run], rows.device)).any(dim=1)
            differs = leaf_differs if differs is None else differs | leaf_differs
        return differs
