"""What a step is made of: the nesting, shape and dtype of each field."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from relive import _kernel
from relive._schema.fields import Field, unit_bytes
from relive._schema.inference import infer_fields, is_space
from relive._util.casting import BOOL, FLOAT32
from relive._util.nests import Nest, leaves, map_leaves, spellings_of
from relive.errors import SchemaError

__all__ = ["Field", "Schema"]
Field.__module__ = __name__  # where pickles look for it

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
FLAG_KEYS = ("terminated", "truncated")
# The names that no extra can take. Add none: a saved buffer may have an extra of any other name.
RESERVED = frozenset(
    {*STEP_KEYS, "stream", "streams", "priority", "ids", "self"}  # of arguments
    | {"discount", "steps", "id", "weight", "probability", "relabelled", "source", "local_id"}
    | {"valid", "is_first", "is_last", "anchor_id"}
)
MAX_STEP_BYTES = _kernel.MAX_ROW_BYTES // 2
MAX_AXES = 30  # NumPy 1.26 allows 32, and a batch of sequences adds two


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
        if taken := RESERVED & extras.keys():
            raise SchemaError(
                f"{min(taken)}: an extra can't take this name, which relive uses itself"
            )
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

        A reward of one value is a scalar, except in the joint steps of a team of one.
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
            if not is_space(space):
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

    def _field_bytes(self) -> dict[str, int]:
        """The bytes that each field takes in one step of a batch."""
        return {name: sum(f.nbytes for f in leaves(nest)) for name, nest in self._fields.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash(frozenset(leaves(self._fields)))

    def __repr__(self) -> str:
        shown = ("obs", "action", "reward", *self.extras)
        return f"Schema({', '.join(f'{name}={self._fields[name]}' for name in shown)})"


def refuse_ragged(schema: Schema, reason: str) -> None:
    for field in leaves(schema.fields):
        if field.ragged:
            raise SchemaError(
                f"{field.name}: its size varies, but {reason}. Pad or encode it, or use a "
                "relive.Buffer on the host"
            )


def infer_schema(values: Mapping[str, Any], batched: bool, ragged: Collection[str] = ()) -> Schema:
    """The schema of a step's values, which if `batched` have a leading axis of rows."""
    fields = {name: infer_fields((name,), one, batched, ragged) for name, one in values.items()}
    reward = fields["reward"]
    if isinstance(reward, Field) and reward.shape == (1,) and not _is_team_of_one(fields):
        fields["reward"] = replace(reward, shape=())
    return with_ragged(Schema(fields), ragged)


def _is_team_of_one(fields: Mapping[str, Nest]) -> bool:
    """Whether this is a joint step of one agent, whose reward then keeps the agents' axis."""
    masks = fields.get("alive"), fields.get("next_alive")
    has_masks = all(isinstance(m, Field) and (m.shape, m.dtype) == ((1,), BOOL) for m in masks)
    return has_masks and isinstance(fields["obs"], dict)


def with_ragged(schema: Schema, names: Collection[str]) -> Schema:
    """The schema in which the first axis of each named leaf varies."""
    if not names:
        return schema
    fields = {name: schema.fields[name] for name in ("obs", "action", *schema.extras)}
    known = [spellings_of(field.path) for field in leaves(fields)]
    if unknown := set(names).difference(*known):
        options = ", ".join(spellings[0] for spellings in known)
        raise SchemaError(f"ragged: {min(unknown)!r} is not one of the leaves {options}")

    def declared(field: Field) -> Field:
        if field.ragged or not set(names) & set(spellings_of(field.path)):
            return field
        if not field.shape:
            raise SchemaError(f"{field.name}: a ragged field needs an axis to vary, got a scalar")
        return replace(field, shape=field.shape[1:], ragged=True)

    return Schema(map_leaves(declared, fields) | {"reward": schema.fields["reward"]})


def _as_reward(field: Nest) -> Field:
    is_fixed = isinstance(field, Field) and not field.ragged
    if is_fixed and len(field.shape) == 1 and field.shape[0] > 0:
        return Field(("reward",), field.shape, FLOAT32)
    if is_fixed and math.prod(field.shape) == 1:
        return Field(("reward",), (), FLOAT32)
    raise SchemaError(f"reward: expected a scalar or a vector for each step, got {field}")
