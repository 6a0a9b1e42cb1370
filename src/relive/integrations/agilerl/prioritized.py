"""AgileRL's prioritized buffer."""

from typing import Any

import numpy as np
import torch
from agilerl.components import replay_buffer as stock

import relive
from relive._util.casting import Array, to_floats
from relive.integrations._drawers import LOCK, next_seed
from relive.integrations.agilerl.trees import FLOOR, MinTree, SumTree
from relive.integrations.agilerl.uniform import ReplayBuffer, Setting

_FLAGS = bool, np.bool_, type(None)


class PrioritizedReplayBuffer(ReplayBuffer, stock.PrioritizedReplayBuffer):  # type: ignore[misc]
    """Proportional priorities, floored at 1e-5, with weights scaled over the whole buffer.

    `weights` is `(B,)`, since Rainbow's loss is, and a column would broadcast against it.

    Attributes:
        max_priority: What new rows get: the highest priority so far, and at first 1.
    """

    alpha = Setting()
    max_priority: float

    def __init__(
        self,
        max_size: int,
        alpha: float = 0.6,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        check_collection: bool = True,
    ) -> None:
        self.alpha = relive.Prioritized(alpha).alpha
        super().__init__(max_size, device, dtype, check_collection=check_collection)

    def add(self, data: Any) -> Any:
        with LOCK:
            self._release(self._write(data, priority=self.max_priority)[1])

    def sample(
        self, batch_size: int, return_idx: bool | float = False, *, beta: float = 0.4
    ) -> Any:
        """Always gives `weights` and `idxs`. A number as the second argument is `beta`."""
        if not isinstance(return_idx, _FLAGS):
            if beta != 0.4:
                raise TypeError(f"beta was given twice, as {return_idx} and as {beta}")
            beta = return_idx
        with LOCK:
            buffer, overrides = self._stored(), self._overrides
            if "_sample_proportional" in overrides:
                batch = buffer.get(self._ids_in(self._sample_proportional(batch_size)))
            else:
                batch = buffer.sample(batch_size, beta=beta)
            slots = batch.id % self.max_size
            weights = torch.from_numpy(batch.weight)
            if "_sample_proportional" in overrides or "_calculate_weights" in overrides:
                weights = self._calculate_weights(torch.from_numpy(slots), beta)
            self._drawn[slots] = batch.id
            weights, idxs = weights.to(self._float_dtype), torch.from_numpy(slots[:, None])
            return self._form.with_keys(self._transitions(batch), weights=weights, idxs=idxs)

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        with LOCK:
            ids, priorities = self._ids_in(indices), to_floats("priorities", priorities).reshape(-1)
            if not ids.size:
                return
            if priorities.size == 1:
                priorities = priorities.repeat(ids.size)
            drawn = self._drawn[slots := ids % self.max_size]
            self.buffer.update_priorities(np.where(drawn < 0, ids, drawn), priorities)
            self._drawn[slots] = -1
            self.max_priority = max(self.max_priority, float(np.abs(priorities).max()))

    @property
    def sum_tree(self) -> Any:
        """A `SumSegmentTree` of priority^alpha by index. Setting a leaf sets that priority."""
        return SumTree(self)

    @property
    def min_tree(self) -> Any:
        """A `MinSegmentTree` of the same leaves."""
        return MinTree(self)

    @property
    def tree_ptr(self) -> int:
        return self._cursor

    # AgileRL's own versions of the next two would build its whole trees at each call.

    def _sample_proportional(self, batch_size: int) -> torch.Tensor:
        return torch.from_numpy(self._stored().sample(batch_size, fields=()).id % self.max_size)

    def _calculate_weights(self, indices: Any, beta: float) -> torch.Tensor:
        """(P / P_min)^-beta for each index, where P is its chance of being drawn."""
        buffer = self._stored()
        any_row = buffer.sample(1, beta=1, fields=())
        least = any_row.weight * any_row.probability
        chances = buffer.get(self._ids_in(indices), fields=()).probability
        return torch.from_numpy(np.minimum(least / chances, 1) ** np.float32(beta)).to(self.device)

    def _forget(self) -> None:
        super()._forget()
        self.max_priority = 1.0
        # The id that each index stood for when it was drawn, so that a late update can be skipped.
        self._drawn: Array = np.empty(0, np.int64)

    def _create(self, envs: int) -> relive.Buffer:
        sampler = relive.Prioritized(self.alpha, eps=0, floor=FLOOR, normalize="buffer")
        self._drawn = np.full(self.max_size, -1, np.int64)
        return relive.Buffer(
            self.max_size, sampler=sampler, seed=next_seed(), check_collection=self.check_collection
        )
