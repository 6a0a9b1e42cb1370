"""What a shard knows of past calls, since Ray may run a call twice, or after a later one."""

import json
from bisect import bisect_right
from collections import OrderedDict
from pathlib import Path
from typing import Any

from relive import CheckpointError, Stats
from relive._util import arguments
from relive._util.system import sync_file

# A retry comes within seconds, and Ray serves no more than a few thousand calls in each.
RECENT_CALLS = 16_384


class Recent(OrderedDict[int, Any]):
    """A value for each of the latest calls."""

    def note(self, call: int, value: Any) -> None:
        self[call] = value
        self.move_to_end(call)
        if len(self) > RECENT_CALLS:
            self.popitem(last=False)


class Ledger:
    """The chunks that a shard has added, and the counters that its buffer can't keep."""

    def __init__(self, key: str, stats: Stats) -> None:
        self._key = key
        self.sampled = stats.sampled  # the buffer's own count includes rows that nobody used
        self.stale = 0  # entries of updates whose ids are from before a restart
        self._draws = Recent()
        self._last_chunks: dict[int, int] = {}  # of the writers that are open
        # Where runs of closed writers' ids start and end, so that those cost no memory each.
        self._closed: list[int] = []

    def count_draw(self, draw: int, steps: int) -> None:
        """Counts a draw's steps as sampled, in place of any earlier count of the same draw."""
        self.sampled += steps - self._draws.get(draw, 0)
        self._draws.note(draw, steps)

    def correct_draw(self, draw: int, steps: int) -> None:
        if draw in self._draws:  # one from before a restart isn't in the count
            self.count_draw(draw, steps)

    def admit(self, writer_id: int, number: int, is_last: bool) -> bool:
        """Notes a chunk, and returns whether it is new."""
        at = bisect_right(self._closed, writer_id)
        if at % 2 or number <= self._last_chunks.get(writer_id, -1):
            return False
        self._last_chunks[writer_id] = number
        if is_last:
            del self._last_chunks[writer_id]
            near = slice(max(at - 1, 0), at + 1)
            self._closed[near] = sorted({*self._closed[near]} ^ {writer_id, writer_id + 1})
        return True

    def save(self, path: Path) -> None:
        counters = {"sampled": self.sampled, "stale": self.stale}
        writers = {"open": list(self._last_chunks.items()), "closed": self._closed}
        with path.open("w") as file:
            json.dump({"buffer": self._key, **counters, **writers}, file)
            file.flush()
            sync_file(file.fileno())

    def load(self, path: Path) -> None:
        if not path.exists():  # the first saves had none, and the shard's own counters then serve
            return
        try:
            saved = json.loads(path.read_bytes())
            self.sampled = arguments.integer("sampled", saved["sampled"], least=0)
            self.stale = arguments.integer("stale", saved["stale"], least=0)
            if saved["buffer"] == self._key:  # another buffer numbers its writers afresh
                self._last_chunks, self._closed = dict(saved["open"]), list(saved["closed"])
        except (ValueError, TypeError, KeyError) as error:
            raise CheckpointError(f"{path}: the file is damaged ({error!r})") from None
