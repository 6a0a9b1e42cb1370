"""A tree of a few wide levels, which holds the sum or the largest of its leaves.

A parent is always computed again from its children, so float32's rounding can't build up.
"""

from typing import NamedTuple, TypeAlias

from relive.lockstep._arrays import Arrays, DType, Reduction, Tensor

FAN_OUT_BITS = 4
FAN_OUT = 1 << FAN_OUT_BITS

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


def with_leaves(
    xp: Arrays, tree: Tree, reduction: Reduction, leaves: Tensor, groups: Tensor
) -> Tree:
    """The tree over new leaves, which differ from the old only within these groups."""
    levels = [leaves]
    for depth, parents in enumerate(tree[1:]):
        children = levels[-1].reshape(-1, FAN_OUT)
        if len(groups) >= len(children):  # then it is less work to compute the whole level
            changed = xp.arange(len(children))
        else:
            changed = groups >> FAN_OUT_BITS * depth if depth else groups
            children = xp.take(children, changed)
        levels.append(xp.put(parents, changed, xp.reduce_rows(children, reduction)))
    return tuple(levels)


class Border(NamedTuple):
    """The nodes at each level that share a parent with the oldest or the newest stored leaf."""

    nodes: Tensor  # (levels, 2 * FAN_OUT)
    is_stored: Tensor  # whether each has a stored leaf under it


def border_of(xp: Arrays, levels: int, head: Tensor, size: Tensor, capacity: int) -> Border:
    """For a ring of leaves, in which the `size` before `head` are stored."""
    oldest, shifts = (head - size) % capacity, xp.arange(levels)[:, None] * FAN_OUT_BITS
    ends = xp.lib.stack([oldest, (head - 1) % capacity]) >> shifts
    nodes = ((ends & -FAN_OUT)[..., None] + xp.arange(FAN_OUT)).reshape(levels, -1)
    # In 32 bits the shift overflows only for nodes past the ring, which are empty anyway.
    begins_stored = ((nodes << shifts) - oldest) % capacity < size
    return Border(nodes, begins_stored | ((nodes == ends[:, :1]) & (size > 0)))


def trimmed(xp: Arrays, tree: Tree, reduction: Reduction, border: Border, empty: float) -> Tree:
    """The tree without the leaves that aren't stored, however many those are.

    Only the nodes on the border are emptied or computed again. Whatever lies under an emptied node
    is stale, but can't be reached from the root.
    """
    levels: list[Tensor] = []
    for depth, level in enumerate(tree):
        nodes = border.nodes[depth]
        if levels:
            children = levels[-1].reshape(-1, FAN_OUT)
            # A level is padded to whole groups, so its last nodes may have no children.
            has_children = nodes < len(children)
            values = xp.reduce_rows(xp.take(children, nodes * has_children), reduction)
            is_stored = border.is_stored[depth] & has_children
        else:
            values, is_stored = xp.take(level, nodes), border.is_stored[0]
        levels.append(xp.put(level, nodes, xp.lib.where(is_stored, values, empty)))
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
