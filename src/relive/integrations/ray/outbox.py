"""A writer's chunks, from the first step until the shards have them.

Ctrl-C, or a signal handler that flushes, may come between any two lines. So each change is a
single statement, nothing is forgotten before its reply is in, and all else may be done twice.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relive import Buffer
from relive._util.casting import Array
from relive.integrations._internal import steps_as_added
from relive.integrations.ray.cluster import Cluster
from relive.integrations.ray.messages import Chunk

CLOSED = -1  # the number of the draft after the last

# The steps of one add, which wait in the staging buffer: their number, ids and streams, and
# whether they came with a priority. A plain tuple, since there is one for every add.
Rows: TypeAlias = tuple[int, int | Array, int | Array, bool]


class End(NamedTuple):
    stream: int | None


@dataclass
class Draft:
    """What will be one chunk for each shard."""

    number: int
    entries: list[Rows | End] = field(default_factory=list)
    is_last: bool = False
    chunks: dict[int, Chunk] | None = None  # once it is sealed, those that await a reply


class Outbox:
    def __init__(self, cluster: Cluster, writer_id: int, staging: Buffer) -> None:
        self._cluster, self._writer_id, self.staging = cluster, writer_id, staging
        self.drafts = [Draft(0)]  # all but the last are sealed
        self.deadline, self.room = 0.0, 0  # for the last, in seconds and in steps
        self._in_flight: dict[int, tuple[int, Any]] = {}  # a shard's latest chunk, and the call

    def send(self) -> None:
        """A shard has one chunk from here at a time, so a slow one slows its writers down."""
        self.wait()
        self.send_at_once()

    def send_at_once(self) -> None:
        """Waits for no earlier chunk. The next add will, so no queue can grow."""
        self.room = 0  # the next add begins a chunk, with a deadline of its own
        if (draft := self.drafts[-1]).entries:
            self.drafts.append(Draft(draft.number + 1))
        self.dispatch()

    def send_last(self) -> None:
        """Sends the rest without waiting, and then a chunk that cuts the open episodes."""
        if (number := self.drafts[-1].number) != CLOSED:
            self.drafts += Draft(number + 1, is_last=True), Draft(CLOSED)
        self.dispatch()

    def dispatch(self) -> None:
        """Sends the sealed drafts, whose steps the staging buffer need not keep after that."""
        waiting: dict[int, list[Chunk]] = {}
        for draft in self.drafts[:-1]:
            if draft.chunks is None:
                draft.chunks = self._split(draft)
            for shard, chunk in list(draft.chunks.items()):
                waiting.setdefault(shard, []).append(chunk)
        for shard, chunks in waiting.items():
            if self._in_flight.get(shard, (-1,))[0] < (number := chunks[-1].number):
                self._in_flight[shard] = number, self._cluster.send(shard, "receive", chunks)

    def wait(self) -> None:
        """Returns once the shards hold the sealed drafts, or raises what one of them did."""
        if len(self.drafts) == 1:
            return
        self.dispatch()
        for shard, (number, pending) in list(self._in_flight.items()):
            try:
                reply = self._cluster.wait(shard, pending)
            except Exception:
                self._in_flight.pop(shard, None)  # Ray has given up, so it must be sent again
                raise
            for draft in self.drafts[:-1]:
                if draft.chunks and draft.number <= number:
                    draft.chunks.pop(shard, None)
            self._in_flight.pop(shard, None)
            self._cluster.open(shard, reply)
        del self.drafts[:-1]

    def _split(self, draft: Draft) -> dict[int, Chunk]:
        staging, shards = self.staging, len(self._cluster.shards)
        assert staging.schema is not None
        ids, streams, priorities, all_ends = self._gather(draft)
        chunks, homes = {}, (streams + self._writer_id) % shards
        for shard in range(shards):
            rows = np.flatnonzero(homes == shard)
            ends: dict[int, list[int | None]] = {}
            for row, stream in all_ends:
                if stream is None or (stream + self._writer_id) % shards == shard:
                    ends.setdefault(int(rows.searchsorted(row)), []).append(stream)
            if len(rows) or ends or draft.is_last:
                columns, row_ends = steps_as_added(staging, ids[rows])
                contents = staging.schema, columns, streams[rows], priorities[rows], ends
                chunks[shard] = Chunk(
                    self._writer_id, draft.number, *contents, draft.is_last, row_ends
                )
        return chunks

    def _gather(self, draft: Draft) -> tuple[Array, Array, Array, list[tuple[int, int | None]]]:
        """Each row's id, stream and priority, and each end with the row that it precedes."""
        adds: list[Rows] = []
        size, ends = 0, []
        for entry in draft.entries:
            if isinstance(entry, End):
                ends.append((size, entry.stream))
            else:
                adds.append(entry)
                size += entry[0]
        sizes, ids, streams, has_priority = zip(*adds, strict=True) if adds else [()] * 4
        all_ids, priorities = _join(ids, sizes), np.full(size, np.nan)
        if any(has_priority):
            given = np.repeat(has_priority, sizes)
            priorities[given] = self.staging.priorities(all_ids[given])
        return all_ids, _join(streams, sizes), priorities, ends


def _join(parts: tuple[Any, ...], sizes: tuple[int, ...]) -> Array:
    """Each part is an array of its size, or one number that serves all its rows."""
    if set(map(type, parts)) <= {int}:
        return np.array(parts, np.int64).repeat(np.array(sizes, np.int64))
    pairs = zip(parts, sizes, strict=True)
    return np.concatenate([np.full(n, part) if type(part) is int else part for part, n in pairs])
