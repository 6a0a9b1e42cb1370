"""Finds the episodes that have ended in a buffer since it was last looked at."""

import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from relive._util.casting import INT64, Array
from relive._util.nests import leaves
from relive._util.transfer import download_nest
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotStored
from relive.ragged import Ragged

# A loaded buffer is a new object. It is known again by so many steps before the bookmark.
RECOGNIZED_BY = 64


@dataclass
class Bookmark:
    next_id: int = 0
    open_ids: Array = field(
        default_factory=lambda: np.empty(0, INT64)
    )  # where episodes may yet end
    waiting: deque[int] = field(
        default_factory=deque
    )  # first ids that are found, and not yet taken


class Collector:
    def __init__(self, saved: list[dict[str, Any]]) -> None:
        self._bookmarks: WeakKeyDictionary[Buffer, Bookmark] = WeakKeyDictionary()
        self._saved = [
            {key: list(map(int, entry[key])) for key in ("open_ids", "waiting", "checksums")}
            | {"next_id": int(entry["next_id"])}
            for entry in saved
        ]

    def new_episodes(self, buffer: Buffer) -> Iterator[Batch]:
        """Each comes once, also if the caller stops at one, and in the order of their ends."""
        if (storage := buffer._lazy.if_built()) is None:
            return
        if buffer not in self._bookmarks:
            self._bookmarks[buffer] = self._recognize(buffer)
        mark = self._bookmarks[buffer]
        found, open_ids, next_id = storage.ended_episodes(np.sort(mark.open_ids), mark.next_id)
        mark.waiting.extend(found.tolist())
        mark.open_ids, mark.next_id = open_ids, next_id
        while mark.waiting:
            first, episode = mark.waiting.popleft(), None
            with suppress(NotStored):  # a writer has evicted its start meanwhile
                episode = buffer.get_episode(first)
            if episode is not None:
                yield episode

    def to_document(self) -> list[dict[str, Any]]:
        return self._saved + [
            {
                "next_id": mark.next_id,
                "open_ids": mark.open_ids.tolist(),
                "waiting": list(mark.waiting),
                "checksums": checksums,
            }
            for buffer, mark in self._bookmarks.items()
            if not buffer._lazy.closed and (checksums := _checksums(buffer, mark.next_id))
        ]

    def _recognize(self, buffer: Buffer) -> Bookmark:
        for entry in self._saved:
            saved: Any = entry
            found = _checksums(buffer, saved["next_id"])
            if found and all(a == b for a, b in zip(found, saved["checksums"], strict=False)):
                self._saved.remove(entry)
                open_ids = np.array(saved["open_ids"], INT64)
                return Bookmark(saved["next_id"], open_ids, deque(saved["waiting"]))
        return Bookmark()


def _checksums(buffer: Buffer, end: int) -> list[int]:
    """Of the steps before `end`, newest first, as far back as they are stored."""
    checksums = []
    with suppress(NotStored):
        for id in range(end - 1, max(end - 1 - RECOGNIZED_BY, -1), -1):
            step = buffer.get(id, fields=("action", "next_obs"))
            values = leaves(download_nest((step.action, step.next_obs)))
            checksums.append(zlib.crc32(b"".join(map(_bytes_of, values))))
    return checksums


def _bytes_of(leaf: Any) -> bytes:
    array = np.asarray(leaf.values if isinstance(leaf, Ragged) else leaf)
    return ascii(array.tolist()).encode() if array.dtype == object else array.tobytes()
