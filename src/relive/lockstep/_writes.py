"""The changes to a lockstep buffer. Each returns the new state, and may overwrite the old."""

from functools import reduce
from operator import or_

from relive.lockstep._arrays import Arrays, Tensor, bits_of
from relive.lockstep._inputs import NewSteps
from relive.lockstep._observations import (
    Arrival,
    Earlier,
    read_earlier,
    remembered_next_obs,
    with_shared_next_obs,
)
from relive.lockstep._priorities import (
    Extent,
    largest_priority,
    with_explicit,
    with_new_steps,
)
from relive.lockstep._spec import Spec
from relive.lockstep._state import (
    RESUMED,
    Backward,
    Forward,
    State,
    ages_of,
    counted,
    given_life,
    were_issued,
)
from relive.samplers import Prioritized

_TERMINATION = Forward.TERMINATED | Forward.IS_LAST
_TRUNCATION = Forward.TRUNCATED | Forward.IS_LAST
assert Backward.IS_FIRST == 1  # `add` uses a bool as this flag, which saves an operation


def look_back(xp: Arrays, spec: Spec, state: State, steps: NewSteps) -> Earlier:
    """The first half of an add, which changes nothing."""
    return read_earlier(xp, spec, state, _newest_slots(xp, spec, state, steps.wanted))


def add(xp: Arrays, spec: Spec, state: State, steps: NewSteps, earlier: Earlier) -> State:
    """Stores the steps as `Buffer.add` would, one after another."""
    lib, capacity = xp.lib, spec.capacity
    kept, dropped = steps.kept, steps.wanted ^ steps.kept
    places = kept.cumsum(0)  # from 1, among the kept rows
    count = places[-1]
    slots = lib.where(kept, xp.wrap(state.head - 1 + places, capacity), spec.spare)
    distances = state.newest_age + places
    differs = _obs_differs(xp, spec, steps, earlier.next_obs)

    # If an env's previous step is evicted before its new row is stored, only the flags decide.
    is_open = (state.newest_flags & Forward.IS_LAST) == 0
    if spec.check_continuity:
        breaks = kept & is_open & (distances <= capacity) & differs
    else:
        breaks = lib.zeros_like(kept)
    # No window may bridge a dropped row.
    ends_before = breaks | (dropped & is_open)
    older_flags = state.newest_flags | ends_before * Forward.IS_LAST
    flags = steps.terminated * _TERMINATION | steps.truncated * _TRUNCATION

    # Link the envs' previous steps first, since a new row may take the slot of such a step.
    distances = distances * (kept & (distances < capacity))
    older_links = distances << Forward.SHIFT | older_flags & ~RESUMED
    forward = xp.put(state.forward, earlier.slots, older_links)
    backward = distances << Backward.SHIFT | (breaks | ~is_open)

    masks = ends_before, kept & (flags > 0), breaks, dropped, _cut(state, ends_before)
    unflagged, flagged, broken, bad, cuts = xp.count_each(masks)
    amounts = {"episodes": unflagged + flagged, "breaks": broken, "bad_rows": bad, "cuts": cuts}
    if steps.is_aliased is not False:  # under JAX's `jit` it is an array
        amounts["aliased_rows"] = broken * steps.is_aliased
    aged = lib.clip(state.newest_age + count, None, capacity)
    arrival = Arrival(kept, slots, differs, aged)
    new = counted(xp, state, added=count, **amounts)._replace(
        forward=xp.put(forward, slots, flags),
        backward=xp.put(state.backward, slots, backward),
        newest_age=lib.where(kept, count - places, aged),
        newest_flags=lib.where(kept, flags, older_flags),
        newest_next_obs=remembered_next_obs(xp, spec, state, steps.values, arrival),
        head=(state.head + count) % capacity,
        size=lib.clip(state.size + count, None, capacity),
    )
    if new.finals is not None:
        new, size = with_shared_next_obs(xp, spec, new, steps.values, earlier, arrival)
        ages = lib.where(new.newest_age < size, new.newest_age, capacity)
        new = counted(xp, new, early_evictions=new.size - size)._replace(size=size, newest_age=ages)
    # The columns come last, so that XLA sees each write to them follow what `look_back` has read.
    columns = zip(new.columns, steps.values, strict=True)
    new = new._replace(
        columns=tuple([xp.put(c, slots, rows) if len(c) else c for c, rows in columns])
    )
    return _with_new_priorities(xp, spec, state, new, slots, places)


def _with_new_priorities(
    xp: Arrays, spec: Spec, old: State, new: State, slots: Tensor, places: Tensor
) -> State:
    if old.priorities is None or not isinstance(sampler := spec.sampler, Prioritized):
        return new
    extents, life = (Extent(old.head, old.size), Extent(new.head, new.size)), given_life(old)
    priorities = with_new_steps(xp, spec, sampler, old.priorities, *extents, slots, places, life)
    left = life - places[-1]
    is_stored = spec.capacity - left < new.size  # the newest step whose priority the user gave
    return counted(xp, new, given_life=left * is_stored - life)._replace(priorities=priorities)


def end_episodes(xp: Arrays, spec: Spec, state: State, envs: Tensor) -> State:
    ending = envs & ((state.newest_flags & Forward.IS_LAST) == 0)
    flags = state.newest_flags | ending * Forward.IS_LAST
    forward = xp.put(state.forward, _newest_slots(xp, spec, state, ending), flags & ~RESUMED)
    ended = state._replace(forward=forward, newest_flags=flags)
    return counted(xp, ended, episodes=ending.sum(), cuts=_cut(state, ending).sum())


def update_priorities(xp: Arrays, spec: Spec, state: State, ids: Tensor, errors: Tensor) -> State:
    sampler, lib = spec.sampler, xp.lib
    assert isinstance(sampler, Prioritized)
    assert state.priorities is not None
    if not len(ids):
        return state
    ages, issued = ages_of(xp, state, ids), were_issued(state, ids)
    new = lib.clip(abs(errors) + sampler.eps, sampler.floor, None)
    is_usable = new <= largest_priority(sampler)  # NaN isn't
    applied = (ages >= 0) & is_usable
    slots = lib.where(applied, xp.wrap(state.head - 1 - ages, spec.capacity), spec.spare)
    extent = Extent(state.head, state.size)
    priorities = with_explicit(xp, spec, sampler, state.priorities, extent, slots, new)
    more_life = lib.where(applied, spec.capacity - ages, 0).max() - given_life(state)
    is_entry = ids != -1
    masks = issued & (ages < 0), is_entry & ~is_usable, is_entry & ~issued
    stale, bad, unissued = xp.count_each(masks)
    return counted(
        xp,
        state._replace(priorities=priorities),
        stale_updates=stale,
        bad_errors=bad,
        unissued_ids=unissued,
        given_life=lib.clip(more_life, 0, None),
    )


def _cut(state: State, ending: Tensor) -> Tensor:
    """The ending episodes that aren't whole, since no step has continued them after a copy."""
    return ending & (state.newest_flags == RESUMED)


def _obs_differs(xp: Arrays, spec: Spec, steps: NewSteps, before: tuple[Tensor, ...]) -> Tensor:
    pairs = zip(spec.compared_columns, before, strict=True)
    masks = [
        xp.rows_differ(bits_of(xp, steps.values[column]), bits_of(xp, old))
        for (column, _), old in pairs
    ]
    return reduce(or_, masks) if masks else xp.lib.zeros_like(steps.wanted)


def _newest_slots(xp: Arrays, spec: Spec, state: State, envs: Tensor) -> Tensor:
    """The slot of the newest step of each env in the mask, or else the spare slot."""
    is_stored = envs & (state.newest_age < spec.capacity)
    slots = xp.wrap(state.head - 1 - state.newest_age, spec.capacity)
    return xp.lib.where(is_stored, slots, spec.spare)
