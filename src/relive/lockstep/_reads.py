"""Draws, windows and sequences. A row that doesn't exist is zeros, with id -1 and weight 0."""

from typing import NamedTuple, TypeAlias

from relive._util.nests import Nest, map_leaves
from relive.lockstep._arrays import Arrays, Random, Tensor
from relive.lockstep._priorities import probabilities, weights
from relive.lockstep._spec import Spec
from relive.lockstep._state import Backward, Forward, State, ages_of, ids_at, slots_at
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
    spec: Spec,
    count: int,
    n_step: int,
    state: State,
    random: Random,
    gamma: Number | None,
    beta: Number,
) -> Values:
    ages, importance = _draw(xp, spec, state, random, count, beta)
    return _windows(xp, spec, state, ages, n_step, gamma) | importance


def get(
    xp: Arrays, spec: Spec, n_step: int, state: State, ids: Tensor, gamma: Number | None
) -> Values:
    ages = ages_of(xp, state, ids)
    values = _windows(xp, spec, state, ages, n_step, gamma)
    return values | _importance(xp, spec, state, ages, None)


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
    ages = _sequence_ages(xp, spec, state, anchors, shape)
    slots = slots_at(xp, spec, state, ages)
    return {
        **_windows(xp, spec, state, ages, 1, gamma),
        **importance,
        "valid": ages >= 0,
        "is_first": (xp.take(state.backward, slots) & Backward.IS_FIRST) != 0,
        "is_last": (xp.take(state.forward, slots) & Forward.IS_LAST) != 0,
        "anchor_id": ids_at(xp, state, anchors),
    }


def _draw(
    xp: Arrays, spec: Spec, state: State, random: Random, count: int, beta: Number
) -> tuple[Tensor, Values]:
    """The ages of the drawn steps, and their weights."""
    if state.priorities is None:
        ages = random.integers(count, xp.lib.clip(state.size, 1, None))
        ages = xp.lib.where(state.size > 0, ages, -1)
        return ages, _importance(xp, spec, state, ages, beta)
    masses = state.priorities.masses
    slots = descend(xp, masses, random.fractions((len(masses), count)))
    ages = (state.head - 1 - slots) % spec.capacity
    importance = _importance(xp, spec, state, ages, beta)
    # The ids are made to depend on the weights. XLA then knows that an update of these ids comes
    # after every read of the priorities, and doesn't copy the trees.
    is_drawn = xp.lib.maximum(importance["weight"], importance["probability"]) > 0
    return xp.lib.where(is_drawn, ages, -1), importance


def _importance(xp: Arrays, spec: Spec, state: State, ages: Tensor, beta: Number | None) -> Values:
    """Weights and probabilities. `beta` is None in `get`, whose steps need no correction."""
    ones = xp.astype(ages >= 0, xp.lib.float32)
    if state.priorities is None:
        return {"weight": ones}
    slots = slots_at(xp, spec, state, ages)
    return {
        "weight": ones if beta is None else weights(xp, state.priorities, slots, beta),
        "probability": probabilities(xp, state.priorities, slots),
    }


def _windows(
    xp: Arrays, spec: Spec, state: State, ages: Tensor, n_step: int, gamma: Number | None
) -> Values:
    lib, rewards = xp.lib, state.columns[spec.column_of["reward"]]
    first = last = slots_at(xp, spec, state, ages)
    link, returns = xp.take(state.forward, first), xp.take(rewards, first)
    steps, decay = xp.astype(ages >= 0, xp.integer), 0.0 if gamma is None else gamma
    discounts = xp.astype(steps, lib.float32) * decay
    for step in range(1, n_step):
        distance = link >> Forward.SHIFT
        goes_on = (distance > 0) & ((link & Forward.IS_LAST) == 0)
        last = lib.where(goes_on, (last + distance) % spec.capacity, last)
        link = xp.take(state.forward, last)
        returns = returns + decay**step * xp.take(rewards, lib.where(goes_on, last, spec.blank))
        steps, discounts = steps + goes_on, lib.where(goes_on, decay ** (step + 1), discounts)

    def fetch(name: str) -> Nest:
        slots = last if is_from_last_step(name) else first
        return map_leaves(lambda at: xp.take(state.columns[at], slots), spec.column_of[name])

    values = {name: fetch(name) for name in spec.column_of if name != "reward"}
    values["reward"] = returns
    values["terminated"] = (link & Forward.TERMINATED) != 0
    values["truncated"] = (link & Forward.TRUNCATED) != 0
    if gamma is not None:
        values["discount"] = lib.where(values["terminated"], 0, discounts)
    return values | {"steps": steps, "id": ids_at(xp, state, ages)}


def _sequence_ages(
    xp: Arrays, spec: Spec, state: State, anchors: Tensor, shape: SequenceShape
) -> Tensor:
    """The ages of each anchor's sequence, `(B, burn_in + length)`."""

    def follow(links: Tensor, shift: int, boundary: int, sign: int, count: int) -> Tensor:
        def step(ages: Tensor) -> Tensor:
            link = xp.take(links, slots_at(xp, spec, state, ages))
            reached = ages + sign * (link >> shift)
            exists = (reached != ages) & (reached < state.size)
            if not shape.cross_episodes:
                exists = exists & ((link & boundary) == 0)
            return xp.lib.where(exists, reached, -1)

        return xp.iterate(step, anchors, count) if count else anchors[:, None][:, :0]

    before = follow(state.backward, Backward.SHIFT, Backward.IS_FIRST, 1, shape.burn_in)
    after = follow(state.forward, Forward.SHIFT, Forward.IS_LAST, -1, shape.length - 1)
    return xp.lib.concatenate([xp.lib.flip(before, (1,)), anchors[:, None], after], 1)
