"""The arrays of a lockstep buffer, and how ids and slots relate.

A step's age is the number of steps added after it. Ages stay small when ids wrap, so all is worked
out in those, and -1 stands for a step that doesn't exist.
"""

from typing import NamedTuple

from relive.lockstep._arrays import Arrays, Tensor, bits_of
from relive.lockstep._layout import Layout
from relive.lockstep._priorities import Priorities, new_priorities
from relive.samplers import Prioritized

# A link holds these flags, and above them the distance in ids to the next or the previous step of
# the same env, or 0 if there is none.
TERMINATED, TRUNCATED, IS_LAST, FORWARD_SHIFT = 1, 2, 4, 3
IS_FIRST, IS_CUT, BACKWARD_SHIFT = 1, 2, 2  # a cut episode has ended, but isn't whole

COUNTERS = ("added", "sampled", "episodes", "breaks", "stale_updates")
FAULTS = ("bad_rows", "bad_errors", "unissued_ids", "missing_ids", "empty_rows")


class State(NamedTuple):
    # For each slot.
    columns: tuple[Tensor, ...]
    forward: Tensor
    backward: Tensor
    priorities: Priorities | None

    # Of each env's newest step. With these an add only writes to the ring, so XLA needs no copy.
    newest_age: Tensor  # `capacity` if it isn't stored
    newest_flags: Tensor  # those of its forward link, which is IS_LAST before any step
    newest_next_obs: tuple[Tensor, ...]  # as bits

    head: Tensor  # the next step's slot
    size: Tensor
    counts: Tensor  # COUNTERS and FAULTS, modulo 2^31 if they have 32 bits
    carries: Tensor  # how often each has wrapped


def new_state(xp: Arrays, layout: Layout) -> State:
    envs, slots, counts = (layout.num_envs,), (layout.slots,), (len(COUNTERS + FAULTS),)

    def zeros(rows: tuple[int], column: int) -> Tensor:
        field = layout.columns[column]
        return xp.full(rows + field.shape, 0, xp.dtype_for(field.dtype))

    sampler = layout.sampler
    return State(
        tuple(zeros(slots, column) for column in range(len(layout.columns))),
        xp.full(slots, 0, xp.lib.int32),
        xp.full(slots, 0, xp.lib.int32),
        new_priorities(xp, layout, sampler) if isinstance(sampler, Prioritized) else None,
        xp.full(envs, layout.capacity, xp.integer),
        xp.full(envs, IS_LAST, xp.integer),
        tuple(bits_of(xp, zeros(envs, column)) for _, column in layout.observations),
        xp.full((), 0, xp.integer),
        xp.full((), 0, xp.integer),
        xp.full(counts, 0, xp.integer),
        xp.full(counts, 0, xp.integer),
    )


def largest_id(xp: Arrays) -> int:
    """The next is 0 again, so that no step's id is ever the padding's -1."""
    return int(2 ** (8 * xp.integer.itemsize - 1) - 1)


def counted(xp: Arrays, state: State, **amounts: Tensor) -> State:
    none = xp.lib.zeros_like(state.size)
    counts = state.counts + xp.lib.stack([amounts.get(name, none) for name in COUNTERS + FAULTS])
    if xp.integer.itemsize == 8:
        return state._replace(counts=counts)
    return state._replace(counts=counts & largest_id(xp), carries=state.carries + (counts < 0))


def slots_at(xp: Arrays, layout: Layout, state: State, ages: Tensor) -> Tensor:
    return xp.lib.where(ages < 0, layout.blank, (state.head - 1 - ages) % layout.capacity)


def ids_at(xp: Arrays, state: State, ages: Tensor) -> Tensor:
    return xp.lib.where(ages < 0, -1, (state.counts[0] - 1 - ages) & largest_id(xp))


def ages_of(xp: Arrays, state: State, ids: Tensor) -> Tensor:
    ages = (state.counts[0] - 1 - ids) & largest_id(xp)
    return xp.lib.where((ids >= 0) & (ages < state.size), ages, -1)


def were_issued(state: State, ids: Tensor) -> Tensor:
    return (ids >= 0) & ((ids < state.counts[0]) | (state.carries[0] > 0))
