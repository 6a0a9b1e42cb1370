"""Draws, windows and sequences. A row that doesn't exist is zeros, with id -1 and weight 0."""

from typing import NamedTuple, TypeAlias

from relive._util.nests import Nest, map_leaves
from relive.lockstep._arrays import Arrays, Random, Tensor
from relive.lockstep._layout import Layout
from relive.lockstep._priorities import probabilities, weights
from relive.lockstep._state import (
    BACKWARD_SHIFT,
    FORWARD_SHIFT,
    IS_FIRST,
    IS_LAST,
    TERMINATED,
    TRUNCATED,
    State,
    ages_of,
    ids_at,
    slots_at,
)
from relive.lockstep._tree import descend
from relive.views.plans import is_from_last_step

Number: TypeAlias = float | Tensor
Values: TypeAlias = dict[str, Nest]


class SequenceShape(NamedTuple):
    burn_in: int
    length: int
    cross_episodes: bool


def sample(
    xp: Arrays,
    layout: Layout,
    count: int,
    n_step: int,
    state: State,
    random: Random,
    gamma: Number | None,
    beta: Number,
) -> Values:
    ages, importance = _draw(xp, layout, state, random, count, beta)
    return _windows(xp, layout, state, ages, n_step, gamma) | importance


def get(
    xp: Arrays, layout: Layout, n_step: int, state: State, ids: Tensor, gamma: Number | None
) -> Values:
    ages = ages_of(xp, state, ids)
    values = _windows(xp, layout, state, ages, n_step, gamma)
    return values | _importance(xp, layout, state, ages, None)


def sample_sequences(
    xp: Arrays,
    layout: Layout,
    count: int,
    shape: SequenceShape,
    state: State,
    random: Random,
    gamma: Number | None,
    beta: Number,
) -> Values:
    anchors, importance = _draw(xp, layout, state, random, count, beta)
    ages = _runs_around(xp, layout, state, anchors, shape)
    slots = slots_at(xp, layout, state, ages)
    return {
        **_windows(xp, layout, state, ages, 1, gamma),
        **importance,
        "valid": ages >= 0,
        "is_first": (xp.take(state.backward, slots) & IS_FIRST) != 0,
        "is_last": (xp.take(state.forward, slots) & IS_LAST) != 0,
        "anchor_id": ids_at(xp, state, anchors),
    }


def _draw(
    xp: Arrays, layout: Layout, state: State, random: Random, count: int, beta: Number
) -> tuple[Tensor, Values]:
    """The ages of the drawn steps, and their weights."""
    if state.priorities is None:
        ages = random.integers(count, xp.lib.clip(state.size, 1, None))
        ages = xp.lib.where(state.size > 0, ages, -1)
        return ages, _importance(xp, layout, state, ages, beta)
    slots = descend(
        xp, state.priorities.masses, random.fractions((len(state.priorities.masses), count))
    )
    ages = (state.head - 1 - slots) % layout.capacity
    importance = _importance(xp, layout, state, ages, beta)
    # By way of the weights, so that XLA knows an update of these ids to come after every read of
    # the priorities. Otherwise it copies them all.
    is_drawn = xp.lib.maximum(importance["weight"], importance["probability"]) > 0
    return xp.lib.where(is_drawn, ages, -1), importance


def _importance(
    xp: Arrays, layout: Layout, state: State, ages: Tensor, beta: Number | None
) -> Values:
    """`beta` is None for steps that the caller chose, which need no correction."""
    ones = xp.astype(ages >= 0, xp.lib.float32)
    if state.priorities is None:
        return {"weight": ones}
    slots = slots_at(xp, layout, state, ages)
    return {
        "weight": ones if beta is None else weights(xp, state.priorities, slots, beta),
        "probability": probabilities(xp, state.priorities, slots),
    }


def _windows(
    xp: Arrays, layout: Layout, state: State, ages: Tensor, n_step: int, gamma: Number | None
) -> Values:
    lib, rewards = xp.lib, state.columns[layout.numbers["reward"]]
    first = last = slots_at(xp, layout, state, ages)
    link, returns = xp.take(state.forward, first), xp.take(rewards, first)
    steps, decay = xp.astype(ages >= 0, xp.integer), 0.0 if gamma is None else gamma
    discounts = xp.astype(steps, lib.float32) * decay
    for step in range(1, n_step):
        distance = link >> FORWARD_SHIFT
        goes_on = (distance > 0) & ((link & IS_LAST) == 0)
        last = lib.where(goes_on, (last + distance) % layout.capacity, last)
        link = xp.take(state.forward, last)
        returns = returns + decay**step * xp.take(rewards, lib.where(goes_on, last, layout.blank))
        steps, discounts = steps + goes_on, lib.where(goes_on, decay ** (step + 1), discounts)

    def fetch(name: str) -> Nest:
        slots = last if is_from_last_step(name) else first
        return map_leaves(lambda at: xp.take(state.columns[at], slots), layout.numbers[name])

    values = {name: fetch(name) for name in layout.numbers if name != "reward"}
    values["reward"] = returns
    values["terminated"] = (link & TERMINATED) != 0
    values["truncated"] = (link & TRUNCATED) != 0
    if gamma is not None:
        values["discount"] = lib.where(values["terminated"], 0, discounts)
    return values | {"steps": steps, "id": ids_at(xp, state, ages)}


def _runs_around(
    xp: Arrays, layout: Layout, state: State, anchors: Tensor, shape: SequenceShape
) -> Tensor:
    """The ages of each anchor's sequence, `(B, burn_in + length)`."""

    def follow(links: Tensor, shift: int, boundary: int, sign: int, count: int) -> Tensor:
        def step(ages: Tensor) -> Tensor:
            link = xp.take(links, slots_at(xp, layout, state, ages))
            reached = ages + sign * (link >> shift)
            exists = (reached != ages) & (reached < state.size)
            if not shape.cross_episodes:
                exists = exists & ((link & boundary) == 0)
            return xp.lib.where(exists, reached, -1)

        return xp.iterate(step, anchors, count) if count else anchors[:, None][:, :0]

    before = follow(state.backward, BACKWARD_SHIFT, IS_FIRST, 1, shape.burn_in)
    after = follow(state.forward, FORWARD_SHIFT, IS_LAST, -1, shape.length - 1)
    return xp.lib.concatenate([xp.lib.flip(before, (1,)), anchors[:, None], after], 1)
