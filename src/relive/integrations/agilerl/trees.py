"""AgileRL's two segment trees, which read and write a prioritized buffer's priorities."""

from typing import Any

import numpy as np
from agilerl.components.segment_tree import MinSegmentTree, SumSegmentTree

from relive._util.casting import Array, to_floats, to_ids
from relive.integrations._drawers import LOCK

FLOOR = 1e-5  # the least priority


class _Tree:
    """Reads and writes leaves in the buffer. A sum or a search builds AgileRL's whole tree."""

    _kind: Any
    _memory: Any
    _blank: float
    _reduce: np.ufunc
    capacity: int

    def __init__(self, memory: Any) -> None:
        blank = self._kind(1)
        vars(self).update(
            _memory=memory,
            _blank=blank[0],
            _reduce=blank._reduce,
            operation=blank.operation,
            capacity=1 << (memory.max_size - 1).bit_length(),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} can't be set: set the leaves, or call update_priorities")

    def __getitem__(self, idx: int) -> float:
        return float(self.get_batch([idx])[0])

    def __setitem__(self, idx: int, val: float) -> None:
        self.update_batch([idx], [val])

    def get_batch(self, indices: Any) -> Array:
        memory, slots = self._memory, to_ids(indices, "indices")
        if slots.size and not 0 <= slots.min() <= slots.max() < self.capacity:
            raise IndexError(f"expected indices below {self.capacity}, got {slots.tolist()}")
        leaves = np.full(slots.shape, self._blank)
        with LOCK:
            if (filled := slots < len(memory)).any():
                priorities = memory.buffer.priorities(memory._ids_in(slots[filled]))
                leaves[filled] = priorities**memory.alpha
        return leaves

    def update_batch(self, indices: Any, values: Any) -> None:
        memory, leaves = self._memory, to_floats("values", values).astype(float).reshape(-1)
        least = FLOOR**memory.alpha
        if not (leaves >= least * (1 - 1e-6) if memory.alpha else leaves == 1).all():
            raise ValueError(f"a leaf must be priority^alpha, for a priority of {FLOOR} or more")
        with LOCK:
            if (ids := memory._ids_in(indices)).size:
                priorities = np.broadcast_to(leaves ** (1 / (memory.alpha or 1)), ids.shape)
                memory.buffer.update_priorities(ids, priorities)

    @property
    def tree(self) -> Array:
        nodes: Array = self._built().tree
        nodes.flags.writeable = False
        return nodes

    def operate(self, start: int = 0, end: int = 0) -> float:
        return float(self._built().operate(start, end))

    def _built(self) -> Any:
        built, level = self._kind(self.capacity), self.get_batch(np.arange(self.capacity))
        while level.size:
            built.tree[level.size : 2 * level.size] = level
            level = self._reduce(level[:-1:2], level[1::2])
        return built


class SumTree(_Tree, SumSegmentTree):  # type: ignore[misc]
    _kind = SumSegmentTree

    def sum(self, start: int = 0, end: int = 0) -> float:
        return self.operate(start, end)

    def retrieve(self, upperbound: float) -> int:
        return int(self._built().retrieve(upperbound))

    def retrieve_batch(self, upperbounds: Any) -> Any:
        return self._built().retrieve_batch(upperbounds)


class MinTree(_Tree, MinSegmentTree):  # type: ignore[misc]
    _kind = MinSegmentTree

    def min(self, start: int = 0, end: int = 0) -> float:
        return self.operate(start, end)
