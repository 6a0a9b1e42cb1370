"""A draw in the form that DI-engine's learner would otherwise build from its steps."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import treetensor.torch as ttorch  # type: ignore[import-not-found]
from treevalue.tree.common import create_storage  # type: ignore[import-not-found]

from relive._kernel import join_rows
from relive._util.nests import leaves, map_leaves
from relive.integrations.ding.columns import Columns, Kind, pack
from relive.integrations.ding.hindsight import HerRewardModel, relabelled

_PARTS = attrgetter("form", "columns", "length")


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


def collate(episodes: list[Any], her_model: Any) -> Collated | None:
    """Joins the episodes' steps, or those that `her_model.estimate` would give for them.

    Each episode is a `Packed` or a list of steps.
    Returns None, and draws no goal, if the result would differ from the learner's own collation.
    """
    if list in map(type, episodes):  # those that `sample` has given out may have changed
        episodes = list(map(pack, episodes))
        if None in episodes:
            return None
    forms, parts, counts = zip(*map(_PARTS, episodes), strict=True)
    if forms.count(form := forms[0]) < len(forms) or _has_lists(form.kinds):
        return None
    if her_model is None:
        return _as_tree(form.kinds, join_rows(parts, None))
    if not (isinstance(her_model, HerRewardModel) and her_model._can_relabel_columns(form)):
        return None
    lengths = np.array(counts)
    which, steps, goals = her_model._choose_steps(lengths)
    starts = (lengths.cumsum() - lengths)[which]
    goal_obs = join_rows([part["next_obs"] for part in parts], starts + goals)
    columns = join_rows(parts, starts + steps)
    new = relabelled(columns["obs"], columns["next_obs"], goal_obs)
    columns["obs"], columns["next_obs"], columns["reward"] = new
    return _as_tree(form.kinds | {"reward": torch.float32}, columns)


def _has_lists(kinds: dict[str, Kind]) -> bool:
    """Whether `default_collate` leaves the values of some key as a list."""
    return any(
        key.startswith("collate_ignore") or (type(kind) is dict and _has_lists(kind))
        for key, kind in kinds.items()
    )


def _as_tree(kinds: dict[str, Kind], columns: Columns) -> Collated:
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
