"""Draws, windows and sequences. A row that doesn't exist is zeros, with id -1 and weight 0."""

import math
from typing import NamedTuple, TypeAlias

from relive._util.nests import Nest, map_leaves
from relive.lockstep._arrays import Arrays, Random, Tensor
from relive.lockstep._links import Rows, rows_at, walk
from relive.lockstep._observations import read_column
from relive.lockstep._offsets import Shift, shifted
from relive.lockstep._priorities import probabilities, weights
from relive.lockstep._spec import FLAG_COLUMNS, Spec
from relive.lockstep._state import Backward, Forward, State, ages_of, ids_at
from relive.lockstep._tree import descend
from relive.samplers import Recent
from relive.views.plans import is_from_last_step

Number: TypeAlias = float | Tensor
Values: TypeAlias = dict[str, Nest]

_FLAG_BITS = dict(zip(FLAG_COLUMNS.values(), (Forward.TERMINATED, Forward.TRUNCATED), strict=True))


class WindowShape(NamedTuple):
    n_step: int = 1
    shifts: tuple[Shift, ...] = ()


class SequenceShape(NamedTuple):
    burn_in: int
    length: int
    cross_episodes: bool


def sample(
    xp: Arrays,
    spec: Spec,
    count: int,
    shape: WindowShape,
    state: State,
    random: Random,
    gamma: Number | None,
    beta: Number,
) -> Values:
    rows, importance = _draw(xp, spec, state, random, count, beta)
    return {**_windows(xp, spec, state, rows, shape, gamma), **importance}


def get(
    xp: Arrays, spec: Spec, shape: WindowShape, state: State, ids: Tensor, gamma: Number | None
) -> Values:
    rows = rows_at(xp, spec, state, ages_of(xp, state, ids))
    values = _windows(xp, spec, state, rows, shape, gamma)
    values["weight"] = xp.astype(rows.exists, xp.lib.float32)
    if state.priorities is not None:
        masses = xp.take(state.priorities.masses[0], rows.slots)
        values["probability"] = probabilities(xp, state.priorities, masses)
    return values


def sample_sequences(
    xp: Arrays,
    spec: Spec,
    count: int,
    shape: SequenceShape,
    state: State,
    random: Random,
    gamma: Number | None,
    beta: Number,
) -> Values:
    anchors, importance = _draw(xp, spec, state, random, count, beta)
    reach = shape.burn_in, shape.length - 1, shape.cross_episodes
    rows = rows_at(xp, spec, state, walk(xp, spec, state, anchors.ages, *reach))
    return {
        **_windows(xp, spec, state, rows, WindowShape(), gamma),
        **importance,
        "valid": rows.exists,
        "is_first": (xp.take(state.backward, rows.slots) & Backward.IS_FIRST) != 0,
        "is_last": (xp.take(state.forward, rows.slots) & Forward.IS_LAST) != 0,
        "anchor_id": ids_at(xp, state, anchors.ages, anchors.exists),
    }


def _draw(
    xp: Arrays, spec: Spec, state: State, random: Random, count: int, beta: Number
) -> tuple[Rows, Values]:
    """The drawn steps, and their weights."""
    lib = xp.lib
    if state.priorities is None:
        bound = lib.clip(state.size, 1, None)
        if isinstance(spec.sampler, Recent):
            ages = _recent_ages(xp, spec, spec.sampler, bound, random.fractions((2, count)))
        else:
            ages = random.integers(count, bound)
        rows = rows_at(xp, spec, state, ages + (state.size - bound))  # -1 if the buffer is empty
        return rows, {"weight": xp.astype(rows.exists, lib.float32)}
    tree = state.priorities.masses
    slots = descend(xp, tree, random.fractions((len(tree), count)))
    masses = xp.take(tree[0], slots)
    importance = {
        "weight": weights(xp, state.priorities, masses, beta),
        "probability": probabilities(xp, state.priorities, masses),
    }
    # The ids are made to depend on the weights. XLA then knows that an update of these ids comes
    # after every read of the priorities, and doesn't copy the trees.
    exists = lib.maximum(importance["weight"], importance["probability"]) > 0
    ages = lib.where(exists, xp.wrap(state.head - 1 - slots, spec.capacity), -1)
    return Rows(ages, exists, lib.where(exists, slots, spec.blank)), importance


def _recent_ages(
    xp: Arrays, spec: Spec, sampler: Recent, size: Tensor, fractions: Tensor
) -> Tensor:
    """Ages below `size`, each with a chance in proportion to 2^(-age / half_life).

    One float32 couldn't tell a million ages apart, so the first fraction chooses a block of ages,
    and the second an age within it.
    """
    lib, rate = xp.lib, math.log(2) / sampler.half_life

    def below(bound: Tensor, fraction: Tensor) -> Tensor:
        covered = lib.expm1(xp.astype(bound, lib.float32) * -rate)
        return lib.minimum(xp.astype(lib.log1p(covered * fraction) / -rate, xp.integer), bound - 1)

    block = 2 ** math.ceil(math.log2(spec.capacity) / 2)
    start = below(size, fractions[0]) & -block
    return start + below(lib.clip(size - start, None, block), fractions[1])


def _windows(
    xp: Arrays, spec: Spec, state: State, rows: Rows, shape: WindowShape, gamma: Number | None
) -> Values:
    lib, rewards = xp.lib, state.columns[spec.column_of["reward"]]
    last, link = rows.slots, xp.take(state.forward, rows.slots)
    returns, steps = xp.take(rewards, last), xp.astype(rows.exists, xp.integer)
    decay = 0.0 if gamma is None else gamma
    discounts = None if gamma is None else xp.astype(rows.exists * decay, lib.float32)
    for step in range(1, shape.n_step):
        distance = link >> Forward.SHIFT
        goes_on = (distance > 0) & ((link & Forward.IS_LAST) == 0)
        reached = lib.where(goes_on, xp.wrap(last + distance, spec.capacity), spec.blank)
        last = lib.where(goes_on, reached, last)
        link = xp.take(state.forward, last)
        returns = returns + decay**step * xp.take(rewards, reached)
        steps, discounts = steps + goes_on, lib.where(goes_on, decay ** (step + 1), discounts)

    def read(column: int, slots: Tensor) -> Tensor:
        if column in _FLAG_BITS:
            return (xp.take(state.forward, slots) & _FLAG_BITS[column]) != 0
        return read_column(xp, spec, state, column, slots)

    done = {spec.column_of["reward"]: returns}
    for column, bit in _FLAG_BITS.items():
        done[column] = (link & bit) != 0
    masks: dict[str, Tensor] = {}
    if shape.shifts:
        last_ages = lib.where(rows.exists, xp.wrap(state.head - 1 - last, spec.capacity), -1)
        ends = rows, Rows(last_ages, rows.exists, last)
        moved, masks = shifted(xp, spec, state, shape.shifts, ends, read)
        done.update(moved)

    def fetch(name: str) -> Nest:
        slots = last if is_from_last_step(name) else rows.slots
        return map_leaves(lambda at: done[at] if at in done else read(at, slots), columns[name])

    columns = {**spec.column_of, **FLAG_COLUMNS}
    left_out = "next_obs" if masks and gamma is None else None
    values = {name: fetch(name) for name in columns if name != left_out}
    if discounts is not None:
        values["discount"] = lib.where(values["terminated"], 0, discounts)
    values["steps"], values["id"] = steps, ids_at(xp, state, rows.ages, rows.exists)
    if masks:
        values["is_pad"] = masks
    return values
