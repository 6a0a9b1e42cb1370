"""The order of an epoch, and each rank's part of it."""

from collections.abc import Callable

import numpy as np

from relive import _kernel
from relive._core.storage import Storage, random_state
from relive._util import arguments
from relive._util.casting import Array
from relive.errors import NotEnoughData, Undrawable
from relive.views.base import Values, View


class EpochOrder:
    """A shuffle of those of `ids` that `view` can draw."""

    def __init__(self, storage: Storage | None, ids: Array, view: View, seed: int) -> None:
        seed = arguments.integer("seed", seed, least=0, most=2**128)
        if storage is None:
            raise NotEnoughData("the buffer is empty")
        self._store = storage.store
        is_drawable = _kernel.can_draw(self._store, ids, view.needs)
        self._total, ids = len(ids), ids if is_drawable.all() else ids[is_drawable]
        order = _kernel.random_order(len(ids), random_state(seed)[0])
        has_no_gaps = len(ids) > 0 and ids[-1] - ids[0] == len(ids) - 1
        self._ids = order + ids[0] if has_no_gaps else ids.take(order)

    def of_rank(self, batch_size: int, rank: int, world_size: int) -> Array:
        """Where each of a rank's batches starts and ends in the order, `(batches, 2)`.

        In each round every rank takes a batch. The last rounds share what is left evenly.
        """
        world_size = arguments.integer("world_size", world_size)
        rank = arguments.integer("rank", rank, least=0, most=world_size - 1)
        steps, batch_size = len(self._ids), arguments.integer("batch_size", batch_size)
        if not steps:
            raise NotEnoughData(
                f"an epoch needs steps, and none of the {self._total:,} can be drawn"
            )
        full_rounds, left = divmod(steps, batch_size * world_size)
        last_rounds = int(left > 0)
        if 0 < left < world_size:  # some rank would get an empty batch
            if not full_rounds or batch_size == 1:
                raise NotEnoughData(
                    f"{steps:,} steps can't give {world_size} ranks the same number of batches of "
                    f"at most {batch_size}, with none empty"
                )
            full_rounds, last_rounds, left = full_rounds - 1, 2, left + batch_size * world_size
        starts = (np.arange(full_rounds) * world_size + rank) * batch_size
        pieces = np.arange(last_rounds) * world_size + rank
        count = max(last_rounds * world_size, 1)
        last = steps - left + np.stack([pieces, pieces + 1], 1) * left // count
        return np.concatenate([np.stack([starts, starts + batch_size], 1), last])

    def read(
        self, bounds: Array, view: View, draw: Callable[[View, _kernel.Choice], Values]
    ) -> Values:
        """Draws the steps within one row of `of_rank`, less those that can no longer be drawn."""
        start, end = bounds.tolist()
        ids = self._ids[start:end]
        while len(ids):
            try:
                return draw(view, _kernel.Choice(ids))
            except Undrawable:
                ids = ids[_kernel.can_draw(self._store, ids, view.needs)]
        raise NotEnoughData(
            "all the steps of this batch have been evicted or retired since the epoch began"
        )
