"""The changes to a lockstep buffer. Each returns the new state, and may overwrite the old."""

from relive.lockstep._arrays import Arrays, Tensor, along_rows, any_in_row, bits_of
from relive.lockstep._inputs import Rows
from relive.lockstep._layout import Layout
from relive.lockstep._priorities import largest_priority, with_explicit, with_new_steps
from relive.lockstep._state import (
    BACKWARD_SHIFT,
    FORWARD_SHIFT,
    IS_FIRST,
    IS_LAST,
    TERMINATED,
    TRUNCATED,
    State,
    ages_of,
    counted,
    slots_at,
    were_issued,
)
from relive.samplers import Prioritized


def add(xp: Arrays, layout: Layout, state: State, rows: Rows) -> State:
    """Stores the rows as `Buffer.add` would, one after another."""
    lib, capacity = xp.lib, layout.capacity
    kept, dropped = rows.wanted & ~rows.is_bad, rows.wanted & rows.is_bad
    places = kept.cumsum(0)  # from 1, among the kept rows
    count = places[-1]
    slots = lib.where(kept, (state.head - 1 + places) % capacity, layout.spare)
    distances = state.newest_age + places

    # A step that has been evicted by a row's turn can't be compared with, so the flags decide.
    is_open = (state.newest_flags & IS_LAST) == 0
    breaks = kept & is_open & (distances <= capacity) & _obs_differs(xp, layout, state, rows)
    # No window may bridge a dropped row.
    ends_before = breaks | (dropped & is_open)
    older_flags = state.newest_flags | ends_before * IS_LAST
    ends = rows.terminated | rows.truncated
    flags = rows.terminated * TERMINATED | rows.truncated * TRUNCATED | ends * IS_LAST

    # The older steps first, since a new row may take the slot of one.
    distances = lib.where(kept & (distances < capacity), distances, 0)
    older = _newest_slots(xp, layout, state, rows.wanted)
    forward = xp.put(state.forward, older, distances << FORWARD_SHIFT | older_flags)
    backward = distances << BACKWARD_SHIFT | (breaks | ~is_open) * IS_FIRST

    priorities = state.priorities
    if priorities is not None and isinstance(layout.sampler, Prioritized):
        priorities = with_new_steps(xp, layout, layout.sampler, priorities, state.head, slots)
    next_obs = [bits_of(xp, rows.values[column]) for _, column in layout.observations]
    aged = lib.clip(state.newest_age + count, None, capacity)
    state = state._replace(
        columns=tuple(
            xp.put(column, slots, values)
            for column, values in zip(state.columns, rows.values, strict=True)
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
    episodes = ends_before.sum() + (kept & ends).sum()
    return counted(
        xp, state, added=count, episodes=episodes, breaks=breaks.sum(), bad_rows=dropped.sum()
    )


def end_episodes(xp: Arrays, layout: Layout, state: State, envs: Tensor) -> State:
    ending = envs & ((state.newest_flags & IS_LAST) == 0)
    flags = state.newest_flags | ending * IS_LAST
    forward = xp.put(state.forward, _newest_slots(xp, layout, state, ending), flags)
    return counted(xp, state._replace(forward=forward, newest_flags=flags), episodes=ending.sum())


def update_priorities(
    xp: Arrays, layout: Layout, state: State, ids: Tensor, errors: Tensor
) -> State:
    sampler, lib = layout.sampler, xp.lib
    assert isinstance(sampler, Prioritized)
    assert state.priorities is not None
    ages, issued = ages_of(xp, state, ids), were_issued(state, ids)
    new = lib.clip(abs(errors) + sampler.eps, sampler.floor, None)
    is_usable = new <= largest_priority(sampler)  # NaN isn't
    applied = (ages >= 0) & is_usable
    slots = lib.where(applied, slots_at(xp, layout, state, ages), layout.spare)
    priorities = with_explicit(xp, layout, sampler, state.priorities, slots, new)
    return counted(
        xp,
        state._replace(priorities=priorities),
        stale_updates=(issued & (ages < 0)).sum(),
        bad_errors=((ids != -1) & ~is_usable).sum(),
        unissued_ids=((ids != -1) & ~issued).sum(),
    )


def _obs_differs(xp: Arrays, layout: Layout, state: State, rows: Rows) -> Tensor:
    differs = xp.lib.zeros_like(rows.wanted)
    for (column, _), expected in zip(layout.observations, state.newest_next_obs, strict=True):
        differs = differs | any_in_row(bits_of(xp, rows.values[column]) != expected)
    return differs


def _newest_slots(xp: Arrays, layout: Layout, state: State, envs: Tensor) -> Tensor:
    """Where to write to these envs' newest steps."""
    is_stored = envs & (state.newest_age < layout.capacity)
    slots = (state.head - 1 - state.newest_age) % layout.capacity
    return xp.lib.where(is_stored, slots, layout.spare)
