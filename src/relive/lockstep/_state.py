"""The arrays of a lockstep buffer, and how ids and slots relate.

A step's age is the number of steps added after it. Ages stay small when ids wrap, so the algorithm
works in ages. An age of -1 stands for a step that doesn't exist.
"""

from typing import NamedTuple

import numpy as np

from relive.errors import NotEnoughData, NotStored, SchemaError
from relive.lockstep._arrays import Arrays, Tensor
from relive.lockstep._priorities import Priorities, new_priorities
from relive.lockstep._spec import Spec
from relive.samplers import Prioritized

COUNTERS = ("added", "sampled", "episodes", "breaks", "stale_updates")
# Bad input that only the device sees, with the error and the words in which it is reported.
FAULTS: dict[str, tuple[type[Exception], str]] = {
    "bad_rows": (
        SchemaError,
        "rows left out, for a reward that isn't finite or a value that its field can't hold: "
        "{:,}. Mend those values, or leave their rows out with where=",
    ),
    "bad_errors": (
        ValueError,
        "priorities not set, for an error that is NaN or too large: {:,}. Pass finite errors",
    ),
    "unissued_ids": (
        ValueError,
        "priorities not set, for an id that was never issued: {:,}. Pass a batch's own ids",
    ),
    "missing_ids": (
        NotStored,
        "rows of `get` left blank, for an id that isn't stored: {:,}. Get only stored steps",
    ),
    "empty_rows": (
        NotEnoughData,
        "rows of draws left blank, since no step could be drawn: {:,}. Add before you draw",
    ),
    "aliased_rows": (
        SchemaError,
        "rows stored with one array as both obs and next_obs, though that changes from step to "
        "step: {:,}. Take a copy of obs before the step, and make a new buffer. If the rows are "
        "meant to be so, pass check_continuity=False",
    ),
}
# `cuts` counts the episodes that have ended without being whole. `given_life` counts down the adds
# of single steps until the newest step that the user gave a priority is evicted. Saved JAX leaves
# rely on this order, and `counts[0]` is read as `added`, the next id.
COUNTED = (*COUNTERS, *FAULTS, "cuts", "early_evictions", "given_life")


class Forward:
    """A forward link: flags, and above them the distance in ids to the env's next step, or 0."""

    TERMINATED, TRUNCATED, IS_LAST, SHIFT = 1, 2, 4, 3


# In `newest_flags` only: the episode was open at `from_buffer`, and has had no step since.
RESUMED = 1 << Forward.SHIFT


class Backward:
    """A backward link: flags, and above them the distance to the env's previous step, or 0."""

    IS_FIRST, IS_CUT, SHIFT = 1, 2, 2  # an episode that ends at an IS_CUT step isn't whole


class Finals(NamedTuple):
    """What `max_episodes` needs. `_observations.py` describes the places."""

    next_place: Tensor  # for each slot, the row of `obs` that holds its `next_obs`
    owners: Tensor  # the id of each final observation's step, or -1. A spare entry follows
    head: Tensor  # the next final observation's place in `owners`


class State(NamedTuple):
    # For each slot.
    columns: tuple[Tensor, ...]
    forward: Tensor
    backward: Tensor
    priorities: Priorities | None
    finals: Finals | None

    # For each env's newest step. They spare an add from reading the ring, which XLA would copy.
    newest_age: Tensor  # `capacity` if the step isn't stored
    newest_flags: Tensor  # the flags of its forward link, or IS_LAST before the env's first step
    newest_next_obs: tuple[Tensor, ...]  # if `xp.copies_what_it_reads`, and without `finals`

    head: Tensor  # the next step's slot
    size: Tensor
    counts: Tensor  # in the order of COUNTED, and modulo 2^31 if integers have 32 bits
    carries: Tensor  # how often each count has wrapped


def new_state(xp: Arrays, spec: Spec) -> State:
    envs, slots, counts = (spec.num_envs,), (spec.slots,), (len(COUNTED),)

    def zeros(rows: int, column: int) -> Tensor:
        field = spec.columns[column]
        return xp.allocate((rows, *field.shape), 0, xp.dtype_for(field.dtype))

    sampler, finals = spec.sampler, None
    if spec.max_episodes is not None:
        next_place = xp.allocate(slots, spec.blank, xp.lib.int32)
        owners = xp.full((spec.max_episodes + 1,), -1, xp.integer)
        finals = Finals(next_place, owners, xp.full((), 0, xp.integer))
    remembered = spec.compared_columns if xp.copies_what_it_reads and finals is None else ()
    return State(
        tuple(zeros(spec.rows_of(column), column) for column in range(len(spec.columns))),
        xp.allocate(slots, 0, xp.lib.int32),
        xp.allocate(slots, 0, xp.lib.int32),
        new_priorities(xp, spec, sampler) if isinstance(sampler, Prioritized) else None,
        finals,
        xp.full(envs, spec.capacity, xp.integer),
        xp.full(envs, Forward.IS_LAST, xp.integer),
        tuple(zeros(spec.num_envs, column) for _, column in remembered),
        xp.full((), 0, xp.integer),
        xp.full((), 0, xp.integer),
        xp.full(counts, 0, xp.integer),
        xp.full(counts, 0, xp.integer),
    )


def largest_id(xp: Arrays) -> int:
    """The id after which ids wrap to 0, so that no step ever gets the padding's id of -1."""
    return int(2 ** (8 * xp.integer.itemsize - 1) - 1)


def counted(xp: Arrays, state: State, **amounts: Tensor) -> State:
    none = xp.lib.zeros_like(state.size)
    counts = state.counts + xp.lib.stack([amounts.get(name, none) for name in COUNTED])
    if xp.integer.itemsize == 8:
        return state._replace(counts=counts)
    return state._replace(counts=counts & largest_id(xp), carries=state.carries + (counts < 0))


def read_counts(xp: Arrays, state: State) -> dict[str, int]:
    """Brings the counts and the size to the host, summed over buffers that `vmap` has stacked."""
    size, *parts = xp.to_host([state.size, state.counts, state.carries])
    counts, carries = (part.reshape(-1, len(COUNTED)).astype(object).sum(0) for part in parts)
    totals = counts + carries * (largest_id(xp) + 1)
    return dict(zip(COUNTED, totals, strict=True)) | {"size": int(size.sum())}


def without_faults(xp: Arrays, state: State) -> State:
    keep = xp.from_host(np.array([name not in FAULTS for name in COUNTED]))
    return state._replace(counts=state.counts * keep, carries=state.carries * keep)


def given_life(state: State) -> Tensor:
    return state.counts[COUNTED.index("given_life")]


def arrays_in(part: tuple[Tensor, ...] | Tensor | None) -> list[Tensor]:
    if isinstance(part, tuple):
        return [array for child in part for array in arrays_in(child)]
    return [] if part is None else [part]


def ids_at(xp: Arrays, state: State, ages: Tensor, exists: Tensor) -> Tensor:
    return xp.lib.where(exists, _wrapped(xp, state.counts[0] - 1 - ages), -1)


def ages_of(xp: Arrays, state: State, ids: Tensor) -> Tensor:
    ages = (state.counts[0] - 1 - ids) & largest_id(xp)
    return xp.lib.where((ids >= 0) & (ages < state.size), ages, -1)


def _wrapped(xp: Arrays, ids: Tensor) -> Tensor:
    return ids if xp.integer.itemsize == 8 else ids & largest_id(xp)


def were_issued(state: State, ids: Tensor) -> Tensor:
    return (ids >= 0) & ((ids < state.counts[0]) | (state.carries[0] > 0))
