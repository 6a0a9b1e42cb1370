"""Finds the episodes that have ended in a buffer since it was last looked at."""

import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from relive._util import arguments
from relive._util.casting import INT64
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotStored

REMEMBERED_LINEAGES = 256


@dataclass
class Bookmark:
    next_id: int
    open_ids: list[int]  # where episodes may yet end
    waiting: deque[int]  # the first ids of those that are found, and not yet offered
    instance: str | None = None  # of the buffer that it was last used with

    def before(self, end: int) -> "Bookmark":
        """For a buffer that shares only the steps before `end`."""
        open_ids, waiting = (
            [id for id in ids if id < end] for ids in (self.open_ids, self.waiting)
        )
        return Bookmark(min(self.next_id, end), open_ids, deque(waiting))


class Collector:
    """A buffer that it reads is given a lineage, by which it knows that buffer's checkpoints."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self._of_buffer: WeakKeyDictionary[Buffer, Bookmark] = WeakKeyDictionary()
        self._of_lineage = {
            lineage: Bookmark(
                _ids([next_id])[0], _ids(open_ids), deque(_ids(waiting)), *map(str, rest[:1])
            )
            for lineage, (next_id, open_ids, waiting, *rest) in saved.items()
        }

    def offer_new(self, buffer: Buffer, offer: Callable[[Batch], bool]) -> int:
        """In the order of their ends. An error skips its episode, and Ctrl-C leaves it."""
        if (storage := buffer._core.if_built()) is None:
            return 0
        mark, kept = self._of_buffer.get(buffer) or self._new_bookmark(buffer), 0
        was_open = np.array(sorted(mark.open_ids), INT64)
        found, open_ids, next_id = storage.store.ended_episodes(was_open, mark.next_id)
        mark.waiting.extend(found.tolist())
        mark.open_ids, mark.next_id = open_ids.tolist(), next_id
        while mark.waiting:
            try:
                episode = _episode_at(buffer, mark.waiting[0])
                kept += episode is not None and offer(episode)
            except Exception:
                mark.waiting.popleft()
                raise
            mark.waiting.popleft()
        return kept

    def to_document(self) -> dict[str, Any]:
        marks = self._of_lineage.items()
        return {
            name: [mark.next_id, mark.open_ids, list(mark.waiting), mark.instance]
            for name, mark in marks
        }

    def _new_bookmark(self, buffer: Buffer) -> Bookmark:
        core = buffer._core
        core.lineage = core.lineage or secrets.token_hex(8)
        known = self._of_lineage.pop(core.lineage, Bookmark(0, [], deque()))
        core.instance = core.instance or secrets.token_hex(8)
        if core.loaded_at is None or known.instance == core.instance:
            mark = known.before(known.next_id)
        else:
            mark = known.before(core.loaded_at)
        mark.instance = core.instance
        self._of_buffer[buffer] = self._of_lineage[core.lineage] = mark
        for oldest in list(self._of_lineage)[:-REMEMBERED_LINEAGES]:
            del self._of_lineage[oldest]
        return mark


def _episode_at(buffer: Buffer, first: int) -> Batch | None:
    try:
        return buffer.get_episode(first)
    except NotStored:  # a writer has evicted its start meanwhile
        return None


def _ids(values: list[Any]) -> list[int]:
    return [arguments.integer("an id", value, 0, 2**62) for value in values]
