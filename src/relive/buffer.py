"""The buffer: a thin front over a storage, a sampler and the views."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from relive import arguments
from relive.batch import Batch
from relive.casting import INT64, Array, same_but_for_unit_axes, to_floats, to_ids
from relive.errors import SchemaError, warn
from relive.samplers import Sampler, Uniform
from relive.samplers.base import require_priorities, resolve_beta
from relive.schema import Schema
from relive.storage.contents import Contents
from relive.storage.host import Storage
from relive.storage.settings import Settings
from relive.views.nstep import RewardTransform, check_gamma, read_transitions
from relive.views.plans import field_names
from relive.writer import Writer, Writing


@dataclass(frozen=True)
class Stats:
    """A buffer's counters. All but `size` and `nbytes` cover its whole life, `clear` or not.

    Attributes:
        size: Steps stored now.
        added: Steps ever added.
        sampled: Steps returned by draws. `get` doesn't count.
        replay_ratio: `sampled / added`.
        episodes: Episodes that have ended, by a flag, `end_episode` or a break.
        breaks: Episodes that ended unflagged, because `obs` wasn't the last `next_obs`.
        stale_updates: Entries of updates that were skipped because their step had been evicted.
        nbytes: Bytes held now.
    """

    size: int = 0
    added: int = 0
    sampled: int = 0
    replay_ratio: float = 0.0
    episodes: int = 0
    breaks: int = 0
    stale_updates: int = 0
    nbytes: int = 0


class Buffer(Writing):
    """A replay buffer. It is safe under threads, and a context manager.

    Args:
        capacity: The number of steps kept, over all streams. When it is full the oldest goes.
        sampler: The rule by which `sample` draws steps.
        seed: The same seed and calls give the same batches. No global random state is used.
        schema: The fields of a step. By default the first add settles them.
        check_continuity: Whether a step whose `obs` isn't the last `next_obs` begins a new
            episode. If False, only the flags and `end_episode` end episodes.
    """

    def __init__(
        self,
        capacity: int,
        *,
        sampler: Sampler = Uniform(),  # noqa: B008 (immutable)
        seed: int | None = None,
        schema: Schema | None = None,
        check_continuity: bool = True,
    ) -> None:
        super().__init__(Contents(Settings(capacity, sampler, seed, check_continuity)))
        self._warned_of_breaks = False
        if schema is not None:
            if not isinstance(schema, Schema):
                raise TypeError(f"schema must be a relive.Schema, got {type(schema).__name__}")
            self._contents.storage = self._contents.build(schema)

    def writer(self) -> Writer:
        """A new writer, whose streams never meet the buffer's own or another writer's."""
        self._require_open()
        return Writer(self._contents)

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draws steps with the buffer's sampler, and builds a window of k steps from each.

        k is `n_step`, or less where the episode ends or no later step is stored yet. For a window
        that starts at step t, the target is `reward + discount * V(next_obs)`, with

            reward = sum of gamma^i r(t + i) for i < k
            discount = gamma^k, or 0 if the last step terminated

        `obs`, `action`, the extras and `id` are those of step t. `next_obs`, `terminated`,
        `truncated` and extras named `next_*` are those of the last step. `steps` is k.

        Args:
            batch_size: The number of rows.
            n_step: The most steps in a window.
            gamma: The discount. Without it `n_step` must be 1, and the batch has no `discount`.
            beta: The exponent of the importance weights, in place of the sampler's.
            reward_transform: Maps an array of single rewards, before they are summed.
            fields: Which of `obs`, `action`, `next_obs` and the extras to fetch. By default, all.

        Raises:
            NotEnoughData: The buffer doesn't hold enough to draw from.
        """
        count = arguments.integer("batch_size", batch_size)
        beta = resolve_beta(self._contents.settings.sampler, beta)
        return self._read(count, n_step, gamma, beta, reward_transform, fields)

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """The windows that start at these ids, `(B,)`, as `sample` builds them, with weight 1.

        Raises:
            KeyError: An id isn't stored.
        """
        ids = to_ids(ids)
        if not same_but_for_unit_axes(ids.shape, (ids.size,)):
            raise SchemaError(f"ids: expected one axis, got shape {ids.shape}")
        self._require_storage_for(ids, KeyError)
        return self._read(ids, n_step, gamma, 0.0, reward_transform, fields)

    def _read(
        self,
        steps: int | Array,
        n_step: int,
        gamma: float | None,
        beta: float,
        reward_transform: RewardTransform | None,
        fields: Iterable[str] | None,
    ) -> Batch:
        n_step = arguments.integer("n_step", n_step)
        gamma = check_gamma(n_step, gamma)
        storage = self._contents.for_draw()
        if n_step > 1:
            self._warn_of_breaks(storage)
        names = field_names(fields)
        return Batch(read_transitions(storage, steps, n_step, gamma, beta, reward_transform, names))

    def _warn_of_breaks(self, storage: Storage) -> None:
        if not self._warned_of_breaks and storage.store.mostly_breaks():
            self._warned_of_breaks = True
            warn(
                "most steps begin a new episode, because their obs isn't the next_obs of their "
                "stream's last step, so windows hold a single step. Give each environment its own "
                "stream or, if observations change between steps on purpose, pass "
                "check_continuity=False to trust the flags alone"
            )

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Sets p = max(|error| + eps, floor) for each id, and returns how many it set.

        `ids` has any shape, and `errors` the same but for axes of size 1. Evicted ids and the
        padding id -1 are skipped. With duplicates the last wins.

        Raises:
            ValueError: An error is NaN or infinite, or an id was never issued. Nothing has changed.
        """
        require_priorities(self._contents.settings.sampler, "update_priorities")
        ids, errors = to_ids(ids), to_floats("errors", errors)
        if not same_but_for_unit_axes(ids.shape, errors.shape):
            raise SchemaError(f"errors: expected the ids' shape {ids.shape}, got {errors.shape}")
        storage = self._contents.storage or self._require_storage_for(ids[ids != -1], ValueError)
        return storage.store.update_priorities(ids, errors) if storage else 0

    def priorities(self, ids: Any) -> Array:
        """The priority p of each id, as float64 in the ids' shape. KeyError if one isn't stored."""
        require_priorities(self._contents.settings.sampler, "priorities")
        ids = to_ids(ids)
        storage = self._require_storage_for(ids, KeyError)
        return storage.store.priorities(ids).reshape(ids.shape) if storage else np.empty(ids.shape)

    def _require_storage_for(self, ids: Array, error: type[Exception]) -> Storage | None:
        storage = self._contents.existing()
        if storage is None and ids.size:
            raise error(f"id {ids.flat[0]} was never issued: nothing has been added yet")
        return storage

    def ids(self) -> Array:
        """The ids of the stored steps, oldest first."""
        storage = self._contents.existing()
        return storage.store.ids() if storage else np.empty(0, INT64)

    def drop_before(self, id: int) -> int:
        """Evicts every step with a smaller id, and returns how many that was."""
        id = arguments.integer("id", id, least=0, most=self.stats().added)
        storage = self._contents.existing()
        return storage.store.drop_before(id) if storage else 0

    def clear(self) -> None:
        """Evicts every step and ends every episode. The schema stays, and ids are not reused."""
        if storage := self._contents.existing():
            storage.store.clear()

    def close(self) -> None:
        """Frees the buffer's memory. Batches already drawn stay valid."""
        self._contents.close()

    def stats(self) -> Stats:
        """The buffer's counters, all from one moment."""
        storage = self._contents.existing()
        if storage is None:
            return Stats()
        counts = storage.store.counts()
        return Stats(**counts, replay_ratio=counts["sampled"] / max(counts["added"], 1))

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds."""
        return self._contents.settings.capacity

    @property
    def sampler(self) -> Sampler:
        """The rule by which steps are drawn."""
        return self._contents.settings.sampler

    @property
    def schema(self) -> Schema | None:
        """The fields of a step, or None until the first add."""
        storage = self._contents.storage
        return storage.schema if storage else None

    @property
    def nbytes(self) -> int:
        """The bytes held now. They grow as the ring fills for the first time."""
        return self.stats().nbytes

    def __len__(self) -> int:
        storage = self._contents.existing()
        return storage.store.size() if storage else 0

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._contents.closed:
            return f"<Buffer of {self.capacity:,} steps, closed>"
        return (
            f"<Buffer with {len(self):,} of {self.capacity:,} steps in "
            f"{self.nbytes / 1e6:,.1f} MB, {self.sampler}, {self.schema or 'no schema yet'}>"
        )
