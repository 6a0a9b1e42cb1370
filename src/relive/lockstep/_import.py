"""Fills a lockstep buffer from a `Buffer`, which it reads as a save does."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from relive._checkpoint.members import LINKS
from relive._core.lineage import Lineage, branched
from relive._util.casting import FLOAT32, FLOAT64, INT64, Array
from relive._util.nests import leaves
from relive._util.transfer import download_nest
from relive.buffer import Buffer
from relive.errors import BufferFull, NotEnoughData
from relive.lockstep._arrays import Arrays, Run, Tensor
from relive.lockstep._inputs import as_held
from relive.lockstep._priorities import largest_priority, new_priorities, with_packed
from relive.lockstep._spec import Spec, make_spec
from relive.lockstep._state import COUNTED, RESUMED, Backward, Finals, Forward, State, largest_id
from relive.samplers import Prioritized, Sampler


class _Links(NamedTuple):
    forward: Array
    backward: Array
    newest_age: Array
    newest_flags: Array


def spec_for(
    buffer: Buffer,
    num_envs: int,
    capacity: int | None,
    sampler: Sampler | None,
    max_episodes: int | None,
) -> Spec:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"expected a relive.Buffer, got {type(buffer).__name__}")
    if buffer.schema is None:
        raise NotEnoughData("the buffer has no schema yet: add a step first, or give it schema=")
    settings = buffer._core.settings
    may_evict = settings.when_full == "evict" or capacity is not None
    capacity = buffer.capacity if capacity is None else capacity
    sampler = buffer.sampler if sampler is None else sampler
    return make_spec(
        capacity,
        num_envs,
        buffer.schema,
        sampler,
        settings.check_continuity,
        max_episodes,
        may_evict,
    )


def from_buffer(xp: Arrays, spec: Spec, buffer: Buffer) -> tuple[State, Lineage]:
    """The copy's state, and its lineage, which parts from the buffer's here."""
    core = buffer._core
    with core.turn, core.require().snapshot(core.own_streams, pauses=True) as snapshot:
        saved = snapshot.resume_state()
        added = saved.first_id + saved.steps

        def links_of(size: int) -> _Links:
            _, arrays = snapshot.steps(added - size, added, 2**62, [], None)
            step_info = [a.view(dtype) for a, dtype in zip(arrays, LINKS.values(), strict=True)]
            _refuse_marks(buffer, snapshot.marks(added - size, added), step_info)
            return _link(spec, step_info, snapshot.kept_streams().reshape(-1, 3).tolist())

        size = offered = min(saved.steps, spec.capacity)
        links, ids = links_of(size), np.arange(added - size, added)
        is_final = np.zeros(size, bool)
        if spec.max_episodes is not None:
            is_final = _find_finals(spec, buffer, ids, links)
            if dropped := _too_old(spec, is_final):
                size, ids, is_final = size - dropped, ids[dropped:], is_final[dropped:]
                links = links_of(size)
        first_slot = saved.first_slot + offered - size if spec.capacity == buffer.capacity else 0
        slots = (first_slot + np.arange(size)) % spec.capacity
        places = slots if spec.max_episodes is None else _next_places(spec, slots, links, is_final)
        outlines = [((spec.rows_of(at), *f.shape), f.dtype) for at, f in enumerate(spec.columns)]
        columns = tuple(xp.from_runs(outlines, _runs(xp, spec, buffer, ids, slots, places)))
        values, is_explicit = np.ones(size), np.ones(size, bool)
        if buffer.sampler._has_priorities:
            values, is_explicit = snapshot.priorities(added - size, added)

    def on_device(values: Array | list[int] | int) -> Tensor:
        return xp.from_host(np.array(values, xp.held_as(INT64)))

    def by_slot(values: Array, blank: int = 0) -> Tensor:
        ring = np.full(spec.slots, blank, np.int32)
        ring[slots] = values
        return xp.from_host(ring)

    finals = None
    if spec.max_episodes is not None:
        owners = np.full(spec.max_episodes + 1, -1)
        owners[places[is_final] - spec.first_final] = ids[is_final] & largest_id(xp)
        next_final = int(is_final.sum()) % spec.max_episodes
        finals = Finals(by_slot(places, spec.blank), on_device(owners), on_device(next_final))

    priorities = None
    if isinstance(sampler := spec.sampler, Prioritized):
        is_other = buffer.sampler._has_priorities and sampler != buffer.sampler
        floor = sampler.floor if is_other else 0.0
        packed = xp.from_host(_pack(sampler, values.view(FLOAT64), is_explicit.view(bool), floor))
        empty = new_priorities(xp, spec, sampler)
        priorities = with_packed(xp, sampler, empty, on_device(slots), packed)

    head = (first_slot + size) % spec.capacity
    newest = on_device((head - 1 - links.newest_age) % spec.capacity)
    ended = saved.episodes - np.count_nonzero(links.newest_flags & Forward.IS_LAST == 0)
    totals = {name: getattr(saved, name) for name in ("sampled", "breaks", "stale_updates")}
    totals |= {"added": added, "episodes": int(ended), "cuts": int(ended) - saved.completed}
    totals["early_evictions"] = offered - size
    if priorities is not None and (given_before := saved.given_before or 0) > added - size:
        totals["given_life"] = spec.capacity - added + given_before
    parts = [divmod(totals.get(name, 0), largest_id(xp) + 1) for name in COUNTED]
    state = State(
        columns,
        by_slot(links.forward),
        by_slot(links.backward),
        priorities,
        finals,
        on_device(links.newest_age),
        on_device(links.newest_flags),
        (),
        on_device(head),
        on_device(size),
        counts=on_device([count for _, count in parts]),
        carries=on_device([carry for carry, _ in parts]),
    )
    if xp.copies_what_it_reads and finals is None:
        next_obs = (xp.take(columns[at], newest) for _, at in spec.compared_columns)
        state = state._replace(newest_next_obs=tuple(next_obs))
    counts = {"added": added, "size": size, "completed": saved.completed}
    return state, branched(core.lineage, counts)


def _refuse_marks(buffer: Buffer, marks: list[Array], step_info: list[Array]) -> None:
    _, is_retired, lacks_next_obs = marks
    _, terminated, truncated, _, is_last, _ = step_info
    for what, is_found in {
        "max_uses": buffer._core.settings.max_uses,
        "retired steps": is_retired.any(),
        "last rows with no next_obs": lacks_next_obs.any(),
        "flags in mid-episode": ((terminated | truncated) > is_last).any(),
    }.items():
        if is_found:
            raise ValueError(f"a lockstep buffer can't hold {what}. Use Buffer(device=...) instead")


def _runs(
    xp: Arrays, spec: Spec, buffer: Buffer, ids: Array, slots: Array, places: Array
) -> Iterator[Run]:
    """The steps' values, a few megabytes at a time. `places` are the rows for their `next_obs`."""
    for first in range(0, len(ids), spec.steps_in_a_run):
        run = slice(first, first + spec.steps_in_a_run)
        batch = buffer.get(ids[run])
        arrays = leaves(download_nest({name: batch[name] for name in spec.fields}))
        for column, (field, array) in enumerate(zip(spec.columns, arrays, strict=True)):
            values = as_held(xp, field, np.asarray(array))
            if spec.rows_of(column):
                yield column, slots[run], values
            else:
                is_apart = places[run] >= spec.slots
                yield spec.obs_column_of[column], places[run][is_apart], values[is_apart]


def _find_finals(spec: Spec, buffer: Buffer, ids: Array, links: _Links) -> Array:
    """Marks the steps whose `next_obs` is neither a later step's `obs` nor an env's newest."""

    def bytes_of(ids: Array, name: str) -> Iterator[Array]:
        for leaf in leaves(download_nest(buffer.get(ids, fields=[name])[name])):
            yield np.ascontiguousarray(leaf).reshape(len(ids), -1).view(np.uint8)

    ahead = links.forward >> Forward.SHIFT
    is_final: Array = ahead == 0
    for first in range(0, len(ids), spec.steps_in_a_run):
        run = slice(first, first + spec.steps_in_a_run)
        following = bytes_of(ids[run] + ahead[run], "obs")
        for next_obs, obs in zip(bytes_of(ids[run], "next_obs"), following, strict=True):
            is_final[run] |= (next_obs != obs).any(1)
    is_final[len(ids) - 1 - links.newest_age[links.newest_age < len(ids)]] = False
    return is_final


def _too_old(spec: Spec, is_final: Array) -> int:
    """How many of the oldest steps must go, for the final observations of the rest to fit."""
    assert spec.max_episodes is not None
    rows = np.flatnonzero(is_final)
    if len(rows) <= spec.max_episodes:
        return 0
    if not spec.may_evict:
        raise BufferFull(
            f'the buffer has when_full="raise", and its steps need max_episodes={len(rows):_}'
        )
    return int(rows[-spec.max_episodes - 1]) + 1


def _next_places(spec: Spec, slots: Array, links: _Links, is_final: Array) -> Array:
    """`Finals.next_place` for each step. The final observations lie in the order of their steps."""
    places: Array = (slots + (links.forward >> Forward.SHIFT)) % spec.capacity
    places[is_final] = spec.first_final + np.arange(is_final.sum())
    envs = np.flatnonzero(links.newest_age < len(slots))
    places[len(slots) - 1 - links.newest_age[envs]] = spec.slots + envs
    return places


def _link(spec: Spec, step_info: list[Array], own: list[list[int]]) -> _Links:
    """Builds the links. Own stream e goes on as env e, and other open episodes are cut.

    As after a load, an env's open episode is cut too, if it ends before a new step continues it.
    """
    streams, terminated, truncated, is_first, is_last, was_cut = step_info
    order = np.argsort(streams, kind="stable")
    distances = np.diff(order) * (np.diff(streams[order]) == 0)
    ahead, behind = np.zeros((2, len(order)), INT64)
    ahead[order[:-1]] = behind[order[1:]] = distances

    ends = (
        terminated * Forward.TERMINATED | truncated * Forward.TRUNCATED | is_last * Forward.IS_LAST
    )
    is_open_end = (ahead == 0) & ~is_last
    is_cut = is_open_end.copy()
    newest_of = {int(streams[row]): row for row in np.flatnonzero(ahead == 0)}
    newest_age = np.full(spec.num_envs, spec.capacity)
    newest_flags = np.full(spec.num_envs, Forward.IS_LAST)
    for env, stream, is_open in own:
        if env >= spec.num_envs:
            continue
        if (row := newest_of.get(stream)) is not None:
            newest_age[env], is_cut[row] = len(order) - 1 - row, False
            newest_flags[env] = ends[row] if is_last[row] else RESUMED
        elif is_open:
            newest_flags[env] = 0
    starts = is_first * Backward.IS_FIRST | (is_open_end | was_cut) * Backward.IS_CUT
    forward = ahead << Forward.SHIFT | ends | is_cut * Forward.IS_LAST
    return _Links(forward, behind << Backward.SHIFT | starts, newest_age, newest_flags)


def _pack(sampler: Prioritized, priorities: Array, is_explicit: Array, floor: float) -> Array:
    """The priorities as leaves of `Priorities.packed`: float32 bits, negated if inherited."""
    largest = largest_priority(sampler)
    if (priorities > largest).any():
        raise ValueError(
            f"a priority of {priorities.max():g} is past a lockstep buffer's limit of {largest:g}"
        )
    packed: Array = np.where(is_explicit, np.maximum(priorities, floor), -priorities)
    return packed.astype(FLOAT32).view(np.int32)
