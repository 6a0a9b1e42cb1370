"""What a step is made of: the nesting, shape and dtype of each field."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from relive import _kernel
from relive._items import TEXT, by_key, is_text, split_rows, to_ragged, to_texts
from relive._util.casting import (
    BOOL,
    FLOAT32,
    Array,
    natural_dtype,
    same_but_for_unit_axes,
    to_array,
    to_dtype,
)
from relive._util.nests import Nest, Path, format_path, leaves, map_leaves, spellings_of
from relive.batch import BATCH_KEYS
from relive.errors import SchemaError
from relive.ragged import Ragged

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
RESERVED = frozenset({*STEP_KEYS, *BATCH_KEYS, "stream", "streams", "priority", "ids", "self"})
MAX_STEP_BYTES = _kernel.MAX_ROW_BYTES // 2
MAX_AXES = 30  # NumPy 1.26 allows 32, and a batch of sequences adds two


@dataclass(frozen=True)
class Field:
    """One array of a step.

    A `ragged` one has an axis of varying length in front of `shape`, and an `nbytes` of 0. Text is
    ragged too, with the dtype `object`.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # For each key of the path that is a position in a namedtuple, its name there.
    _names: tuple[str | None, ...] = dataclasses.field(default=(), compare=False)
    ragged: bool = False

    @property
    def name(self) -> str:
        return format_path(self.path)

    @property
    def nbytes(self) -> int:
        return 0 if self.ragged else math.prod(self.shape) * self.dtype.itemsize

    def convert(self, value: Any, rows: tuple[int, ...]) -> Any:
        """Returns `value` as a contiguous array of this dtype, with the shape `rows + shape`.

        For a ragged field it is a `Ragged` of those rows, or an array of strings.
        """
        name = self.name
        if self.ragged:
            if self.dtype == TEXT:
                return to_texts(name, value, rows)
            return to_ragged(name, value, rows, self.shape, self.dtype)
        array = _to_regular_array(self.path, value)
        self.check_shape(array.shape, rows)
        return to_dtype(name, value, array, self.dtype).reshape(rows + self.shape)

    def check_shape(self, shape: tuple[int, ...], rows: tuple[int, ...]) -> None:
        expected = rows + self.shape
        if shape != expected and (self.shape or not same_but_for_unit_axes(shape, expected)):
            axis = len(rows)
            others_fit = shape[:axis] + shape[axis + 1 :] == rows + self.shape[1:]
            hint = (
                _ragged_hint(self.path) if self.shape and others_fit and len(shape) > axis else ""
            )
            raise SchemaError(f"{self.name}: expected shape {expected}, got {shape}{hint}")

    def __repr__(self) -> str:
        if self.ragged:
            sizes = ", ".join(map(str, ("*", *self.shape)))
            return "text" if self.dtype == TEXT else f"{self.dtype}[{sizes}]"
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
            if field.ragged and not 0 < unit_bytes(field) <= _kernel.MAX_ITEM_BYTES:
                raise SchemaError(
                    f"{field.name}: a ragged field can't have entries of {field.shape}"
                )
        if (size := sum(field.nbytes for field in leaves(self._fields))) > MAX_STEP_BYTES:
            raise SchemaError(f"a step of {size:,} bytes is past the limit of {MAX_STEP_BYTES:,}")

    @classmethod
    def from_example(cls, obs: Any, action: Any, reward: Any = 0.0, **extras: Any) -> Schema:
        """The schema of one step's values. Pass `reward` only if it is a vector.

        A `Ragged` stands for a ragged field of such values, and a `str` for text.
        """
        return infer_schema(
            {"obs": obs, "action": action, "reward": reward, **extras}, batched=False
        )

    @classmethod
    def from_spaces(cls, observation_space: Any, action_space: Any, **extras: Any) -> Schema:
        """The schema of a single Gymnasium environment.

        Each extra, and `reward` if it is a vector, is a space or an example value. Box, Discrete,
        MultiDiscrete, MultiBinary, Dict and Tuple spaces can be stored. So can Text, MiniGrid's
        mission, Sequence and Graph, as fields of varying size. Others are refused.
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


def unit_bytes(field: Field) -> int:
    """Of one entry along a ragged field's varying axis."""
    return 1 if field.dtype == TEXT else math.prod(field.shape) * field.dtype.itemsize


def refuse_ragged(schema: Schema, reason: str) -> None:
    for field in leaves(schema.fields):
        if field.ragged:
            raise SchemaError(
                f"{field.name}: its size varies, but {reason}. Pad or encode it, or use a "
                "relive.Buffer on the host"
            )


def infer_schema(values: Mapping[str, Any], batched: bool, ragged: Collection[str] = ()) -> Schema:
    """The schema of a step's values, which if `batched` have a leading axis of rows."""
    fields = {name: _infer_fields((name,), one, batched, ragged) for name, one in values.items()}
    return with_ragged(Schema(fields), ragged)


def with_ragged(schema: Schema, names: Collection[str]) -> Schema:
    """The schema in which the first axis of each named leaf varies."""
    if not names:
        return schema
    fields = {name: schema.fields[name] for name in ("obs", "action", *schema.extras)}
    known = [spellings_of(field.path) for field in leaves(fields)]
    for name in sorted(set(names).difference(*known)):
        options = ", ".join(spellings[0] for spellings in known)
        raise SchemaError(f"ragged: {name!r} is not one of the leaves {options}")

    def declared(field: Field) -> Field:
        if field.ragged or not set(names) & set(spellings_of(field.path)):
            return field
        if not field.shape:
            raise SchemaError(f"{field.name}: a ragged field needs an axis to vary, got a scalar")
        return replace(field, shape=field.shape[1:], ragged=True)

    return Schema(map_leaves(declared, fields) | {"reward": schema.fields["reward"]})


def _infer_fields(path: Path, value: Any, batched: bool, ragged: Collection[str] = ()) -> Nest:
    name = format_path(path)
    if len(path) > _kernel.MAX_DEPTH:
        raise SchemaError(f"{path[0]}: nested more than {_kernel.MAX_DEPTH} deep")
    if _is_space(value):
        return _fields_of_space(path, value)
    if isinstance(value, Mapping):
        for key in value.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
            if type(key) not in (str, int):
                raise SchemaError(f"{name}: expected keys of type str or int, got {key!r}")
        return {k: _infer_fields((*path, k), child, batched, ragged) for k, child in value.items()}
    if is_text(value, batched) and path != ("reward",):
        return Field(path, (), TEXT, ragged=True)
    if isinstance(value, Ragged):
        return _infer_ragged(path, [value.values])
    if ragged and set(ragged) & set(spellings_of(path)):
        return _infer_ragged(path, split_rows(name, value) if batched else [value])
    if isinstance(value, tuple) and path != ("reward",):
        children = (_infer_fields((*path, i), v, batched, ragged) for i, v in enumerate(value))
        return with_names(tuple(children), len(path), getattr(value, "_fields", None))
    array = _to_regular_array(path, value)
    return Field(path, array.shape[batched:], natural_dtype(value, array))


def _infer_ragged(path: Path, items: list[Any]) -> Field:
    """From the first item that isn't an empty list, which has neither a dtype nor other axes."""
    name = format_path(path)
    for item in items:
        if not isinstance(item, list | tuple) or item:
            array = to_array(name, item)
            if not array.ndim:
                raise SchemaError(f"{name}: a ragged field needs an axis to vary, got a scalar")
            return Field(path, array.shape[1:], natural_dtype(item, array), ragged=True)
    raise SchemaError(
        f"{name}: an empty list can't settle the schema. Give an empty array, or pass schema="
    )


def _fields_of_space(path: Path, space: Any) -> Nest:
    kinds = {base.__name__ for base in type(space).__mro__}
    if kinds & {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}:
        return Field(path, tuple(map(int, space.shape)), np.dtype(space.dtype))
    if kinds & {"Dict", "Tuple"}:
        return _infer_fields(path, space.spaces, False)
    if kinds & {"Text", "MissionSpace"}:
        return Field(path, (), TEXT, ragged=True)
    if "Sequence" in kinds:
        return _repeated(path, _fields_of_space(path, space.feature_space))
    if "Graph" in kinds:
        parts = {"nodes": _fields_of_space((*path, "nodes"), space.node_space)}
        if space.edge_space is not None:
            parts["edges"] = _fields_of_space((*path, "edges"), space.edge_space)
            parts["edge_links"] = Field((*path, "edge_links"), (2,), np.dtype(np.int32))
        return _repeated(path, parts)
    raise SchemaError(
        f"{format_path(path)}: a {type(space).__name__} space can't be stored, since its values "
        "have no fixed form. Use a wrapper that pads or encodes it as a Box"
    )


def _repeated(path: Path, fields: Nest) -> Nest:
    """The fields of any number of such values."""
    if isinstance(fields, dict):
        return {key: _repeated(path, child) for key, child in fields.items()}
    if isinstance(fields, tuple) or fields.ragged:
        raise SchemaError(
            f"{format_path(path)}: a Sequence or a Graph can hold arrays and Dicts of them, but no "
            "Tuple, and nothing else of varying size"
        )
    return replace(fields, ragged=True)


def _to_regular_array(path: Path, value: Any) -> Array:
    try:
        return to_array(format_path(path), value)
    except SchemaError as error:
        if isinstance(value, list | Ragged) and "inhomogeneous" in str(error):
            raise SchemaError(f"{error}{_ragged_hint(path)}") from None
        raise


def _ragged_hint(path: Path) -> str:
    if path[0] in ("reward", "terminated", "truncated"):
        return ""
    name = spellings_of(("obs", *path[1:]) if path[0] == "next_obs" else path)[0]
    return f". If its length is meant to vary, build the buffer with ragged=[{name!r}]"


def _is_space(value: Any) -> bool:
    # By name, so that Gymnasium need not be imported.
    return any(base.__name__ == "Space" for base in type(value).__mro__)


def _as_reward(field: Nest) -> Field:
    is_fixed = isinstance(field, Field) and not field.ragged
    if is_fixed and math.prod(field.shape) == 1:
        return Field(("reward",), (), FLOAT32)
    if is_fixed and len(field.shape) == 1 and field.shape[0] > 0:
        return Field(("reward",), field.shape, FLOAT32)
    raise SchemaError(f"reward: expected a scalar or a vector for each step, got {field}")


def match_fields(fields: Nest, value: Any, path: Path = ()) -> Iterator[tuple[Field, Any]]:
    """Yields each field of a nest with its part of `value`, which must be nested alike."""
    if isinstance(fields, Field):
        yield fields, value
        return
    if isinstance(fields, dict):
        if not isinstance(value, Mapping) and all(field.ragged for field in leaves(fields)):
            value = by_key(value, fields)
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
