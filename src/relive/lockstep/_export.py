"""Copies a lockstep buffer into a `Buffer`, by the path on which a checkpoint is restored."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from relive import _kernel
from relive._core.saved import SavedSteps, pack_ends
from relive._core.storage import Storage
from relive._util.casting import FLOAT32, FLOAT64, INT64, Array
from relive._util.nests import leaves
from relive.buffer import Buffer
from relive.lockstep._arrays import Arrays
from relive.lockstep._observations import read_column
from relive.lockstep._spec import Spec
from relive.lockstep._state import Backward, Forward, State


def refuse_stacked(state: State) -> None:
    if state.size.ndim:
        raise ValueError(
            f"these are stacked buffers, of shape {tuple(state.size.shape)}: take one with "
            "jax.tree.map(lambda array: array[0], buffers)"
        )


def to_buffer(
    xp: Arrays, spec: Spec, state: State, counts: dict[str, int], options: dict[str, Any]
) -> Buffer:
    settings = {name: getattr(spec, name) for name in ("capacity", "sampler", "check_continuity")}
    settings["when_full"] = "evict" if spec.may_evict or "capacity" in options else "raise"
    buffer = Buffer(**settings | options, schema=spec.schema)
    storage = buffer._core.require()
    size = min(counts["size"], buffer.capacity)
    head, forward, ages, flags = xp.to_host(
        [state.head, state.forward, state.newest_age, state.newest_flags]
    )
    slots = (int(head) - np.arange(size, 0, -1)) % spec.capacity
    streams = _number_streams(forward[slots] >> Forward.SHIFT)
    is_open = flags & Forward.IS_LAST == 0

    # Draws go by slot, so a pickle's draws are the same only if its slots are.
    first_slot = (int(head) - size) % spec.capacity if buffer.capacity == spec.capacity else 0
    restorer = storage.begin_restore(counts["added"] - size, first_slot, {})
    for steps in _runs(xp, spec, state, storage, slots, streams):
        storage.restore(restorer, steps)

    resume = _kernel.ResumeState()
    for name in ("sampled", "breaks", "stale_updates"):
        setattr(resume, name, counts[name])
    resume.episodes = counts["episodes"] + int(is_open.sum())  # a `Buffer` counts open ones too
    resume.completed = counts["episodes"] - counts["cuts"]
    if life := counts["given_life"]:
        resume.given_before = counts["added"] - (spec.capacity - life)
    else:
        resume.given_before = 0
    own = [
        (env, int(streams[size - 1 - age]) if age < size else -1, bool(is_open[env]))
        for env, age in enumerate(ages.tolist())
    ]
    buffer._core.own_streams = restorer.finish(own, resume)
    return buffer


def _number_streams(distances: Array) -> Array:
    """Gives each chain of linked steps a stream number. Each pass follows twice as many links."""
    reached = np.arange(len(distances)) + distances
    while not np.array_equal(further := reached[reached], reached):
        reached = further
    numbers: Array = np.cumsum(distances == 0, dtype=INT64)[reached] - 1
    return numbers


def _runs(
    xp: Arrays, spec: Spec, state: State, storage: Storage, slots: Array, streams: Array
) -> Iterator[SavedSteps]:
    fields, length = storage.fields, spec.steps_in_a_run
    columns = list(leaves({name: fields[name] for name in spec.fields}))
    sampler = storage.settings.sampler
    floor = 0.0 if sampler == spec.sampler else sampler._least_priority
    priorities = (
        [state.priorities.packed[0]] if state.priorities and sampler._has_priorities else []
    )
    for first in range(0, len(slots), length):
        rows = xp.from_host(slots[first : first + length].astype(xp.held_as(INT64)))
        arrays = [xp.take(state.forward, rows), xp.take(state.backward, rows)]
        arrays += [read_column(xp, spec, state, at, rows) for at in range(len(spec.columns))]
        forward, backward, *rest = xp.to_host(arrays + [xp.take(p, rows) for p in priorities])
        packed = rest.pop().view(FLOAT32) if priorities else None
        values: dict[Any, Any] = {
            field: np.ascontiguousarray(array, field.dtype)
            for field, array in zip(columns, rest, strict=True)
        }
        values[fields["terminated"]] = forward & Forward.TERMINATED != 0
        values[fields["truncated"]] = forward & Forward.TRUNCATED != 0
        is_last = forward & Forward.IS_LAST != 0
        yield SavedSteps(
            values,
            streams[first : first + length],
            backward & Backward.IS_FIRST != 0,
            pack_ends(is_last, is_last & (backward & Backward.IS_CUT != 0)),
            None if packed is None else _for_the_kernel(packed.astype(FLOAT64), floor),
        )


def _for_the_kernel(packed: Array, floor: float) -> Array:
    """The kernel's sign bit marks explicit priorities, and ours marks inherited ones."""
    return (-np.where(np.signbit(packed) | (packed >= floor), packed, floor)).view(INT64)
