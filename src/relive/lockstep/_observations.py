"""Where each step's `next_obs` lies.

By default it has columns of its own. Under `max_episodes` it is a row of the columns of `obs`:

    [ the ring, the blank and the spare slot | a place for each env | a ring of final observations ]

An env's newest step points to the env's place. When the env's next step comes, the older one points
to that step's slot if its `obs` is the same, and else to a copy among the final observations.
"""

from typing import NamedTuple

from relive.lockstep._arrays import Arrays, Tensor, along_rows, bits_of
from relive.lockstep._spec import Spec
from relive.lockstep._state import Finals, State, ages_of, ids_at


class Arrival(NamedTuple):
    """What an add knows of each env, for moving the `next_obs` of its previous step."""

    kept: Tensor  # whether the env has a new step
    slots: Tensor  # that step's slot, or the spare one
    older: Tensor  # the previous step's slot, or the spare one
    older_age: Tensor  # that step's age after the add, or `capacity` if it is evicted
    differs: Tensor  # whether the new `obs` isn't that step's `next_obs`
    last_next_obs: tuple[Tensor, ...]  # that `next_obs`, as bits


def read_column(xp: Arrays, spec: Spec, state: State, column: int, slots: Tensor) -> Tensor:
    """A column's values for the steps in these slots."""
    if state.finals is not None and column in spec.obs_column_of:
        places = xp.take(state.finals.next_place, slots)
        return xp.take(state.columns[spec.obs_column_of[column]], places)
    return xp.take(state.columns[column], slots)


def last_next_obs(xp: Arrays, spec: Spec, state: State, slots: Tensor) -> tuple[Tensor, ...]:
    """The bits of the `next_obs` of each env's newest step, which lie in these slots."""
    if xp.copies_what_it_reads:
        return state.newest_next_obs
    columns = [column for _, column in spec.compared_columns]
    return tuple([bits_of(xp, read_column(xp, spec, state, at, slots)) for at in columns])


def newest_next_obs(
    xp: Arrays, spec: Spec, state: State, values: tuple[Tensor, ...], kept: Tensor
) -> tuple[Tensor, ...]:
    """`state.newest_next_obs` after an add of these values."""
    if not xp.copies_what_it_reads:
        return ()
    pairs = zip(spec.compared_columns, state.newest_next_obs, strict=True)
    return tuple(
        xp.lib.where(along_rows(kept, old), bits_of(xp, values[column]), old)
        for (_, column), old in pairs
    )


def with_shared_next_obs(
    xp: Arrays, spec: Spec, state: State, values: tuple[Tensor, ...], arrival: Arrival
) -> tuple[State, Tensor]:
    """Stores an add's `next_obs` under `max_episodes`, once `state` has the rest of its steps.

    Also returns how many steps still have theirs, counted from the newest.
    """
    assert state.finals is not None
    lib, count, (next_place, owners, head) = xp.lib, len(state.finals.owners) - 1, state.finals
    needs_place = arrival.kept & arrival.differs & (arrival.older_age < state.size)
    ranks = needs_place.cumsum(0)
    gets_place, limits = needs_place, state.size
    if count < spec.num_envs:  # one add can then go round the ring
        gets_place = needs_place & (ranks > ranks[-1] - count)
        limits = lib.where(needs_place & ~gets_place, arrival.older_age, limits)
    places = lib.where(gets_place, (head - 1 + ranks) % count, count)
    replaced = xp.take(owners, places)
    replaced_ages = ages_of(xp, state, replaced)
    limits = lib.where(replaced_ages < 0, limits, replaced_ages)
    # The spare entry keeps its -1. It is copied, which tells XLA that the write follows the read.
    new_owners = lib.where(gets_place, ids_at(xp, state, arrival.older_age, gets_place), replaced)

    final_rows = lib.where(gets_place, places + spec.first_final, spec.spare)
    env_rows = xp.arange(spec.num_envs) + spec.slots
    moved = lib.where(arrival.kept, lib.where(arrival.differs, final_rows, arrival.slots), env_rows)
    next_place = xp.put(xp.put(next_place, arrival.older, moved), arrival.slots, env_rows)
    columns, kept_rows = list(state.columns), lib.where(arrival.kept, env_rows, spec.spare)
    for (obs, later), bits in zip(spec.compared_columns, arrival.last_next_obs, strict=True):
        finals = xp.reinterpret(bits, columns[obs].dtype)
        columns[obs] = xp.put_some(columns[obs], final_rows, finals, spec.spare)
        columns[obs] = xp.put(columns[obs], kept_rows, values[later])
    finals = Finals(next_place, xp.put(owners, places, new_owners), (head + ranks[-1]) % count)
    return state._replace(columns=tuple(columns), finals=finals), lib.amin(limits)
