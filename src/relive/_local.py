"""What a buffer and its selections have in common: they read one ring, in this process."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from relive import _kernel
from relive._core.core import Core
from relive._core.outputs import Rows
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import Array, to_ids
from relive._util.kinds import Device, Kind
from relive._util.nests import Nest, map_leaves
from relive._util.prefetch import Epoch
from relive.batch import Batch
from relive.errors import NotEnoughData, NotStored, RateLimited, SchemaError
from relive.options import DrawOptions, ReadOptions
from relive.schema import Schema
from relive.source import DrawMark, Source, VaryingOptions, finishing
from relive.views.base import Values, View
from relive.views.columns import read_column
from relive.views.episodes import WholeEpisodes
from relive.views.epochs import EpochOrder
from relive.views.hindsight import Hindsight
from relive.views.options import sequences_view, view_of, windows_view
from relive.views.plans import check_batch_size
from relive.views.wanted import Offsets
from relive.views.windows import RewardTransform

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

T = TypeVar("T")


class LocalSource(Source[Kind]):
    """A source whose ids are a buffer's own, so that its steps can be looked up."""

    _core: Core

    @abstractmethod
    def ids(self) -> Array:
        """The ids of its steps, oldest first."""

    @property
    def schema(self) -> Schema | None:
        """The fields of a step, or None until the first add."""
        storage = self._core.storage
        return storage.schema if storage else None

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
        offsets: Offsets | None = None,
    ) -> Batch[Kind]:
        """The windows that start at these ids, as `sample` builds them, with weight 1.

        The ids' shape leads each array's. A single id gives one row. The padding id -1 gives zeros,
        with weight 0. A last row that is no transition has weight 0 too, its own `obs` as
        `next_obs`, and a `discount` of NaN.

        Raises:
            KeyError: An id isn't stored.
        """
        view = windows_view(n_step, gamma, hindsight, reward_transform, fields, offsets)
        return self._get(view, ids)

    def get_sequences(
        self,
        ids: Any,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        pad: bool = True,
        align: Literal["departure", "arrival"] = "departure",
        n_step: int = 1,
        gamma: float | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch[Kind]:
        """The runs around these anchors, as `sample_sequences` builds them, with weight 1.

        The ids' shape comes before the axis of time, as it comes first in `get`.

        Raises:
            KeyError: An id isn't stored.
            NotEnoughData: Under `pad=False`, a run needs padding.
        """
        windows = windows_view(n_step, gamma, None, reward_transform, fields)
        return self._get(sequences_view(windows, length, burn_in, cross_episodes, pad, align), ids)

    def get_episode(self, id: int, **options: Unpack[ReadOptions]) -> Batch[Kind]:
        """The stored part of the episode that holds this step, as `get(ids, **options)` builds it.

        Raises:
            KeyError: The step isn't stored.
        """
        ids = to_ids(id, "id")
        if ids.size != 1:
            raise SchemaError(f"id: expected one id, got shape {ids.shape}")
        self._storage_for(ids, NotStored)
        view = WholeEpisodes(windows_view(**options))
        return view.end_to_end(self._read(view, ids.ravel(), 0.0))

    def locate(self, ids: Any) -> tuple[Array, Array, Array]:
        """For each id: its episode's oldest stored step, and how many are stored before and after.

        Each array has the ids' shape. The padding id gives -1, 0 and 0.

        Raises:
            KeyError: An id isn't stored.
        """
        ids = to_ids(ids)
        if (storage := self._core.storage or self._storage_for(ids[ids != -1], NotStored)) is None:
            return ids.copy(), np.zeros_like(ids), np.zeros_like(ids)
        first, before, after = _kernel.locate(storage.store, ids)
        return first.reshape(ids.shape), before.reshape(ids.shape), after.reshape(ids.shape)

    def shift(self, ids: Any, offsets: Any) -> tuple[Array, Array]:
        """The id of the step so many after each, and a mask of where that lies out of reach.

        There the id is clamped to the stored steps of the episode. The two arguments broadcast. The
        padding id stays what it is, with its mask set.

        Raises:
            KeyError: An id isn't stored.
        """
        ids, offsets = to_ids(ids), to_ids(offsets, "offsets")
        if ids.shape != offsets.shape:
            try:
                shape = np.broadcast_shapes(ids.shape, offsets.shape)
            except ValueError:
                raise SchemaError(
                    f"offsets: the shape {offsets.shape} doesn't broadcast with the ids' "
                    f"{ids.shape}. For each offset from each id, pass ids[:, None]"
                ) from None
            check_batch_size(math.prod(shape), 0)
            ids, offsets = (np.broadcast_to(array, shape).copy() for array in (ids, offsets))
        if (storage := self._core.storage or self._storage_for(ids[ids != -1], NotStored)) is None:
            return ids.copy(), np.ones(ids.shape, bool)
        shifted, is_pad = _kernel.shift(storage.store, ids, offsets)
        return shifted.reshape(ids.shape), is_pad.reshape(ids.shape)

    def column(self, path: str) -> Any:
        """A field, extra or leaf, such as `"obs/state"`, of its steps in the order of `ids`."""
        steps = self._all_steps()
        if (storage := self._core.if_built()) is None:
            raise NotEnoughData("the buffer is empty")
        return read_column(storage, path, steps)

    def priorities(self, ids: Any) -> Array:
        """The priority p of each id, as float64 in the ids' shape. KeyError if one isn't stored."""
        self._core.settings.sampler._require_priorities("priorities")
        ids = to_ids(ids)
        storage = self._storage_for(ids, NotStored)
        return storage.store.priorities(ids).reshape(ids.shape) if storage else np.empty(ids.shape)

    @overload
    def epoch(
        self,
        batch_size: int,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        prefetch: int = 0,
        device: None = None,
        transform: None = None,
        **options: Unpack[DrawOptions],
    ) -> Epoch[Batch[Kind]]: ...
    @overload
    def epoch(
        self,
        batch_size: int,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        prefetch: int = 0,
        device: Device,
        transform: None = None,
        **options: Unpack[DrawOptions],
    ) -> Epoch[Batch[torch.Tensor]]: ...
    @overload
    def epoch(
        self,
        batch_size: int,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        prefetch: int = 0,
        device: Device | None = None,
        transform: Callable[[Batch], T],
        **options: Unpack[DrawOptions],
    ) -> Epoch[T]: ...
    def epoch(
        self,
        batch_size: int,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        start: int = 0,
        prefetch: int = 0,
        device: Device | None = None,
        transform: Callable[[Batch], Any] | None = None,
        **options: Unpack[DrawOptions],
    ) -> Epoch[Any]:
        """One pass over the steps that can be drawn now, whatever the sampler, with weight 1.

        Over all ranks each step comes once, in an order that depends only on `seed` and the ids.
        Every rank gets the same number of batches, of which the last two may be smaller. A step
        that is retired or evicted before its turn is left out.

        Args:
            batch_size: The most rows in a batch of one rank.
            seed: The same on every rank, and a new one for each epoch.
            rank: Which of the `world_size` processes this is.
            world_size: How many processes share the epoch.
            start: How many batches to skip, for a resume.
            prefetch: As in `batches`. A thread pays only where batches are large or transformed.
            device: As in `batches`.
            transform: As in `batches`.
            **options: As in `batches`, but for `beta`.

        Raises:
            NotEnoughData: There are too few steps to give every rank its batches.
        """
        given = VaryingOptions(self, batch_size, options)
        if options.get("beta") is not None:
            raise ValueError("beta: an epoch takes every step once, so its weights are all 1")

        def current_view() -> View:
            return view_of(**{name: one for name, one in given.now().items() if name != "beta"})

        view, ids = current_view(), self.ids()
        order = EpochOrder(self._core.if_built(), ids, view, seed)
        parts = order.of_rank(batch_size, rank, world_size)
        if arguments.integer("start", start, least=0) and self._has_used_up_steps():
            raise ValueError(
                "start: under max_uses, steps have been used up, so this epoch may have another "
                "order than the one to resume. Leave start out, to go through all that remain"
            )
        parts = parts[arguments.integer("start", start, least=0, most=len(parts)) :]
        remaining = iter(parts)

        def draw() -> Batch:
            now = current_view() if given.varying else view
            values = order.read(next(remaining), now, self._draw_rows)
            if self._core.settings.sampler._has_priorities:
                del values["probability"]  # the sampler had no part in the draw
            return Batch(values)

        return Epoch(finishing(draw, device, transform), *self._drawing_ahead(prefetch), len(parts))

    def _has_used_up_steps(self) -> bool:
        store = self._core.require().store
        return self._traits.counts_uses and store.count_drawable(False, False) < store.size()

    def _all_steps(self) -> _kernel.Selection | None:
        """What stands for all of its steps in a read."""
        return None

    def _draw_rows(self, view: View, rows: Rows, beta: float = 0.0) -> Values:
        try:
            return self._read(view, rows, beta)
        except (RateLimited, NotEnoughData):
            if not self._traits.waits_for_steps:
                raise
        return self._core.waiting(partial(self._read, view, rows, beta))

    def _wait_for_storage(self) -> None:
        if self._core.storage is None and self._traits.counts_uses:
            self._core.waiting(self._core.require)

    def _mark_draws(self) -> DrawMark:
        if (storage := self._core.if_built()) is None:
            return DrawMark(lambda: None)
        saved = storage.store.save_draw_state()
        return DrawMark(partial(storage.store.restore_draw_state, saved), saved.branch_key)

    def _update(self, ids: Array, values: dict[str, Nest]) -> int:
        storage = self._core.storage or self._storage_for(ids[ids != -1], ValueError)
        return storage.update(ids, values) if storage else 0

    def _retire(self, ids: Array) -> int:
        storage = self._core.storage or self._storage_for(ids[ids != -1], ValueError)
        return storage.store.retire(ids) if storage else 0

    def _update_priorities(self, ids: Array, errors: Array) -> int:
        storage = self._core.storage or self._storage_for(ids[ids != -1], ValueError)
        return storage.store.update_priorities(ids, errors) if storage else 0

    def _never_issued(self, ids: Array) -> Array:
        storage = self._core.if_built()
        return (ids < -1) | (ids >= (storage.counts()["added"] if storage else 0))

    def _refuse_priorities(self, feature: str) -> None:
        self._core.settings.sampler._require_priorities(feature)

    def _read(self, view: View, rows: Rows, beta: float) -> Values:
        storage = self._core.require()
        if view.follows_links:
            self._core.check_breaks(storage)
        return view.read(storage, rows, beta)

    def _get(self, view: View, ids: Any) -> Batch[Kind]:
        """Builds a view's rows from ids of any shape."""
        ids = to_ids(ids)
        if self._storage_for(ids, NotStored) is None:
            raise NotEnoughData("the buffer is empty")
        values = self._read(view, ids, 0.0)
        if ids.ndim <= 1:
            return Batch(values)
        return Batch(map_leaves(lambda array: array.reshape(ids.shape + array.shape[1:]), values))

    def _storage_for(self, ids: Array, error: type[Exception]) -> Storage | None:
        """The storage. If there is none yet, any id raises `error`."""
        storage = self._core.if_built()
        if storage is None and ids.size:
            raise error(f"id {ids.flat[0]} was never issued: nothing has been added yet")
        return storage
