"""Proportional priorities, in float32."""

from typing import NamedTuple

from relive.lockstep._arrays import Arrays, Tensor
from relive.lockstep._spec import Spec
from relive.lockstep._tree import (
    FAN_OUT_BITS,
    Stored,
    Tree,
    groups_around,
    new_tree,
    root,
    stored_leaves,
    with_leaves,
)
from relive.samplers import Prioritized

INHERITED = -(2**31)  # the sign bit
MAX_ENTRIES = 2**23  # in one update: the number of int32 values above every finite float's bits
_ABOVE_FLOATS = 2**31 - MAX_ENTRIES
_ONE = 0x3F800000  # the bits of 1.0
_LEAST_MASS, _LARGEST_MASS = 1e-30, 1e30  # the largest mass times any capacity is finite


class Priorities(NamedTuple):
    # The bits of each priority p, with the sign set if p was inherited. As integers, explicit
    # priorities order like p and lie above all inherited ones. So a new step inherits the root.
    # Only an add reads the root, so the last add's leaves reach the upper levels in the next add.
    packed: Tree
    masses: Tree  # the sums of p^alpha
    least: Tree  # the largest of 1 / mass, under normalize="buffer". Otherwise an empty tuple


class Extent(NamedTuple):
    """The stored steps are the `size` before the slot `head`."""

    head: Tensor
    size: Tensor


def new_priorities(xp: Arrays, spec: Spec, sampler: Prioritized) -> Priorities:
    return Priorities(
        new_tree(xp, spec.slots, INHERITED, xp.lib.int32),
        new_tree(xp, spec.slots, 0, xp.lib.float32),
        new_tree(xp, spec.slots, 0, xp.lib.float32) if sampler.normalize == "buffer" else (),
    )


def largest_priority(sampler: Prioritized) -> float:
    return float(_LARGEST_MASS ** (1 / max(sampler.alpha, 1)))


def with_new_steps(
    xp: Arrays,
    spec: Spec,
    sampler: Prioritized,
    old: Priorities,
    before: Extent,
    after: Extent,
    slots: Tensor,
    places: Tensor,
    given_life: Tensor,
) -> Priorities:
    """Gives each new step the largest explicit priority left after its slot's eviction.

    A step gets an explicit 1 instead if that is 0, or if no step is left whose priority the user
    gave. `slots` count up from the old head, and `places` from 1. A row that is left out has the
    spare slot.
    """
    lib, is_left_out = xp.lib, slots == spec.spare
    with_last_add, groups = groups_around(xp, before.head, len(slots), spec.capacity)
    evicted = xp.take(old.packed[0], slots)
    leaves = xp.put(old.packed[0], slots, evicted | INHERITED)
    stored = _stored(xp, spec, old, before, has_moved=True)
    packed = with_leaves(xp, old.packed, "amax", leaves, with_last_add, stored, INHERITED)
    if stored is not None:  # a step that was evicted early may have left its leaf behind
        evicted = lib.where(places > spec.capacity - before.size, evicted, INHERITED)
    # A row can also inherit from the steps that later rows of this add evict.
    later = lib.concatenate([evicted[1:], root(xp, packed, "amax")[None]])
    largest = lib.flip(xp.running_max(lib.flip(later, (0,))), (0,))
    has_given, is_positive = places < given_life, largest > 0
    bits = lib.where(has_given & is_positive, largest, _ONE)
    # Of the rows that find only zeros, the first gets the explicit 1, and the others inherit it.
    inherits = has_given & (is_positive | ((places > 1) & (evicted <= 0)))
    leaves = xp.put(packed[0], slots, lib.where(inherits | is_left_out, bits | INHERITED, bits))
    priorities = lib.where(is_left_out, 0, xp.reinterpret(bits, lib.float32))
    stored = _stored(xp, spec, old, after, has_moved=True)
    masses = _with_masses(xp, sampler, old, slots, priorities, groups, stored)
    return Priorities((leaves, *packed[1:]), *masses)


def with_explicit(
    xp: Arrays,
    spec: Spec,
    sampler: Prioritized,
    old: Priorities,
    extent: Extent,
    slots: Tensor,
    new: Tensor,
) -> Priorities:
    """Sets the slots' priorities. A repeated slot gets its last entry. The spare stays empty."""
    lib = xp.lib
    # To find each slot's last entry without a sort, its leaf briefly holds that entry's number.
    leaves = xp.put_max(old.packed[0], slots, _ABOVE_FLOATS + xp.arange(len(slots)))
    priorities = xp.take(new, xp.take(leaves, slots) - _ABOVE_FLOATS)
    packed = lib.where(slots == spec.spare, INHERITED, xp.reinterpret(priorities, lib.int32))
    stored = _stored(xp, spec, old, extent, has_moved=False)
    old = old._replace(packed=(leaves, *old.packed[1:]))
    return with_packed(xp, sampler, old, slots, packed, stored)


def with_packed(
    xp: Arrays,
    sampler: Prioritized,
    old: Priorities,
    slots: Tensor,
    packed: Tensor,
    stored: Stored | None = None,
) -> Priorities:
    groups, priorities = slots >> FAN_OUT_BITS, xp.reinterpret(packed & ~INHERITED, xp.lib.float32)
    tree = with_leaves(xp, old.packed, "amax", xp.put(old.packed[0], slots, packed), groups)
    return Priorities(tree, *_with_masses(xp, sampler, old, slots, priorities, groups, stored))


def _stored(
    xp: Arrays, spec: Spec, old: Priorities, extent: Extent, has_moved: bool
) -> Stored | None:
    """None unless `max_episodes` may have evicted steps whose leaves nothing has overwritten."""
    if spec.max_episodes is None:
        return None
    return stored_leaves(xp, old.masses, *extent, spec.capacity, has_moved)


def _with_masses(
    xp: Arrays,
    sampler: Prioritized,
    old: Priorities,
    slots: Tensor,
    new: Tensor,
    groups: Tensor,
    stored: Stored | None,
) -> tuple[Tree, Tree]:
    positive = xp.lib.clip(new**sampler.alpha, _LEAST_MASS, None)
    leaves = xp.put(old.masses[0], slots, xp.lib.where(new > 0, positive, 0))
    masses = with_leaves(xp, old.masses, "sum", leaves, groups, stored)
    if not old.least:
        return masses, ()
    leaves = xp.put(old.least[0], slots, xp.lib.where(new > 0, 1 / positive, 0))
    return masses, with_leaves(xp, old.least, "amax", leaves, groups, stored)


def probabilities(xp: Arrays, priorities: Priorities, masses: Tensor) -> Tensor:
    total = xp.lib.clip(root(xp, priorities.masses, "sum"), _LEAST_MASS, None)
    return masses / total


def weights(xp: Arrays, priorities: Priorities, masses: Tensor, beta: float | Tensor) -> Tensor:
    """(P(i) / P_min)^-beta, or 0 for an empty slot."""
    lib, positive = xp.lib, xp.lib.clip(masses, _LEAST_MASS, None)
    if priorities.least:
        least = 1 / lib.clip(root(xp, priorities.least, "amax"), _LEAST_MASS, None)
    else:
        least = lib.clip(lib.amin(masses), _LEAST_MASS, None)
    return lib.where(masses > 0, lib.clip(least / positive, None, 1) ** beta, 0)
