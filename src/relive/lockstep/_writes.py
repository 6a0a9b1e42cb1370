"""The changes to a lockstep buffer. Each returns the new state, and may overwrite the old."""

from functools import reduce
from operator import or_

from relive.lockstep._arrays import Arrays, Tensor, along_rows, any_in_row, bits_of
from relive.lockstep._inputs import NewSteps
from relive.lockstep._priorities import largest_priority, with_explicit, with_new_steps
from relive.lockstep._spec import Spec
from relive.lockstep._state import (
    RESUMED,
    Backward,
    Forward,
    State,
    ages_of,
    counted,
    given_life,
    slots_at,
    were_issued,
)
from relive.samplers import Prioritized


def add(xp: Arrays, spec: Spec, state: State, steps: NewSteps) -> State:
    """Stores the steps as `Buffer.add` would, one after another."""
    lib, capacity = xp.lib, spec.capacity
    kept, dropped = steps.kept, steps.wanted ^ steps.kept
    places = kept.cumsum(0)  # from 1, among the kept rows
    count = places[-1]
    slots = lib.where(kept, (state.head - 1 + places) % capacity, spec.spare)
    distances = state.newest_age + places

    # If an env's previous step is evicted before its new row is stored, only the flags decide.
    is_open = (state.newest_flags & Forward.IS_LAST) == 0
    breaks = kept & is_open & (distances <= capacity) & _obs_differs(xp, spec, state, steps)
    # No window may bridge a dropped row.
    ends_before = breaks | (dropped & is_open)
    is_cut = _cut(state, ends_before)
    older_flags = state.newest_flags | ends_before * Forward.IS_LAST
    ends = steps.terminated | steps.truncated
    flags = steps.terminated * Forward.TERMINATED | steps.truncated * Forward.TRUNCATED
    flags = flags | ends * Forward.IS_LAST

    # Link the envs' previous steps first, since a new row may take the slot of such a step.
    distances = lib.where(kept & (distances < capacity), distances, 0)
    older = _newest_slots(xp, spec, state, steps.wanted)
    forward = xp.put(state.forward, older, distances << Forward.SHIFT | older_flags & ~RESUMED)
    backward = distances << Backward.SHIFT | (breaks | ~is_open) * Backward.IS_FIRST

    priorities, amounts = state.priorities, {}
    if priorities is not None and isinstance(spec.sampler, Prioritized):
        life = given_life(state)
        priorities = with_new_steps(
            xp, spec, spec.sampler, priorities, state.head, slots, places, life
        )
        amounts["given_life"] = -lib.minimum(count, life)
    next_obs = [bits_of(xp, steps.values[column]) for _, column in spec.compared_columns]
    aged = lib.clip(state.newest_age + count, None, capacity)
    state = state._replace(
        columns=tuple(
            xp.put(column, slots, values)
            for column, values in zip(state.columns, steps.values, strict=True)
        ),
        forward=xp.put(forward, slots, flags),
        backward=xp.put(state.backward, slots, backward),
        priorities=priorities,
        newest_age=lib.where(kept, count - places, aged),
        newest_flags=lib.where(kept, flags, older_flags),
        newest_next_obs=tuple(
            lib.where(along_rows(kept, new), new, old)
            for new, old in zip(next_obs, state.newest_next_obs, strict=True)
        ),
        head=(state.head + count) % capacity,
        size=lib.clip(state.size + count, None, capacity),
    )
    masks = ends_before, kept & ends, breaks, dropped, is_cut
    unflagged, flagged, broken, bad, cuts = _sums(xp, masks)
    amounts |= {"episodes": unflagged + flagged, "breaks": broken, "bad_rows": bad, "cuts": cuts}
    if steps.is_aliased is not False:  # under JAX's `jit` it is an array
        amounts["aliased_rows"] = broken * steps.is_aliased
    return counted(xp, state, added=count, **amounts)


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
    slots = lib.where(applied, slots_at(xp, spec, state, ages), spec.spare)
    priorities = with_explicit(xp, spec, sampler, state.priorities, slots, new)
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


def _obs_differs(xp: Arrays, spec: Spec, state: State, steps: NewSteps) -> Tensor:
    pairs = zip(spec.compared_columns, state.newest_next_obs, strict=True)
    masks = [any_in_row(bits_of(xp, steps.values[column]) != old) for (column, _), old in pairs]
    return reduce(or_, masks) if masks else xp.lib.zeros_like(steps.wanted)


def _newest_slots(xp: Arrays, spec: Spec, state: State, envs: Tensor) -> Tensor:
    """The slot of the newest step of each env in the mask, or else the spare slot."""
    is_stored = envs & (state.newest_age < spec.capacity)
    slots = (state.head - 1 - state.newest_age) % spec.capacity
    return xp.lib.where(is_stored, slots, spec.spare)
