"""Which of a folder's files a save keeps, and which steps it writes."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relive._checkpoint.folder.manifest import MAX_STREAM_NAMES, FolderManifest, Part
from relive._checkpoint.folder.parts import patch_members, read_pieces, state_members
from relive._checkpoint.folder.reading import read_ids
from relive._checkpoint.manifest import VERSION, Manifest
from relive._core.saved import Base, Bases, StreamNames
from relive._util.casting import INT64, Array
from relive.errors import CheckpointError

# A segment is removed only once all its steps are evicted, so none may hold much of the buffer.
LARGEST_SHARE, LARGE_ENOUGH_BYTES = 1 / 16, 1 << 20
# Past FEW_SEGMENTS, a save writes two small neighbours again as one. So there are at most
# about 2 / MERGED_SHARE, and a save writes at most that share more than it must.
FEW_SEGMENTS, MERGED_SHARE, MERGED_ANYWAY_BYTES = 16, 0.015, 32 << 10
NO_IDS = np.empty(0, INT64)


class Past(NamedTuple):
    """What earlier saves of this buffer have left in a folder. By default, nothing."""

    base: Base = Base(0, StreamNames())
    end: int = 0  # the first id that the folder lacks
    segments: Sequence[Part] = ()
    patches: Sequence[Part] = ()  # only the patches that stay
    merged_ids: Array = NO_IDS  # the steps in the other patches, which go into the new patch
    open_ids: Array = NO_IDS  # steps whose episodes may have ended since


def past_in(folder: Path, listing: FolderManifest | None, bases: Bases) -> Past:
    """What a save can build on: nothing, if a file has gone or has the wrong size."""
    if listing is None or listing.state is None or listing.save not in bases:
        return Past()
    if listing.streams > MAX_STREAM_NAMES // 2:  # each load wastes some stream names
        return Past()
    manifest = Manifest.from_document(listing.buffer)
    if manifest.version != VERSION:  # an older version's patches have other members
        return Past()

    def ids_in(part: Part, members: list[str], name: str) -> Array:
        with (folder / part.name).open("rb") as file:
            return read_ids(name, read_pieces(file, part, members)[name])

    kept = _patches_to_keep(listing.patches)
    try:
        if any((folder / part.name).stat().st_size != part.size for part in listing.parts):
            return Past()
        merged = [ids_in(part, patch_members(manifest), "id") for part in listing.patches[kept:]]
        open_ids = ids_in(listing.state, state_members(manifest), "open_steps")
    except (FileNotFoundError, CheckpointError):
        return Past()
    merged_ids = np.unique(np.concatenate([NO_IDS, *merged]))
    base, patches = bases[listing.save], listing.patches[:kept]
    return Past(base, listing.state.end, listing.segments, patches, merged_ids, open_ids)


def _patches_to_keep(patches: list[Part]) -> int:
    """How many of the oldest patches stay. Each is over twice as large as the rest after it."""
    for count in range(len(patches) - 1):
        if patches[count].size <= 2 * sum(part.size for part in patches[count + 1 :]):
            return count
    return len(patches)


def plan_segments(
    past: Past, stored: range, step_bytes: int, oldest_new_item: int
) -> tuple[list[Part], list[range]]:
    """The segments that stay, and the ids of each new one.

    No patch can hold a ragged field, so all is written again from the oldest step with a new item.
    """
    kept, new = [part for part in past.segments if stored.start < part.end <= oldest_new_item], []
    lacking = kept[-1].end if kept else stored.start
    if len(kept) > FEW_SEGMENTS:
        pairs = [range(max(one.first, stored.start), other.end) for one, other in pairwise(kept)]
        smallest = min(pairs, key=len)
        if len(smallest) <= max(MERGED_SHARE * len(stored), MERGED_ANYWAY_BYTES // step_bytes, 2):
            at = pairs.index(smallest)
            kept, new = kept[:at] + kept[at + 2 :], [smallest]
    most = max(int(LARGEST_SHARE * len(stored)) + 1, LARGE_ENOUGH_BYTES // step_bytes)
    firsts = range(lacking, stored.stop, most)
    return kept, new + [range(first, min(first + most, stored.stop)) for first in firsts]
