"""What all three storages have in common.

The kernel keeps the ids, links, rewards and priorities wherever the other bytes are, so all that
concerns those alone goes straight to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from relive import _kernel
from relive._storage.columns import convert_columns
from relive._storage.layout import Layout
from relive._storage.memory import Files
from relive._storage.protocol import Dictionaries, Read, StreamNames, View
from relive._storage.settings import Settings
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.ragged import Ragged, replace_rows
from relive.schema import Field, Schema

# Each prepared read keeps working memory, and `fields=` can ask for any number of them.
MAX_READS = 32


class KernelBacked(ABC):
    def __init__(self, schema: Schema, settings: Settings, layout: Layout, files: Files) -> None:
        self.schema, self.settings, self.fields = schema, settings, schema.fields
        self.frame_fields, self._layout = layout.frame_fields, layout
        self._reads: dict[Hashable, Read] = {}
        rate = None
        if limit := settings.limit:
            rate = _kernel.RateLimit(limit.samples_per_insert, limit.min_size, limit.tolerance)
        self._store = _kernel.Store(
            files,
            settings.capacity,
            layout.for_kernel,
            settings.sampler._factory(),
            np.random.SeedSequence(settings.seed).generate_state(4, np.uint64).tolist(),
            rate,
        )

    @abstractmethod
    def _prepare(self, plan: Nest, deliver: bool) -> Read: ...

    def reader(self, plan: Callable[..., Nest], *options: Hashable) -> Read:
        key = plan, options, False
        return self._reads.get(key) or self._add_read(*key)

    def batch_reader(self, plan: Callable[..., Nest], *options: Hashable) -> Read:
        key = plan, options, True
        return self._reads.get(key) or self._add_read(*key)

    def _add_read(
        self, plan: Callable[..., Nest], options: tuple[Hashable, ...], deliver: bool
    ) -> Read:
        if len(self._reads) >= MAX_READS:
            self._reads.clear()
        read = self._reads[plan, options, deliver] = self._prepare(plan(self, *options), deliver)
        return read

    def counts(self) -> dict[str, int]:
        return self._store.counts()

    def close(self) -> None:
        self._store.close()

    def snapshot(
        self, own: _kernel.Streams | None, names: StreamNames | None = None, pauses: bool = False
    ) -> _kernel.Snapshot:
        return _kernel.Snapshot(self._store, own, *names or StreamNames(), pauses, bool(names))

    def kernel_column(self, field: Field) -> int | None:
        return self._layout.column_of.get(field)

    def export(self, fields: Sequence[Field], ids: range | Array) -> list[Array]:
        return []

    def begin_epoch(self) -> int:
        return self._store.begin_epoch()

    def frame_bytes(self) -> int:
        return self._store.frame_bytes()

    def item_bytes(self) -> int:
        return self._store.item_bytes()

    def dictionaries(self) -> Dictionaries:
        return {}

    def begin_restore(
        self, first_id: int, first_slot: int, dictionaries: Dictionaries
    ) -> _kernel.Restorer:
        return _kernel.Restorer(self._store, first_id, first_slot)

    def new_streams(self) -> _kernel.Streams:
        return _kernel.Streams(self._store)

    def size(self) -> int:
        return self._store.size()

    def ids(self) -> Array:
        return self._store.ids()

    def drop_before(self, id: int) -> int:
        return self._store.drop_before(id)

    def clear(self) -> None:
        self._store.clear()

    def priorities(self, ids: Array) -> Array:
        return self._store.priorities(ids).reshape(ids.shape)

    def update_priorities(self, ids: Array, errors: Array) -> int:
        return self._store.update_priorities(ids, errors)

    def mostly_breaks(self) -> bool:
        return self._store.mostly_breaks()

    def num_episodes(self) -> int:
        return self._store.whole_episodes()

    def episode_ids(self, id: int) -> Array:
        return self._store.episode_ids(id)

    def draw_episode_ids(self, count: int, replace: bool, max_steps: int) -> tuple[Array, Array]:
        return self._store.draw_episode_ids(count, replace, max_steps)

    def draw_episode_starts(self, count: int, replace: bool, max_steps: int) -> tuple[Array, Array]:
        return self._store.draw_episode_starts(count, replace, max_steps)

    def update(self, ids: Array, values: Mapping[str, Any], terminated: Array | None) -> int:
        return self._store.update(ids, convert_columns(self._layout, ids, values), terminated)

    def check_terminations(self, ids: Array, terminated: Array) -> None:
        self._store.check_terminations(ids, terminated)

    def episode_table(self) -> tuple[Array, Array, Array]:
        first_ids, lengths, returns = self._store.episode_table()
        return first_ids, lengths, returns.reshape(-1, *self.fields["reward"].shape)

    def ended_episodes(self, was_open: Array, since: int) -> tuple[Array, Array, int]:
        return self._store.ended_episodes(was_open, since)

    def cut_episodes(self, ids: Array) -> None:
        self._store.cut_episodes(ids)

    def save_draw_state(self) -> _kernel.SavedDrawState:
        return self._store.save_draw_state()

    def restore_draw_state(self, saved: _kernel.SavedDrawState) -> None:
        self._store.restore_draw_state(saved)

    def mark_as_copy(self, number: int) -> None:
        self._store.mark_as_copy(number)

    def copy_key(self) -> int:
        return self._store.copy_key()

    def files(self) -> Files:
        return self._store.files()


def undoing_on_error(store: _kernel.Store, read: Read) -> Read:
    """For a read that may fail after the kernel has drawn, as for want of memory."""

    def guarded(steps: int | Array, n_step: int, gamma: float, beta: float, view: View) -> Nest:
        before = store.save_draw_state()
        try:
            return read(steps, n_step, gamma, beta, view)
        except BaseException:
            store.restore_draw_state(before)
            raise

    return guarded


class NumpyBatches:
    """For a storage whose reads give NumPy arrays."""

    def to_host(self, nest: Nest) -> Nest:
        return nest

    def deliver(self, values: Nest) -> Nest:
        return values

    def overwrite(self, target: Array, rows: Array, source: Array) -> None:
        if not _kernel.copy_rows(target, rows, source):
            target[rows] = source[rows]

    def set_rows(self, target: Any, rows: Array, source: Any) -> None:
        if isinstance(target, Ragged):
            replace_rows(target, rows, source)
        else:
            target[rows] = source
