"""A draw in the form that DI-engine's learner would otherwise build from its steps."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import torch
import treetensor.torch as ttorch  # type: ignore[import-not-found]
from treevalue.tree.common import create_storage  # type: ignore[import-not-found]

from relive._util.nests import leaves, map_leaves
from relive.integrations.ding.columns import Columns, Kind


class Collated(ttorch.Tensor):  # type: ignore[misc]
    """A tree of tensors, which `default_collate` hands on as it is. `json()` gives it as a dict.

    The learner also reads its data step by step, so `len`, iteration and an index go by steps.
    """

    def __len__(self) -> int:
        return len(_rows_of(self.json()))

    def __iter__(self) -> Iterator["LazyStep"]:
        columns = self.json()
        return map(LazyStep, repeat(columns), _rows_of(columns))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            columns = self.json()
            return LazyStep(columns, _rows_of(columns)[index])
        return super().__getitem__(index)


class LazyStep(Mapping[str, Any]):
    """A step whose tensors are made only when they are read."""

    __slots__ = ("_columns", "_index")

    def __init__(self, columns: dict[str, Any], index: int) -> None:
        self._columns, self._index = columns, index

    def __getitem__(self, key: str) -> Any:
        return map_leaves(lambda column: column[self._index], self._columns[key])

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._columns else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


def _rows_of(columns: dict[str, Any]) -> range:
    return range(next(leaves(columns)).shape[0])


def can_collate(kinds: dict[str, Kind], blank: Columns) -> bool:
    """Whether `default_collate` makes a tensor of each column. It makes lists of some kinds."""
    for key, kind in kinds.items():
        if key.startswith("collate_ignore"):
            return False
        if type(kind) is dict and not can_collate(kind, blank[key]):
            return False
        if type(kind) is str and kind == "python" and blank[key].ndim > 1:
            return False
    return bool(kinds)


def collate(kinds: dict[str, Kind], columns: Columns) -> Collated:
    """What `default_preprocess_learn` gets from `default_collate` for these steps."""
    # With a discrete action, DI-engine drops the last axis of each value of shape (1,).
    kind, action = kinds.get("action"), columns.get("action")
    drops_axis = action is None or kind is torch.int64
    if kind == "numpy" and isinstance(action, np.ndarray):
        drops_axis = action.dtype == np.int64 and action.ndim > 1

    def tensor(kind: Kind, column: Any) -> torch.Tensor:
        result = torch.from_numpy(
            column[:, 0] if drops_axis and column.shape[1:] == (1,) else column
        )
        if type(kind) is not str:
            return result if result.dtype is kind else result.to(kind)
        return result.float() if kind == "python" and result.is_floating_point() else result

    # From a dict, the constructor would take a millisecond, to format each tensor as text.
    return Collated(create_storage(map_leaves(tensor, kinds, columns)))
