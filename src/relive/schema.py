"""What a step is made of: the nesting, shape and dtype of each field."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from relive import _kernel
from relive._util.casting import (
    BOOL,
    FLOAT32,
    Array,
    natural_dtype,
    same_but_for_unit_axes,
    to_array,
    to_dtype,
)
from relive._util.nests import Nest, Path, format_path, leaves, map_leaves
from relive.batch import BATCH_KEYS
from relive.errors import SchemaError

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
RESERVED = frozenset({*STEP_KEYS, *BATCH_KEYS, "stream", "streams", "priority", "ids", "self"})
MAX_STEP_BYTES = _kernel.MAX_ROW_BYTES // 2
MAX_AXES = 30  # NumPy 1.26 allows 32, and a batch of sequences adds two


@dataclass(frozen=True)
class Field:
    """One array of a step."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # For each key of the path that is a position in a namedtuple, its name there.
    _names: tuple[str | None, ...] = dataclasses.field(default=(), compare=False)

    @property
    def name(self) -> str:
        return format_path(self.path)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def convert(self, value: Any, rows: tuple[int, ...]) -> Array:
        """Returns `value` as a contiguous array of this dtype, with the shape `rows + shape`."""
        name = self.name
        array = to_array(name, value)
        self.check_shape(array.shape, rows)
        return to_dtype(name, value, array, self.dtype).reshape(rows + self.shape)

    def check_shape(self, shape: tuple[int, ...], rows: tuple[int, ...]) -> None:
        expected = rows + self.shape
        if shape != expected and (self.shape or not same_but_for_unit_axes(shape, expected)):
            raise SchemaError(f"{self.name}: expected shape {expected}, got {shape}")

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]" if self.shape else str(self.dtype)


class Schema:
    """The fields of a step. A buffer takes its schema from the first add unless it is given one.

    Build one with `from_spaces` or `from_example`. Schemas are immutable, and equal if their
    fields are.
    """

    __slots__ = ("_fields",)

    def __init__(self, fields: Mapping[str, Nest]) -> None:
        """`fields` has a nest of `Field` for `obs`, `action`, `reward` and each extra."""
        obs, action, reward = fields["obs"], fields["action"], fields["reward"]
        extras = {name: nest for name, nest in fields.items() if name not in STEP_KEYS[:3]}
        for name in sorted(RESERVED & extras.keys()):
            raise SchemaError(f"{name}: an extra can't take this name, which relive uses itself")
        self._fields: dict[str, Nest] = {
            "obs": obs,
            "action": action,
            "reward": _as_reward(reward),
            "next_obs": map_leaves(lambda f: replace(f, path=("next_obs", *f.path[1:])), obs),
            "terminated": Field(("terminated",), (), BOOL),
            "truncated": Field(("truncated",), (), BOOL),
            **extras,
        }
        for field in leaves(self._fields):
            if len(field.shape) > MAX_AXES:
                raise SchemaError(f"{field.name}: more than {MAX_AXES} axes")
        if (size := sum(field.nbytes for field in leaves(self._fields))) > MAX_STEP_BYTES:
            raise SchemaError(f"a step of {size:,} bytes is past the limit of {MAX_STEP_BYTES:,}")

    @classmethod
    def from_example(cls, obs: Any, action: Any, reward: Any = 0.0, **extras: Any) -> Schema:
        """The schema of one step's values. Pass `reward` only if it is a vector."""
        return infer_schema(
            {"obs": obs, "action": action, "reward": reward, **extras}, batched=False
        )

    @classmethod
    def from_spaces(cls, observation_space: Any, action_space: Any, **extras: Any) -> Schema:
        """The schema of a single Gymnasium environment.

        Each extra, and `reward` if it is a vector, is a space or an example value. Box, Discrete,
        MultiDiscrete, MultiBinary, Dict and Tuple spaces can be stored; others are refused.
        """
        spaces = {"obs": observation_space, "action": action_space}
        for name, space in spaces.items():
            if not _is_space(space):
                raise SchemaError(f"{name}: expected a Gymnasium space, got {reprlib.repr(space)}")
        return infer_schema({"reward": 0.0, **extras, **spaces}, batched=False)

    @property
    def fields(self) -> dict[str, Nest]:
        """The fields by name, in their nesting. Each leaf has a `shape` and a `dtype`."""
        return dict(map_leaves(lambda field: field, self._fields))

    @property
    def extras(self) -> tuple[str, ...]:
        """The names of the extras."""
        return tuple(self._fields)[len(STEP_KEYS) :]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(frozenset(leaves(self._fields)))

    def __repr__(self) -> str:
        shown = ("obs", "action", "reward", *self.extras)
        return f"Schema({', '.join(f'{name}={self._fields[name]}' for name in shown)})"


def infer_schema(values: Mapping[str, Any], batched: bool) -> Schema:
    """The schema of a step's values, which if `batched` have a leading axis of rows."""
    return Schema({name: _infer_fields((name,), value, batched) for name, value in values.items()})


def _infer_fields(path: Path, value: Any, batched: bool) -> Nest:
    name = format_path(path)
    if len(path) > _kernel.MAX_DEPTH:
        raise SchemaError(f"{path[0]}: nested more than {_kernel.MAX_DEPTH} deep")
    if _is_space(value):
        kinds = {base.__name__ for base in type(value).__mro__}
        if kinds & {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}:
            return Field(path, tuple(map(int, value.shape)), np.dtype(value.dtype))
        if not kinds & {"Dict", "Tuple"}:
            raise SchemaError(
                f"{name}: a {type(value).__name__} space can't be stored, since its values have "
                "no fixed shape. Use a wrapper that pads or encodes it as a Box"
            )
        value = value.spaces
    if isinstance(value, Mapping):
        for key in value.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
            if type(key) not in (str, int):
                raise SchemaError(f"{name}: expected keys of type str or int, got {key!r}")
        return {key: _infer_fields((*path, key), child, batched) for key, child in value.items()}
    if isinstance(value, tuple) and path != ("reward",):
        children = (_infer_fields((*path, i), child, batched) for i, child in enumerate(value))
        return with_names(tuple(children), len(path), getattr(value, "_fields", None))
    array = to_array(name, value)
    return Field(path, array.shape[batched:], natural_dtype(value, array))


def _is_space(value: Any) -> bool:
    # By name, so that Gymnasium need not be imported.
    return any(base.__name__ == "Space" for base in type(value).__mro__)


def _as_reward(field: Nest) -> Field:
    if isinstance(field, Field) and math.prod(field.shape) == 1:
        return Field(("reward",), (), FLOAT32)
    if isinstance(field, Field) and len(field.shape) == 1 and field.shape[0] > 0:
        return Field(("reward",), field.shape, FLOAT32)
    raise SchemaError(f"reward: expected a scalar or a vector for each step, got {field}")


def match_fields(fields: Nest, value: Any, path: Path = ()) -> Iterator[tuple[Field, Any]]:
    """Yields each field of a nest with its part of `value`, which must be nested alike."""
    if isinstance(fields, Field):
        yield fields, value
        return
    if isinstance(fields, dict):
        if not isinstance(value, Mapping):
            raise SchemaError(
                f"{format_path(path)}: expected a dict with the keys {list(fields)}, "
                f"got {type(value).__name__}"
            )
        given = list(value.keys())
        for key in (key for key in given if key not in fields):
            raise SchemaError(
                f"{format_path((*path, key))}: unknown field, expected {list(fields)}"
            )
        for key in (key for key in fields if key not in given):
            raise SchemaError(f"{format_path((*path, key))}: missing field, got only {given}")
    elif not isinstance(value, tuple) or len(value) != len(fields):
        raise SchemaError(
            f"{format_path(path)}: expected a tuple of {len(fields)}, got {reprlib.repr(value)}"
        )
    else:
        value = _in_order(fields, value, path)
    for key in fields if isinstance(fields, dict) else range(len(fields)):
        yield from match_fields(fields[key], value[key], (*path, key))


def with_names(fields: tuple[Nest, ...], depth: int, names: Sequence[str] | None) -> Nest:
    """Notes in the fields of a tuple, whose path has `depth` keys, that it is a namedtuple."""

    def named(name: str, field: Field) -> Field:
        known = list(field._names or [None] * len(field.path))
        known[depth] = name
        return replace(field, _names=tuple(known))

    if names is None:
        return fields
    pairs = zip(names, fields, strict=True)
    return tuple(map_leaves(partial(named, name), child) for name, child in pairs)


def names_of(fields: tuple[Nest, ...], depth: int) -> tuple[str | None, ...]:
    """What `with_names` has noted: a name, or None, for each member."""
    first_leaves = (next(leaves(child), None) for child in fields)
    return tuple(leaf._names[depth] if leaf and leaf._names else None for leaf in first_leaves)


def _in_order(fields: tuple[Nest, ...], value: Any, path: Path) -> Any:
    """A namedtuple's members go by their names, if the schema was made from one that had those."""
    given = getattr(value, "_fields", ())
    names = names_of(fields, len(path)) if given else ()
    if not any(name in given and name != given[at] for at, name in enumerate(names)):
        return value
    if set(names) != set(given):
        raise SchemaError(f"{format_path(path)}: expected a namedtuple of {names}, got {given}")
    return tuple(value[given.index(name)] for name in names)


def convert_step(
    fields: Nest, step: Mapping[str, Any], rows: tuple[int, ...]
) -> dict[Field, Array]:
    """Checks the values of a write, and returns the array of each field."""
    return {field: field.convert(value, rows) for field, value in match_fields(fields, step)}
