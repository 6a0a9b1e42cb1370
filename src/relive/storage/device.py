"""Storage on a torch device. The kernel keeps the links, flags, rewards and priorities, and a
tensor for each other field keeps step i's bytes in row i mod capacity.
"""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from relive import _kernel
from relive.casting import BOOL, Array, shareable, to_array
from relive.errors import SchemaError, needs
from relive.nests import Nest, leaves, map_leaves
from relive.schema import Field, Schema, pair_up
from relive.storage.host import Storage
from relive.storage.interface import ConvertingPen, Pen, Quantity, Read, Take, View
from relive.storage.layout import Layout
from relive.storage.memory import Files
from relive.storage.settings import Settings

with needs("torch", "torch"):
    import torch

ON_HOST = ("reward", "terminated", "truncated")


class DeviceRows:
    """The tensors. They hold bytes, so that every dtype can be indexed and compared alike."""

    def __init__(self, fields: list[Field], capacity: int, device: torch.device) -> None:
        self.capacity, self.device = capacity, device
        # The kernel's part of a call and the tensors' part must happen as one.
        self.lock = threading.RLock()
        with torch.inference_mode(False):  # tensors made within it can't be written outside it
            self.tensors = {
                field: torch.empty((capacity + 1, field.nbytes), dtype=torch.uint8, device=device)
                for field in fields
            }
        for tensor in self.tensors.values():
            tensor[capacity] = 0  # what padding reads

    def upload(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(shareable(array)).to(self.device, non_blocking=True)

    def slots(self, ids: Array) -> torch.Tensor:
        return self.upload(np.where(ids < 0, self.capacity, ids % self.capacity).ravel())

    def as_bytes(self, field: Field, values: Any, count: int) -> torch.Tensor:
        tensor = values if isinstance(values, torch.Tensor) else self.upload(values)
        if not tensor.numel():
            return tensor.new_empty((count, field.nbytes), dtype=torch.uint8)
        # An axis of size 1 counts as contiguous with any stride, which a view as bytes refuses.
        flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
        return flat.view(torch.uint8).view(count, field.nbytes)

    def gather(self, field: Field, slots: torch.Tensor, rows: tuple[int, ...]) -> torch.Tensor:
        raw, dtype = self.tensors[field].index_select(0, slots), torch_dtype(field)
        typed = raw.view(-1).view(dtype) if raw.numel() else raw.to(dtype)
        return typed.view(rows + field.shape)


def torch_dtype(field: Field) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, field.dtype.name)
    return dtype


class DeviceStorage(Storage):
    def __init__(self, schema: Schema, settings: Settings, layout: Layout, files: Files) -> None:
        # The kernel's observation is one flag: whether a step differs from the last `next_obs`.
        reward = schema.fields["reward"]
        links = Schema({"obs": Field(("obs",), (), BOOL), "action": (), "reward": reward})
        self._host = Storage(links, settings, Layout(links, settings), files)
        self.schema, self.settings, self.fields = schema, settings, schema.fields
        self.store, self.layout, self._reads = self._host.store, self._host.layout, {}
        on_device = [field for field in leaves(self.fields) if field.path[0] not in ON_HOST]
        self.written = [*(self.fields[name] for name in ON_HOST), *on_device]
        self.rows = DeviceRows(on_device, settings.capacity, settings.device)

    def pen(self) -> Pen:
        pairs = zip(leaves(self.fields["obs"]), leaves(self.fields["next_obs"]), strict=True)
        return _DevicePen(self._host.kernel_pen(), self, list(pairs))

    def convert(self, step: Mapping[str, Any], rows: tuple[int, ...]) -> list[Any]:
        """Tensors that are on the device already stay there, and have only their shapes checked."""
        values = {f: self._convert(f, value, rows) for f, value in pair_up(self.fields, step)}
        return [values[field] for field in self.written]

    def _convert(self, field: Field, value: Any, rows: tuple[int, ...]) -> Any:
        if not (isinstance(value, torch.Tensor) and value.device == self.rows.device) or (
            value.is_complex() or value.layout != torch.strided
        ):
            return field.convert(value, rows)
        field.check_shape(tuple(value.shape), rows)
        return value.detach().reshape(rows + field.shape)

    def update(self, ids: Array, values: Mapping[str, Any]) -> int:
        given = {
            field: self._convert(field, value, ids.shape)
            for name in values.keys() - {"reward"}
            for field, value in pair_up(self.fields[name], values[name], (name,))
        }
        checks = _Checks()
        raw = {
            f: self.rows.as_bytes(f, checks.cast(f, value), ids.size) for f, value in given.items()
        }
        checks.fetch({})
        # With duplicates the last wins, which an indexed write doesn't promise.
        distinct, from_the_end = np.unique(ids.ravel()[::-1], return_index=True)
        self.store.wait_for_save()  # before taking the lock, so that draws can go on
        with self.rows.lock:
            stored = distinct >= self.store.oldest_id()
            applied = self._host.update(ids, {k: values[k] for k in values.keys() & {"reward"}})
            slots = self.rows.slots(distinct[stored])
            entries = self.rows.upload(ids.size - 1 - from_the_end[stored])
            for field, tensor in raw.items():
                self.rows.tensors[field].index_copy_(0, slots, tensor[entries])
        return applied

    def snapshot(self) -> _kernel.Snapshot:
        with self.rows.lock:  # no write is then half done
            return super().snapshot()

    def export(self, snapshot: _kernel.Snapshot, field: Field, first: int, count: int) -> Array:
        if field not in self.rows.tensors:
            return super().export(snapshot, field, first, count)
        ids = snapshot.progress().first_id + first + np.arange(count)
        return self.rows.tensors[field][self.rows.slots(ids)].numpy(force=True)

    def to_host(self, nest: Nest) -> Nest:
        return map_leaves(lambda values: to_array("batch", values), nest)

    def deliver(self, values: Nest) -> Nest:
        upload = self.rows.upload
        return map_leaves(lambda v: v if isinstance(v, torch.Tensor) else upload(v), values)

    def overwrite(self, target: Any, rows: Array, source: Array) -> None:
        target[self.rows.upload(np.flatnonzero(rows))] = self.rows.upload(source[rows])

    def counts(self) -> dict[str, int]:
        counts, rows = super().counts(), self.rows
        # The host takes pages as they are first written, and a device takes all at once.
        held = min(counts["added"], rows.capacity) if rows.device.type == "cpu" else rows.capacity
        counts["nbytes"] += held * sum(field.nbytes for field in rows.tensors)
        return counts

    def close(self) -> None:
        super().close()
        with self.rows.lock:
            self.rows.tensors.clear()

    def _prepare(self, takes: Nest) -> Read:
        rows = self.rows
        fields = {take: take.what for take in leaves(takes) if take.what in rows.tensors}
        ids_of = {take.rows: Take(take.rows, Quantity.ID) for take in fields}
        on_host = map_leaves(lambda take: () if take in fields else take, takes)
        read_host = self._host._prepare((on_host, ids_of))

        def read(steps: int | Array, n_step: int, gamma: float, beta: float, view: View) -> Nest:
            with rows.lock:
                values, ids = read_host(steps, n_step, gamma, beta, view)
                slots = {kind: (rows.slots(ids[kind]), ids[kind].shape) for kind in ids}

                def fetch(take: Any, value: Any) -> Any:
                    return rows.gather(take.what, *slots[take.rows]) if take in fields else value

                return map_leaves(fetch, takes, values)

        return read


class _Checks:
    """Casts on the device. Whether each kept its values is learnt in the call's one transfer."""

    def __init__(self) -> None:
        self._losses: dict[Field, torch.Tensor] = {}

    def cast(self, field: Field, value: Any) -> Any:
        dtype = torch_dtype(field)
        if not isinstance(value, torch.Tensor) or value.dtype == dtype:
            return value
        result = value.to(dtype)
        if value.is_floating_point() and dtype.is_floating_point:
            lost = result.isinf() & value.isfinite()
        else:
            lost = (result.to(value.dtype) != value) | ((result.float() < 0) != (value.float() < 0))
            real, whole = (value, result) if value.is_floating_point() else (result, value)
            if real.is_floating_point() and whole.dtype != torch.bool:
                # Past the integers' range, a cast may saturate and so survive the round trip.
                lost |= ~real.isfinite() | (real.double() >= torch.iinfo(whole.dtype).max + 1.0)
        self._losses[field] = lost.any()
        return result

    def fetch(self, wanted: dict[Any, Any]) -> dict[Any, Any]:
        """Brings float32 and bool tensors to the host, or raises if a cast lost something."""
        tensors = {key: value for key, value in wanted.items() if isinstance(value, torch.Tensor)}
        parts = [part.reshape(-1).float() for part in (*tensors.values(), *self._losses.values())]
        flat = torch.cat(parts).cpu().numpy() if parts else np.empty(0)
        *pieces, losses = np.split(
            flat, np.cumsum([t.numel() for t in tensors.values()], dtype=int)
        )
        for field, lost in zip(self._losses, losses, strict=True):
            if lost:
                expected = (
                    "0 or 1" if field.dtype == BOOL else f"values that {field.dtype} can hold"
                )
                raise SchemaError(f"{field.name}: expected {expected}, got others")
        return wanted | {
            key: piece != 0 if tensor.dtype == torch.bool else piece
            for (key, tensor), piece in zip(tensors.items(), pieces, strict=True)
        }


class _DevicePen(ConvertingPen):
    def __init__(
        self, pen: _kernel.Writer, storage: DeviceStorage, pairs: list[tuple[Field, Field]]
    ) -> None:
        super().__init__(pen)
        self._kernel_pen, self._rows, self._written = pen, storage.rows, storage.written
        self._store = storage.store
        self._pairs = pairs if storage.settings.check_continuity else []

    def write(
        self,
        count: int,
        leaves: list[Any],
        streams: Array,
        priorities: Array | None,
        marks: Array | None = None,
    ) -> int:
        rows, checks = self._rows, _Checks()
        values = [checks.cast(*pair) for pair in zip(self._written, leaves, strict=True)]
        small, bulk = values[: len(ON_HOST)], zip(self._written[3:], values[3:], strict=True)
        raw = {field: rows.as_bytes(field, value, count) for field, value in bulk}
        zeros = np.zeros(count, BOOL)
        self._store.wait_for_save()  # before taking the lock, so that draws can go on
        with rows.lock:
            stream_of_row = np.broadcast_to(streams.ravel(), count).copy()
            differs = self._differs(raw, stream_of_row) if self._pairs and marks is None else zeros
            reward, *flags, differs = checks.fetch(dict(enumerate([*small, differs]))).values()
            first, kept = self._store.counts()["added"], min(count, rows.capacity)
            slots = rows.slots(np.arange(first + count - kept, first + count))

            def copy_in() -> None:
                for field, tensor in raw.items():
                    rows.tensors[field].index_copy_(0, slots, tensor[count - kept :])

            try:
                self._pen.write(count, [reward, differs, zeros, *flags], streams, priorities, marks)
                copy_in()
            except BaseException:
                if self._store.counts()["added"] > first:  # Ctrl-C must not leave half a row
                    copy_in()
                raise
        return first

    def _differs(self, raw: dict[Field, torch.Tensor], streams: Array) -> torch.Tensor:
        """Whether each `obs` differs from its stream's last `next_obs`, in this write or stored."""
        rows = self._rows
        slots = rows.slots(self._kernel_pen.newest_ids(streams))
        order = np.argsort(streams, kind="stable")
        repeats = streams[order[1:]] == streams[order[:-1]]
        later, earlier = (rows.upload(part[repeats]) for part in (order[1:], order[:-1]))
        differs = torch.zeros(len(streams), dtype=torch.bool, device=rows.device)
        for obs, next_obs in self._pairs:
            previous = rows.tensors[next_obs].index_select(0, slots)
            previous[later] = raw[next_obs][earlier]
            differs |= (previous != raw[obs]).any(dim=1)
        return differs
