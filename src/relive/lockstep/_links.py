"""Follows the links between an env's steps."""

from typing import NamedTuple

from relive.lockstep._arrays import Arrays, Tensor
from relive.lockstep._spec import Spec
from relive.lockstep._state import Backward, Forward, State


class Rows(NamedTuple):
    """Some steps, in the three forms that reads need."""

    ages: Tensor
    exists: Tensor
    slots: Tensor  # the blank one where there is no step


def rows_at(xp: Arrays, spec: Spec, state: State, ages: Tensor) -> Rows:
    exists, slots = ages >= 0, xp.wrap(state.head - 1 - ages, spec.capacity)
    return Rows(ages, exists, xp.lib.where(exists, slots, spec.blank))


def walk(
    xp: Arrays,
    spec: Spec,
    state: State,
    ages: Tensor,
    before: int,
    after: int,
    cross_episodes: bool,
) -> Tensor:
    """The ages of the steps around each of these, along a new last axis. Padding is -1."""

    def follow(links: Tensor, shift: int, boundary: int, sign: int, count: int) -> Tensor:
        def step(ages: Tensor) -> Tensor:
            link = xp.take(links, rows_at(xp, spec, state, ages).slots)
            reached = ages + sign * (link >> shift)
            exists = (reached != ages) & (reached < state.size)
            if not cross_episodes:
                exists = exists & ((link & boundary) == 0)
            return xp.lib.where(exists, reached, -1)

        return xp.iterate(step, ages, count) if count else ages[..., None][..., :0]

    earlier = follow(state.backward, Backward.SHIFT, Backward.IS_FIRST, 1, before)
    later = follow(state.forward, Forward.SHIFT, Forward.IS_LAST, -1, after)
    return xp.lib.concatenate([xp.lib.flip(earlier, (-1,)), ages[..., None], later], -1)
