"""Where each step's `next_obs` lies.

By default it has columns of its own. Under `max_episodes` it is a row of the columns of `obs`:

    [ the ring, the blank and the spare slot | a place for each env | a ring of final observations ]

An env's newest step points to the env's place. When the env's next step comes, the older one points
to that step's slot if its `obs` is the same, and else to a copy among the final observations.
"""

from typing import NamedTuple

from relive.lockstep._arrays import Arrays, Tensor
from relive.lockstep._spec import Spec
from relive.lockstep._state import Finals, State, ages_of, ids_at


class Earlier(NamedTuple):
    """What an add has to read before it overwrites anything."""

    slots: Tensor  # of each env's previous step, or the spare one
    next_obs: tuple[Tensor, ...]  # that step's, for each compared column
    owners: Tensor | None  # `Finals.owners`, at the places of the next E final observations


class Arrival(NamedTuple):
    """What an add has found out about each env."""

    kept: Tensor  # whether the env has a new step
    slots: Tensor  # that step's slot, or the spare one
    differs: Tensor  # whether its `obs` isn't the previous step's `next_obs`
    older_age: Tensor  # the previous step's age after the add, or `capacity` if it is evicted


def read_column(xp: Arrays, spec: Spec, state: State, column: int, slots: Tensor) -> Tensor:
    """A column's values for the steps in these slots."""
    if state.finals is not None and column in spec.obs_column_of:
        places = xp.take(state.finals.next_place, slots)
        return xp.take(state.columns[spec.obs_column_of[column]], places)
    return xp.take(state.columns[column], slots)


def read_earlier(xp: Arrays, spec: Spec, state: State, slots: Tensor) -> Earlier:
    pairs, finals = spec.compared_columns, state.finals
    if finals is not None:
        envs = xp.arange(spec.num_envs)
        next_obs = [xp.take(state.columns[obs], envs + spec.slots) for obs, _ in pairs]
        owners = xp.take(finals.owners, _final_places(xp, spec, finals, envs))
        return Earlier(slots, tuple(next_obs), owners)
    if xp.copies_what_it_reads:
        return Earlier(slots, state.newest_next_obs, None)
    return Earlier(slots, tuple([xp.take(state.columns[at], slots) for _, at in pairs]), None)


def remembered_next_obs(
    xp: Arrays, spec: Spec, state: State, values: tuple[Tensor, ...], arrival: Arrival
) -> tuple[Tensor, ...]:
    """`state.newest_next_obs` after an add of these values."""
    if not state.newest_next_obs:
        return ()
    # JAX skips a row past the end. Such rows are made to depend on the comparison, so that XLA
    # knows that the write comes after it, and makes no copy.
    rows = xp.lib.where(arrival.kept, xp.arange(spec.num_envs), spec.spare + arrival.differs)
    pairs = zip(spec.compared_columns, state.newest_next_obs, strict=True)
    return tuple(xp.put_some(old, rows, values[column], spec.spare) for (_, column), old in pairs)


def with_shared_next_obs(
    xp: Arrays,
    spec: Spec,
    state: State,
    values: tuple[Tensor, ...],
    earlier: Earlier,
    arrival: Arrival,
) -> tuple[State, Tensor]:
    """Stores an add's `next_obs` under `max_episodes`. `state` has the add's counts and size.

    Also returns how many steps still have their `next_obs`, counted from the newest.
    """
    assert state.finals is not None
    lib, finals, envs = xp.lib, state.finals, xp.arange(spec.num_envs)
    room = len(finals.owners) - 1
    needs_place = arrival.kept & arrival.differs & (arrival.older_age < state.size)
    ranks = needs_place.cumsum(0)
    count, gets_place = ranks[-1], needs_place
    replaced_ages = ages_of(xp, state, earlier.owners)
    limits = lib.where((envs < count) & (replaced_ages >= 0), replaced_ages, state.size)
    if room < spec.num_envs:  # one add can then go round the ring
        gets_place = needs_place & (ranks > count - room)
        limits = lib.minimum(limits, lib.where(needs_place ^ gets_place, arrival.older_age, limits))
    places = lib.where(gets_place, _final_places(xp, spec, finals, ranks - 1), room)
    # The spare entry takes what was read, which tells XLA that the write follows the read.
    owners = lib.where(gets_place, ids_at(xp, state, arrival.older_age, gets_place), earlier.owners)

    final_rows = lib.where(gets_place, places + spec.first_final, spec.spare)
    env_rows = envs + spec.slots
    moved = lib.where(arrival.kept, lib.where(arrival.differs, final_rows, arrival.slots), env_rows)
    next_place = xp.put(xp.put(finals.next_place, earlier.slots, moved), arrival.slots, env_rows)
    columns, kept_rows = list(state.columns), lib.where(arrival.kept, env_rows, spec.spare)
    for (obs, later), old in zip(spec.compared_columns, earlier.next_obs, strict=True):
        columns[obs] = xp.put_some(columns[obs], final_rows, old, spec.spare)
        columns[obs] = xp.put(columns[obs], kept_rows, values[later])
    head = _final_places(xp, spec, finals, count)
    finals = Finals(next_place, xp.put(finals.owners, places, owners), head)
    return state._replace(columns=tuple(columns), finals=finals), lib.amin(limits)


def _final_places(xp: Arrays, spec: Spec, finals: Finals, distances: Tensor) -> Tensor:
    """The places in the ring of final observations that lie up to E from its head."""
    room, places = len(finals.owners) - 1, finals.head + distances
    return xp.wrap(places, room) if room >= spec.num_envs else places % room
