"""Which steps a buffer has in common with its checkpoints and copies.

Two loads of one checkpoint go on to give the same ids to different steps. So an archive, which must
offer each episode once, knows a step by its id and by the stretch of history that added it.
"""

import os
from typing import NamedTuple, TypeAlias

# Older stretches are dropped once their steps are gone. These many stay all the same, so that an
# archive can still count the episodes that it has missed in them.
MIN_STRETCHES = 1000


class Stretch(NamedTuple):
    """The steps that one instance of a buffer has added, up to the next stretch's first."""

    token: str
    first_id: int
    completed: int  # the episodes that had ended, uncut, when it began


Lineage: TypeAlias = tuple[Stretch, ...]  # oldest first


def new_lineage() -> Lineage:
    return (Stretch(os.urandom(8).hex(), 0, 0),)


def branched(lineage: Lineage, counts: dict[str, int]) -> Lineage:
    """The lineage of a copy that parts from its original at these counts."""
    stretch = Stretch(os.urandom(8).hex(), counts["added"], counts["completed"])
    kept = [earlier for earlier in lineage if earlier[1:] != stretch[1:]]  # that one is empty
    while len(kept) > MIN_STRETCHES and kept[1].first_id <= counts["added"] - counts["size"]:
        del kept[0]
    return (*kept, stretch)
