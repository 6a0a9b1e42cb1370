"""The changes to a lockstep buffer. Each returns the new state, and may overwrite the old."""

from functools import reduce
from operator import or_

from relive.lockstep._arrays import Arrays, Tensor, bits_of
from relive.lockstep._inputs import NewSteps
from relive.lockstep._observations import (
    Arrival,
    last_next_obs,
    newest_next_obs,
    with_shared_next_obs,
)
from relive.lockstep._priorities import (
    largest_priority,
    with_explicit,
    with_new_steps,
    without_evicted,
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


def add(xp: Arrays, spec: Spec, state: State, steps: NewSteps) -> State:
    """Stores the steps as `Buffer.add` would, one after another."""
    lib, capacity = xp.lib, spec.capacity
    kept, dropped = steps.kept, steps.wanted ^ steps.kept
    places = kept.cumsum(0)  # from 1, among the kept rows
    count, newest_slot = places[-1], state.head - 1
    slots = lib.where(kept, (newest_slot + places) % capacity, spec.spare)
    distances = state.newest_age + places
    older = _newest_slots(xp, spec, state, steps.wanted)
    before = last_next_obs(xp, spec, state, older)
    differs = _obs_differs(xp, spec, steps, before)

    # If an env's previous step is evicted before its new row is stored, only the flags decide.
    is_open = (state.newest_flags & Forward.IS_LAST) == 0
    breaks = kept & is_open & (distances <= capacity) & differs
    if spec.max_episodes is not None and not spec.check_continuity:
        breaks = lib.zeros_like(breaks)
    # No window may bridge a dropped row.
    ends_before = breaks | (dropped & is_open)
    older_flags = state.newest_flags | ends_before * Forward.IS_LAST
    flags = steps.terminated * _TERMINATION | steps.truncated * _TRUNCATION

    # Link the envs' previous steps first, since a new row may take the slot of such a step.
    distances = distances * (kept & (distances < capacity))
    forward = xp.put(state.forward, older, distances << Forward.SHIFT | older_flags & ~RESUMED)
    backward = distances << Backward.SHIFT | (breaks | ~is_open)  # the last bit is IS_FIRST

    masks = ends_before, kept & (flags > 0), breaks, dropped, _cut(state, ends_before)
    unflagged, flagged, broken, bad, cuts = _sums(xp, masks)
    amounts = {"episodes": unflagged + flagged, "breaks": broken, "bad_rows": bad, "cuts": cuts}
    if steps.is_aliased is not False:  # under JAX's `jit` it is an array
        amounts["aliased_rows"] = broken * steps.is_aliased
    priorities = state.priorities
    if priorities is not None and isinstance(spec.sampler, Prioritized):
        life, ring = given_life(state), (state.head, state.size)
        priorities = with_new_steps(xp, spec, spec.sampler, priorities, *ring, slots, places, life)
        amounts["given_life"] = -lib.minimum(count, life)
    aged = lib.clip(state.newest_age + count, None, capacity)
    state = counted(xp, state, added=count, **amounts)._replace(
        columns=tuple(
            xp.put(column, slots, values) if len(column) else column
            for column, values in zip(state.columns, steps.values, strict=True)
        ),
        forward=xp.put(forward, slots, flags),
        backward=xp.put(state.backward, slots, backward),
        priorities=priorities,
        newest_age=lib.where(kept, count - places, aged),
        newest_flags=lib.where(kept, flags, older_flags),
        newest_next_obs=newest_next_obs(xp, spec, state, steps.values, kept),
        head=(state.head + count) % capacity,
        size=lib.clip(state.size + count, None, capacity),
    )
    if state.finals is None:
        return state
    arrival = Arrival(kept, slots, older, aged, differs, before)
    return _shrunk(xp, spec, *with_shared_next_obs(xp, spec, state, steps.values, arrival))


def _shrunk(xp: Arrays, spec: Spec, state: State, size: Tensor) -> State:
    """Evicts all steps but the newest `size`."""
    amounts, priorities = {"early_evictions": state.size - size}, state.priorities
    if priorities is not None:
        priorities, life = (
            without_evicted(xp, spec, priorities, state.head, size),
            given_life(state),
        )
        amounts["given_life"] = -life * (spec.capacity - life >= size)
    ages = xp.lib.where(state.newest_age < size, state.newest_age, spec.capacity)
    return counted(xp, state, **amounts)._replace(size=size, newest_age=ages, priorities=priorities)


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
    slots = lib.where(applied, (state.head - 1 - ages) % spec.capacity, spec.spare)
    priorities = with_explicit(xp, spec, sampler, state.priorities, slots, new)
    priorities = without_evicted(xp, spec, priorities, state.head, state.size)
    more_life = lib.where(applied, spec.capacity - ages, 0).max() - given_life(state)
    is_entry = ids != -1
    masks = issued & (ages < 0), is_entry & ~is_usable, is_entry & ~issued
    stale, bad, unissued = _sums(xp, masks)
    return counted(
        xp,
        state._replace(priorities=priorities),
        stale_updates=stale,
        bad_errors=bad,
        unissued_ids=unissued,
        given_life=lib.clip(more_life, 0, None),
    )


def _sums(xp: Arrays, masks: tuple[Tensor, ...]) -> Tensor:
    """How many values of each mask are true. One sum over all is faster than a sum of each."""
    return xp.astype(xp.lib.stack(masks).sum(1, dtype=xp.lib.int32), xp.integer)


def _cut(state: State, ending: Tensor) -> Tensor:
    return ending & (state.newest_flags == RESUMED)


def _obs_differs(xp: Arrays, spec: Spec, steps: NewSteps, before: tuple[Tensor, ...]) -> Tensor:
    pairs = zip(spec.compared_columns, before, strict=True)
    masks = [xp.rows_differ(bits_of(xp, steps.values[column]), old) for (column, _), old in pairs]
    return reduce(or_, masks) if masks else xp.lib.zeros_like(steps.wanted)


def _newest_slots(xp: Arrays, spec: Spec, state: State, envs: Tensor) -> Tensor:
    """The slot of the newest step of each env in the mask, or else the spare slot."""
    is_stored = envs & (state.newest_age < spec.capacity)
    slots = (state.head - 1 - state.newest_age) % spec.capacity
    return xp.lib.where(is_stored, slots, spec.spare)
