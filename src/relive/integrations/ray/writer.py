"""Collects steps, and sends them to the shards in chunks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import ray

from relive import Buffer, Prioritized, Schema, Uniform
from relive.integrations._internal import STEP_KEYS, arguments, leaves, to_array, to_ids
from relive.integrations.ray.actors import Chunk
from relive.integrations.ray.cluster import Cluster

CHUNK_ROWS, CHUNK_BYTES, WAIT_PER_SHARD = 4096, 1 << 20, 0.25


class RemoteWriting:
    """Steps wait in a small local buffer, which checks them as the shard's would."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._lock, self._closed = cluster, threading.RLock(), False
        self._writer_id, self._chunks_sent = -1, 0
        self._unsent: list[tuple[int, Chunk]] = []
        self._in_flight: dict[int, Any] = {}
        self._ends: dict[int, list[int | None]] = {}
        self._rows, self._rows_per_chunk, self._deadline = 0, CHUNK_ROWS, 0.0
        self._new_staging_buffer(None, CHUNK_ROWS)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """As `Buffer.add`, except that the step is sent later and has no id yet."""
        step = obs, action, reward, next_obs, terminated, truncated
        self._stage(
            lambda staging: staging.add(*step, stream=stream, priority=priority, **extras),
            1,
            stream,
            priority,
        )

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """As `Buffer.add_batch`, except that the steps are sent later and have no ids yet."""
        step, count = (obs, action, reward, next_obs, terminated, truncated), _count(terminated)
        self._stage(
            lambda staging: staging.add_batch(*step, streams=streams, priority=priority, **extras),
            count,
            np.arange(count) if streams is None else streams,
            priority,
        )

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """As `Buffer.extend`, except that the steps are sent later and have no ids yet."""
        step = obs, action, reward, next_obs, terminated, truncated
        self._stage(
            lambda staging: staging.extend(*step, stream=stream, priority=priority, **extras),
            _count(terminated),
            stream,
            priority,
        )

    def end_episode(self, stream: int | None = None) -> None:
        """As `Buffer.end_episode`. It travels with the steps."""
        with self._lock:
            self._require_open()
            self._staging.end_episode(stream)
            if self._writer_id >= 0:
                number = None if stream is None else arguments.integer("stream", stream, least=0)
                self._ends.setdefault(self._rows, []).append(number)

    def flush(self) -> None:
        """Returns once the shards hold all that was added here, or raises what one of them did."""
        with self._lock:
            self._require_open()
            if self._rows or self._ends:
                self._send()
            self._wait()

    def _finish(self) -> None:
        with self._lock:
            if not (self._closed or self._cluster.closed):
                try:
                    self._wait()
                finally:
                    self._send(is_last=True)
                    self._closed = True
                self._wait()

    def __del__(self) -> None:
        """A task that returns without a flush loses nothing. Nobody could be told of an error."""
        is_open = getattr(self, "_writer_id", -1) >= 0 and not (
            self._closed or self._cluster.closed
        )
        if is_open and ray.is_initialized():
            self._dispatch()
            self._in_flight.clear()
            self._send(is_last=True)

    def _require_open(self) -> None:
        self._cluster.require_open()
        if self._closed:
            raise ValueError(f"this {type(self).__name__} is closed")

    def _new_staging_buffer(self, schema: Schema | None, rows: int) -> None:
        alpha = getattr(self._cluster.sampler, "alpha", None)
        # With eps = 0, it gives back the size of each error that it is given.
        sampler = Uniform() if alpha is None else Prioritized(alpha, eps=0)
        # There is room to spare for the steps of an add that Ctrl-C cut short, which aren't sent.
        self._staging = Buffer(2 * rows, sampler=sampler, schema=schema, check_continuity=False)
        self._ids, self._streams = np.empty((2, rows), np.int64)
        self._has_priority = np.empty(rows, bool)

    def _stage(self, add: Callable[[Buffer], Any], count: int, streams: Any, priority: Any) -> None:
        with self._lock:
            self._require_open()
            # Sending comes first, so that an earlier chunk's error refuses this call whole.
            is_full = self._rows + count > self._rows_per_chunk
            if self._rows and (is_full or time.monotonic() > self._deadline):
                self._send()
            if self._writer_id < 0 and count:
                self._register(add)
            if count > len(self._ids):
                self._new_staging_buffer(self._staging.schema, count)
            if not self._rows:
                # So a slow writer makes a few calls a second, however many shards there are.
                self._deadline = time.monotonic() + WAIT_PER_SHARD * len(self._cluster.shards)
            rows = slice(self._rows, self._rows + count)
            self._ids[rows] = add(self._staging)
            self._streams[rows] = streams if type(streams) is int else to_ids(streams).ravel()
            self._has_priority[rows] = priority is not None
            self._rows += count

    def _register(self, add: Callable[[Buffer], Any]) -> None:
        """Agrees on the schema, which a trial of the first add proposes if there is none yet."""
        self._new_staging_buffer(self._cluster.call_directory("schema"), 1)
        add(self._staging)
        self._writer_id, schema = self._cluster.call_directory(
            "register_writer", self._staging.schema
        )
        step_bytes = sum(field.nbytes for field in leaves(schema.fields))
        for_each_shard = min(CHUNK_BYTES // step_bytes + 1, CHUNK_ROWS)
        self._rows_per_chunk = for_each_shard * len(self._cluster.shards)
        self._new_staging_buffer(schema, self._rows_per_chunk)

    def _dispatch(self) -> None:
        """After Ctrl-C it may send a chunk again, which the shard will know by its number."""
        while self._unsent:
            shard, chunk = self._unsent[0]
            self._in_flight[shard] = self._cluster.send(shard, "receive", chunk)
            del self._unsent[0]

    def _wait(self) -> None:
        self._dispatch()
        while self._in_flight:
            self._cluster.result(*self._in_flight.popitem())

    def _send(self, is_last: bool = False) -> None:
        """A shard has one chunk from here at a time, so a slow one slows its writers down."""
        self._wait()
        staging, shards = self._staging, len(self._cluster.shards)
        if staging.schema is None or self._writer_id < 0:
            return
        ids, streams = self._ids[: self._rows], self._streams[: self._rows]
        priorities, given = np.full(self._rows, np.nan), self._has_priority[: self._rows]
        if given.any():
            priorities[given] = staging.priorities(ids[given])
        chunks = []
        for shard in range(shards):
            rows = np.flatnonzero((streams + self._writer_id) % shards == shard)
            ends: dict[int, list[int | None]] = {}
            for row, ended in self._ends.items():
                own = [s for s in ended if s is None or (s + self._writer_id) % shards == shard]
                if own:
                    ends.setdefault(int(rows.searchsorted(row)), []).extend(own)
            if len(rows) or ends or is_last:
                batch = staging.get(ids[rows])
                columns = {key: batch[key] for key in (*STEP_KEYS, *staging.schema.extras)}
                contents = columns, streams[rows], priorities[rows], ends
                chunks.append(
                    (shard, Chunk(self._writer_id, self._chunks_sent, *contents, is_last))
                )
        self._unsent, self._chunks_sent, self._rows, self._ends = (
            chunks,
            self._chunks_sent + 1,
            0,
            {},
        )
        staging.clear()
        self._dispatch()


class RemoteWriter(RemoteWriting):
    """Writes to a `RemoteBuffer` on stream numbers of its own. It is a context manager."""

    def close(self) -> None:
        """Flushes, and ends this writer's open episodes."""
        self._finish()

    def __enter__(self) -> RemoteWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a writer can't be sent elsewhere: send the buffer, and take one there")


def _count(terminated: Any) -> int:
    shape = to_array("terminated", terminated).shape
    return shape[0] if shape else 1  # the staging buffer refuses a scalar, and says why
