"""Packs an episode, which is a list of dicts, into an array for each key, and unpacks it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from easydict import EasyDict  # type: ignore[import-not-found]
from treevalue import TreeValue, clone  # type: ignore[import-not-found]

from relive import SchemaError
from relive._kernel import copy_dicts, stack_values
from relive._util.casting import Array
from relive._util.nests import map_leaves

Step: TypeAlias = Any  # a dict, or a tree of tensors
Episode: TypeAlias = list[Step]
Columns: TypeAlias = dict[str, Any]  # nested arrays, with a row for each step

# What a column's rows are given back as: a torch dtype, "numpy", "python" or a dict of kinds.
Kind: TypeAlias = Any

_LARGE_OBSERVATION = 1024  # bytes
_IMMUTABLE = frozenset({bool, int, float, str})


@dataclass(frozen=True)
class Form:
    """What packed episodes must have in common to be joined. Pickles name this class."""

    step_type: type
    kinds: dict[str, Kind]
    rows: dict[str, Any]  # the dtype and shape of a row of each column


@dataclass(frozen=True, eq=False, slots=True)
class Packed(Sequence[Step]):
    """An episode as arrays. The steps that it gives are copies. Pickles name this class."""

    form: Form
    columns: Columns
    length: int

    def steps(self) -> Episode:
        steps = unstack(self.form.kinds, map_leaves(np.copy, self.columns), self.length)
        return steps if self.form.step_type is dict else list(map(self.form.step_type, steps))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps())

    def __getitem__(self, index: Any) -> Any:
        return self.steps()[index]


def pack(episode: Episode | Packed, usual: Form | None = None) -> Packed | None:
    """Returns None unless the steps can be rebuilt from arrays, in every type, dtype and shape.

    A form that equals `usual` becomes that object, so that it takes no memory and compares quickly.
    """
    if not isinstance(episode, list):
        return episode
    step_type = type(episode[0])
    if step_type not in (dict, EasyDict) or not (stacked := _stack(episode, step_type)):
        return None
    kinds, rows, columns = stacked
    if "obs" in rows and rows["obs"] == rows.get("next_obs"):
        columns["obs"], columns["next_obs"] = _stored_once(columns["obs"], columns["next_obs"])
    form = Form(step_type, kinds, rows)
    return Packed(usual if usual and form == usual else form, columns, len(episode))


def _stack(dicts: list[Any], kind_of_dict: type) -> tuple[Any, Any, Columns] | None:
    """The kinds, the rows' dtypes and shapes, and the columns of dicts that are all alike."""
    first = dicts[0]
    if set(map(type, dicts)) != {kind_of_dict} or set(map(len, dicts)) != {len(first)}:
        return None
    kinds: dict[str, Kind] = {}
    rows: dict[str, Any] = {}
    columns: Columns = {}
    for key, value in first.items():
        if type(key) is not str:
            return None
        if type(value) is dict:
            if not (stacked := _stack([one.get(key) for one in dicts], dict)):
                return None
            kinds[key], rows[key], columns[key] = stacked
        elif (kind := _kind_of(value)) and (column := stack_values(dicts, key)) is not None:
            kinds[key], rows[key], columns[key] = kind, (column.dtype, column.shape[1:]), column
        else:
            return None
    return (kinds, rows, columns) if columns else None


def _kind_of(value: Any) -> Kind | None:
    if type(value) is torch.Tensor:
        return value.dtype
    if type(value) in (bool, int, float):
        return "python"
    is_numpy = isinstance(value, np.generic) or (type(value) is np.ndarray and value.ndim)
    return "numpy" if is_numpy else None


def _stored_once(obs: Any, next_obs: Any) -> tuple[Any, Any]:
    """The two columns, as views of one array where they are large and each leads to the next."""
    if type(obs) is dict:
        pairs = {key: _stored_once(obs[key], next_obs[key]) for key in obs}
        return {key: pairs[key][0] for key in obs}, {key: pairs[key][1] for key in obs}
    if obs.nbytes < _LARGE_OBSERVATION * len(obs) or obs[1:].tobytes() != next_obs[:-1].tobytes():
        return obs, next_obs
    both = np.concatenate([obs, next_obs[-1:]])
    return both[:-1], both[1:]


def unstack(kind: Kind, column: Any, rows: int) -> list[Any]:
    """The rows as values of this kind, which share the column's memory."""
    if type(kind) is dict:
        children = [unstack(child, column[key], rows) for key, child in kind.items()]
        values = zip(*children, strict=True) if children else [()] * rows
        return [dict(zip(kind, row, strict=True)) for row in values]
    if kind == "python":
        return list(column.tolist())
    if kind == "numpy":
        return list(column)
    return as_tensors(column, kind)


def as_tensors(column: Array, dtype: torch.dtype) -> list[torch.Tensor]:
    """The rows, but not as views of one tensor, whose pickle would take all its memory along."""
    # An array's own iterator ends by raising an error, which takes as long as two rows.
    tensors = [torch.from_numpy(column[row, ...]) for row in range(len(column))]
    return [tensor.to(dtype) for tensor in tensors] if dtype is torch.bfloat16 else tensors


def with_new_steps(episode: Episode) -> Episode:
    """New steps of the same types, which refer to the same values.

    DI-engine's n-step processing assigns to the steps that it is given. If those were the stored
    ones, each draw would make their rewards longer.

    Raises:
        SchemaError: A step is neither a dict nor a tree.
    """
    return copy_dicts(episode) or list(map(_new_step, episode))


def _new_step(step: Step) -> Step:
    if isinstance(step, TreeValue):
        return clone(step)
    if not isinstance(step, Mapping):
        raise SchemaError(f"step: expected a dict, got {type(step).__name__}")
    if type(step) is not EasyDict:
        return copy.copy(step)
    new = EasyDict.__new__(EasyDict)  # its constructor would convert each value again
    dict.update(new, step)
    vars(new).update(vars(step))
    return new


def copy_of(value: Any) -> Any:
    """As `copy.deepcopy`, but quicker for the usual values."""
    if type(value) is torch.Tensor:
        return (value.detach() if value.requires_grad else value).clone()
    if type(value) in _IMMUTABLE:
        return value
    if type(value) is dict:
        return {key: copy_of(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_of, value))
    if isinstance(value, TreeValue):  # whose deep copy would be of another type
        return clone(value, copy_value=copy_of)
    return copy.deepcopy(value)
