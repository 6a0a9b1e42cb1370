"""Finds the episodes of a buffer, or of any copy of it, that are yet to be offered."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relive import _kernel, _migrations
from relive._core.lineage import Stretch
from relive._util import arguments
from relive._util.casting import INT64, Array
from relive.buffer import Buffer
from relive.errors import NotStored


@dataclass
class Bookmark:
    """How far one stretch of a buffer's lineage has been collected."""

    next_id: int
    completed: int  # the episodes that have been offered, or reported as missed
    pending: set[int] = field(default_factory=set)  # earlier steps that may end an episode to offer
    first_ids: list[int] = field(default_factory=list)  # of such episodes, from release 0.1 only


class Collector:
    def __init__(self, saved: dict[str, Any]) -> None:
        self._bookmarks = {}
        for token, entry in saved.items():
            next_id, completed, pending, first_ids = _migrations.bookmark(entry)
            numbers = _integers([next_id, completed])
            self._bookmarks[token] = Bookmark(
                numbers[0], numbers[1], set(_integers(pending)), _integers(first_ids)
            )

    def to_document(self) -> dict[str, Any]:
        return {
            token: vars(mark) | {"pending": sorted(mark.pending)}
            for token, mark in self._bookmarks.items()
        }

    def offer_new(self, buffer: Buffer, offer: Callable[[Array], bool]) -> tuple[int, int]:
        """Calls `offer` with each new episode's ids. Returns the counts of kept and missed.

        An episode stays pending until its offer has returned, so an error loses none.
        """
        if (storage := buffer._core.if_built()) is None:
            return 0, 0
        store, lineage = storage.store, buffer._core.lineage
        is_known = any(stretch.token in self._bookmarks for stretch in lineage)
        found, expected = [], 0
        for stretch, following in zip(lineage, (*lineage[1:], None), strict=True):
            mark = self._bookmarks.setdefault(stretch.token, Bookmark(*stretch[1:]))
            last_ids, completed = _advance(mark, store, following)
            found += [(id, mark) for id in last_ids]
            expected += max(completed - mark.completed, 0)
            mark.completed = max(mark.completed, completed)

        # Before a first call nothing can have been missed, nor where nothing was ever evicted.
        missed = max(expected - len(found), 0) if is_known and store.oldest_id() else 0
        newest, kept = mark, 0
        newest.completed -= len(found) + missed  # after an error, these are expected again
        for last_id, mark in found:
            try:
                kept += offer(_steps_of(store, last_id, must_be_whole=True))
            except NotStored:  # a writer has evicted its start meanwhile
                missed += 1
                newest.completed -= 1
            mark.pending.discard(last_id)
            newest.completed += 1
        newest.completed += missed
        return kept, missed


def _advance(
    mark: Bookmark, store: _kernel.Store, following: Stretch | None
) -> tuple[list[int], int]:
    """Makes a stretch's new ends pending.

    Returns the last ids of its whole episodes that are pending, and the count of completed
    episodes at its end.
    """
    end = following.first_id if following else arguments.MAX_COUNT
    oldest = store.oldest_id()
    for first in [id for id in mark.first_ids if oldest <= id < end]:
        mark.pending.add(int(_steps_of(store, first, must_be_whole=False)[-1]))
        mark.first_ids.remove(first)
    earlier = np.array(sorted(id for id in mark.pending if id < end), INT64)
    whole, unsettled, completed, head = store.episode_ends(earlier, mark.next_id, end)
    if following:  # the buffer that this one was copied from may still end its pending steps
        completed = following.completed
        mark.pending.update(whole.tolist(), unsettled.tolist())
    else:
        mark.pending = {*whole.tolist(), *unsettled.tolist()}
    mark.next_id = max(mark.next_id, min(end, head))
    return whole.tolist(), completed


def _steps_of(store: _kernel.Store, id: int, must_be_whole: bool) -> Array:
    return _kernel.episode_steps(store, np.array([id], INT64), must_be_whole)[0]


def _integers(values: list[Any]) -> list[int]:
    return [arguments.integer("a bookmark", value, -(2**62), 2**62) for value in values]
