"""A tree of a few wide levels, which holds the sum or the largest of its leaves.

A parent is always computed again from its children, so float32's rounding can't build up.
"""

from typing import NamedTuple, TypeAlias

from relive.lockstep._arrays import Arrays, DType, Reduction, Tensor

FAN_OUT_BITS = 4
FAN_OUT = 1 << FAN_OUT_BITS
_PAST_ALL_NODES = 2**29

Tree: TypeAlias = tuple[Tensor, ...]  # the levels from the leaves up. The top has FAN_OUT nodes


def new_tree(xp: Arrays, leaves: int, empty: float, dtype: DType) -> Tree:
    groups = -(-leaves // FAN_OUT)
    level = xp.allocate((groups * FAN_OUT,), empty, dtype)
    return (level, *new_tree(xp, groups, empty, dtype)) if groups > 1 else (level,)


def root(xp: Arrays, tree: Tree, reduction: Reduction) -> Tensor:
    return getattr(xp.lib, reduction)(tree[-1])


def groups_around(xp: Arrays, first: Tensor, length: int, capacity: int) -> tuple[Tensor, Tensor]:
    """The groups that cover `length` leaves on both sides of `first`, and those from `first` on.

    A group is FAN_OUT leaves, and the leaves are a ring.
    """
    reach = length // FAN_OUT + 2
    groups = (first // FAN_OUT - reach + xp.arange(2 * reach + 1)) % -(-capacity // FAN_OUT)
    return groups, groups[reach:]


class Stored(NamedTuple):
    """Which nodes have a stored leaf under them, where leaves may be evicted with no write.

    Only the nodes that share a parent with the oldest or the newest stored leaf are kept empty.
    Whatever lies under an empty node may be stale, but can't be reached from the root.
    """

    oldest: Tensor  # for each level, the node above the oldest leaf
    span: Tensor  # how many nodes further that above the newest lies, modulo _PAST_ALL_NODES
    border: Tensor | None  # (levels, 2 * FAN_OUT): those nodes' groups, if they have moved

    def covers(self, nodes: Tensor, depth: int) -> Tensor:
        return ((nodes - self.oldest[depth]) & (_PAST_ALL_NODES - 1)) <= self.span[depth]


def stored_leaves(
    xp: Arrays, tree: Tree, head: Tensor, size: Tensor, capacity: int, has_moved: bool
) -> Stored:
    """For a ring of leaves, in which the `size` before `head` are stored."""
    first, last = (head - size) % capacity, (head - 1) % capacity
    shifts = xp.arange(len(tree)) * FAN_OUT_BITS
    oldest, newest, border = first >> shifts, last >> shifts, None
    if has_moved:
        groups = xp.lib.stack([oldest, newest], 1) & -FAN_OUT
        border = (groups[..., None] + xp.arange(FAN_OUT)).reshape(len(tree), -1)
    return Stored(oldest, newest - oldest + (last < first) * _PAST_ALL_NODES, border)


def with_leaves(
    xp: Arrays,
    tree: Tree,
    reduction: Reduction,
    leaves: Tensor,
    groups: Tensor,
    stored: Stored | None = None,
    empty: float = 0,
) -> Tree:
    """The tree over new leaves, which differ from the old only within these groups.

    With `stored`, the other leaves count as `empty`. The last leaf must never be stored.
    """
    lib, border = xp.lib, None if stored is None else stored.border
    if stored is not None and border is not None:
        evicted = lib.where(stored.covers(border[0], 0), len(leaves) - 1, border[0])
        leaves = xp.put(leaves, evicted, xp.full((len(evicted),), empty, leaves.dtype))
    levels = [leaves]
    for depth, parents in enumerate(tree[1:]):
        children = levels[-1].reshape(-1, FAN_OUT)
        if len(groups) >= len(children):  # then it is less work to compute the whole level
            changed = xp.arange(len(children))
        else:
            changed = groups >> FAN_OUT_BITS * depth if depth else groups
            if border is not None:  # a level is padded with nodes that have no children
                on_border = lib.clip(border[depth + 1], None, len(children) - 1)
                changed = lib.concatenate([changed, on_border])
            children = xp.take(children, changed)
        values = xp.reduce_rows(children, reduction)
        if stored is not None:
            values = lib.where(stored.covers(changed, depth + 1), values, empty)
        levels.append(xp.put(parents, changed, values))
    return tuple(levels)


def descend(xp: Arrays, tree: Tree, fractions: Tensor) -> Tensor:
    """Draws leaves of a tree of sums, in proportion to value. `fractions` is `(levels, count)`.

    Each level takes a new random number, since one float32 couldn't tell a million leaves apart.
    A leaf of 0 is never drawn, unless every leaf is 0.
    """
    nodes = xp.full((1,), 0, xp.integer)  # all draws share the root
    for depth, level in enumerate(reversed(tree)):
        children = xp.take(level.reshape(-1, FAN_OUT), nodes)
        nodes = nodes * FAN_OUT + xp.choose(children, fractions[depth])
    return nodes
