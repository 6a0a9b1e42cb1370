"""All that is fixed when a lockstep buffer is made."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import TypedDict

from relive._util import arguments
from relive._util.nests import Nest, leaves, map_leaves
from relive.samplers import Prioritized, Sampler, Uniform
from relive.schema import Field, Schema, refuse_ragged

MAX_CAPACITY = 2**28  # a distance in the ring shares 32 bits with three flags and the sign
RUN_BYTES = 64 << 20
FLAGS = ("terminated", "truncated")

_ON_THE_HOST = "relive.Buffer has it, and `to_buffer` and `from_buffer` convert between the two"
_ALTERNATIVES = {
    **dict.fromkeys(("frame_stack", "stack_axis", "compress", "scratch_dir"), _ON_THE_HOST),
    **dict.fromkeys(("shared", "limit", "hindsight", "fields", "align", "ragged"), _ON_THE_HOST),
    **dict.fromkeys(("check_collection", "when_full"), _ON_THE_HOST),
    **dict.fromkeys(("stream", "streams"), "row e is env e, and `where=` leaves rows out"),
    "priority": "a new step inherits its priority, until `update_priorities` sets it",
    "reward_transform": "transform the rewards before you add them",
    "pad": "sequences are always padded, so weigh the loss by `batch.valid`",
    "seed": "in JAX, each draw takes a key",
    "device": "in JAX, use `jax.default_device` or `jax.device_put`",
}


@dataclass(frozen=True)
class Spec:
    """A buffer's checked arguments, and the columns that hold all its fields but the flags."""

    capacity: int
    num_envs: int
    schema: Schema
    sampler: Sampler
    check_continuity: bool
    may_evict: bool  # false for a copy of a `Buffer` with when_full="raise", which takes no adds
    columns: tuple[Field, ...]
    step_bytes: int
    fields: dict[str, Nest] = field(compare=False)
    column_of: dict[str, Nest] = field(compare=False)  # indices in `columns`, nested as `fields` is
    # The columns of each leaf of obs and next_obs, if continuity is checked.
    compared_columns: tuple[tuple[int, int], ...] = field(compare=False)

    @property
    def blank(self) -> int:
        """A slot past the ring that stays zero. A row that doesn't exist is read from it."""
        return self.capacity

    @property
    def spare(self) -> int:
        """A slot past the ring that is never read. A row that is left out is written to it."""
        return self.capacity + 1

    @property
    def slots(self) -> int:
        return self.capacity + 2

    @property
    def steps_in_a_run(self) -> int:
        """How many steps `to_buffer` and `from_buffer` copy at a time."""
        return max(1, RUN_BYTES // self.step_bytes)


def make_spec(
    capacity: int,
    num_envs: int,
    schema: Schema,
    sampler: Sampler,
    check_continuity: bool,
    may_evict: bool = True,
) -> Spec:
    capacity = arguments.integer("capacity", capacity, most=MAX_CAPACITY)
    num_envs = arguments.integer("num_envs", num_envs)
    if capacity < num_envs:
        raise ValueError(
            f"capacity counts the steps of all envs, so it must be at least num_envs, "
            f"{num_envs:,}, got {capacity:,}"
        )
    if not isinstance(schema, Schema):
        raise TypeError(
            f"schema must be a relive.Schema, got {type(schema).__name__}: make one with "
            "Schema.from_example or Schema.from_spaces, for a single env"
        )
    refuse_ragged(schema, "a lockstep buffer has fixed shapes only")
    if "where" in schema.extras:
        raise ValueError("an extra can't be named 'where' here, which is an option of add_batch")
    if isinstance(sampler, Uniform | Prioritized) and type(sampler) not in (Uniform, Prioritized):
        raise TypeError(
            f"{type(sampler).__name__} derives from a sampler, but a lockstep buffer would ignore "
            "its methods. To draw by a rule of your own, choose ids and call get"
        )
    if sampler != Uniform() and not isinstance(sampler, Prioritized):
        raise ValueError(
            f"a lockstep buffer takes sampler=Uniform() or Prioritized(), got {sampler!r}. "
            "relive.Buffer(device=...) takes every sampler"
        )
    stored = {name: nest for name, nest in schema.fields.items() if name not in FLAGS}
    counter = count()
    column_of = map_leaves(lambda _: next(counter), stored)
    pairs = tuple(zip(leaves(column_of["obs"]), leaves(column_of["next_obs"]), strict=True))
    checks = arguments.boolean("check_continuity", check_continuity)
    settings = capacity, num_envs, schema, sampler, checks, may_evict
    columns = tuple(leaves(stored))
    step_bytes = sum(column.nbytes for column in columns)
    return Spec(*settings, columns, step_bytes, stored, column_of, pairs if checks else ())


class NoOptions(TypedDict):
    """Lets a type checker refuse the keywords that `refuse_options` explains at run time."""


def refuse_options(names: Collection[str]) -> None:
    if names:
        name = next(iter(names))
        alternative = f": {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else ""
        raise TypeError(f"a lockstep buffer has no option {name!r} here{alternative}")
