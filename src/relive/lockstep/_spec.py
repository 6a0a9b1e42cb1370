"""All that is fixed when a lockstep buffer is made."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import TypedDict

from relive._util import arguments
from relive._util.nests import Nest, Path, leaves, map_leaves, spellings_of
from relive.samplers import Prioritized, Recent, Sampler, Uniform
from relive.schema import Field, Schema, refuse_ragged

MAX_CAPACITY = 2**28  # a distance in the ring shares 32 bits with three flags and the sign
RUN_BYTES = 8 << 20
FLAGS = ("terminated", "truncated")
FLAG_COLUMNS = {"terminated": -1, "truncated": -2}  # they lie in the links, and are no real columns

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
    max_episodes: int | None
    may_evict: bool  # false for a copy of a `Buffer` with when_full="raise", which takes no adds
    columns: tuple[Field, ...]
    step_bytes: int
    fields: dict[str, Nest] = field(compare=False)
    column_of: dict[str, Nest] = field(compare=False)  # indices in `columns`, nested as `fields` is
    # The columns of each leaf of obs and next_obs, if an add has to compare those.
    compared_columns: tuple[tuple[int, int], ...] = field(compare=False)
    obs_column_of: dict[int, int] = field(compare=False)  # for each column of next_obs
    other_side: dict[int, int] = field(compare=False)  # from next_obs to obs, and the reverse
    # For each name that `offsets=` takes: its path, and the columns under it.
    paths: dict[str, tuple[Path, tuple[int, ...]]] = field(compare=False)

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
    def first_final(self) -> int:
        """Under `max_episodes`, the row of `obs` at which the final observations begin."""
        return self.slots + self.num_envs

    def rows_of(self, column: int) -> int:
        """The length of a column's array."""
        if self.max_episodes is None or column not in self.other_side:
            return self.slots
        return 0 if column in self.obs_column_of else self.first_final + self.max_episodes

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
    max_episodes: int | None,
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
    if max_episodes is not None:  # no more final observations can be of use than there are steps
        max_episodes = min(arguments.integer("max_episodes", max_episodes), capacity)
    kinds = Uniform, Recent, Prioritized
    if isinstance(sampler, kinds) and type(sampler) not in kinds:
        raise TypeError(
            f"{type(sampler).__name__} derives from a sampler, but a lockstep buffer would ignore "
            "its methods. To draw by a rule of your own, choose ids and call get"
        )
    if sampler != Uniform() and not isinstance(sampler, Recent | Prioritized):
        raise ValueError(
            f"a lockstep buffer takes sampler=Uniform(), Recent or Prioritized, got {sampler!r}. "
            "relive.Buffer(device=...) takes every sampler"
        )
    stored = {name: nest for name, nest in schema.fields.items() if name not in FLAGS}
    counter = count()
    column_of = map_leaves(lambda _: next(counter), stored)
    pairs = tuple(zip(leaves(column_of["obs"]), leaves(column_of["next_obs"]), strict=True))
    checks = arguments.boolean("check_continuity", check_continuity)
    columns = tuple(leaves(stored))
    obs_column_of = {later: obs for obs, later in pairs}
    return Spec(
        *(capacity, num_envs, schema, sampler, checks, max_episodes, may_evict),
        columns=columns,
        step_bytes=sum(column.nbytes for column in columns),
        fields=stored,
        column_of=column_of,
        compared_columns=pairs if checks or max_episodes else (),
        obs_column_of=obs_column_of,
        other_side=obs_column_of | dict(pairs),
        paths=_paths(columns),
    )


def _paths(columns: tuple[Field, ...]) -> dict[str, tuple[Path, tuple[int, ...]]]:
    under: dict[Path, tuple[int, ...]] = {(name,): (at,) for name, at in FLAG_COLUMNS.items()}
    for column, leaf in enumerate(columns):
        for end in range(1, len(leaf.path) + 1):
            under[leaf.path[:end]] = (*under.get(leaf.path[:end], ()), column)
    return {name: (path, under[path]) for path in under for name in spellings_of(path)[:2]}


class NoOptions(TypedDict):
    """Lets a type checker refuse the keywords that `refuse_options` explains at run time."""


def refuse_options(names: Collection[str]) -> None:
    if names:
        name = next(iter(names))
        alternative = f": {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else ""
        raise TypeError(f"a lockstep buffer has no option {name!r} here{alternative}")
