"""Collects steps, and sends them to the shards in chunks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import ray

from relive import Buffer, Prioritized, Schema, Uniform
from relive._util import arguments
from relive._util.casting import Array, to_array, to_ids
from relive._util.closing import Closing
from relive._util.nests import leaves
from relive.integrations.ray.cluster import Cluster
from relive.integrations.ray.outbox import End, Outbox
from relive.integrations.ray.timer import timer
from relive.writer import Method, NoFastPath, Writing

CHUNK_ROWS, CHUNK_BYTES, WAIT_PER_SHARD = 4096, 1 << 20, 0.25
MAX_STAGED_BYTES = 4 * CHUNK_BYTES  # for each shard, where rows vary in size


class Sender:
    """Keeps one writer's steps in a small local buffer, which checks them as a shard's would."""

    fast_path = NoFastPath()

    def __init__(self, cluster: Cluster, owner: str) -> None:
        self._owner = owner  # the name of the user's object, for errors
        self._cluster, self._lock, self._closed = cluster, threading.RLock(), False
        self._outbox: Outbox | None = None  # from the first step on
        self._rows_per_chunk, self._has_items = CHUNK_ROWS, False

    def write(
        self,
        method: Method,
        values: tuple[Any, ...],
        extras: Any,
        streams: Any,
        priority: Any,
        ends: Array | None = None,
    ) -> None:
        def add(staging: Buffer) -> Any:
            if ends is not None:
                return staging._writer.write(method, values, extras, streams, priority, ends)
            if method == "add_batch":
                return staging.add_batch(*values, streams=streams, priority=priority, **extras)
            return getattr(staging, method)(*values, stream=streams, priority=priority, **extras)

        self._stage(add, 1 if method == "add" else _count(values[4]), streams, priority)

    def end_episode(self, stream: int | None) -> None:
        """The end travels with the steps."""
        with self._lock:
            self.require_open()
            (self._outbox.staging if self._outbox else Buffer(1)).end_episode(stream)
            if self._outbox:
                end = End(None if stream is None else arguments.integer("stream", stream, least=0))
                self._outbox.drafts[-1].entries.append(end)

    def flush(self) -> None:
        self.require_open()  # before the lock, which a fork may have copied as held
        with self._lock:
            if self._outbox:
                self._outbox.send()
                self._outbox.wait()

    def send_if_due(self) -> None:
        """For the timer. If the writer is busy, it will see to the deadline itself."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            outbox = self._outbox
            is_due = outbox and outbox.drafts[-1].entries and time.monotonic() > outbox.deadline
            if outbox and is_due and self._cluster.is_usable and ray.is_initialized():
                with suppress(Exception):  # the writer's next call sends it again, and raises
                    outbox.send_at_once()
        finally:
            self._lock.release()

    def flush_if_writing_to(self, cluster: Cluster) -> None:
        with self._lock:
            is_open = self._cluster.is_usable and not self._closed
            if is_open and self._cluster.directory == cluster.directory:
                self.flush()

    def close(self) -> None:
        """After Ctrl-C the steps are on their way, and a second call waits for them."""
        if not self._cluster.is_usable:
            return
        with self._lock:
            self._send_last()
            timer.forget(self)
            try:
                if self._outbox:
                    self._outbox.wait()
            except Exception:
                self._outbox = None  # only the first close tells of it
                raise

    def _send_last(self) -> None:
        self._closed = True
        if self._outbox:
            self._outbox.send_last()

    def __del__(self) -> None:
        """A task that returns without a flush loses nothing. Nobody could be told of an error."""
        if hasattr(self, "_outbox") and self._cluster.is_usable and ray.is_initialized():
            self._send_last()
            self._cluster.report_use()

    def require_open(self) -> None:
        self._cluster.require_open()
        if self._closed:
            raise ValueError(f"this {self._owner} is closed")

    def _new_staging_buffer(self, schema: Schema | None, rows: int) -> Buffer:
        alpha = getattr(self._cluster.sampler, "alpha", None)
        # With eps = 0, it gives back the size of each error that it is given.
        sampler = Uniform() if alpha is None else Prioritized(alpha, eps=0)
        ragged = () if schema else self._cluster.call_directory("published")[1][0]["ragged"]
        # The shards look the steps over, since only they see each stream's in order.
        return Buffer(
            rows,
            sampler=sampler,
            schema=schema,
            ragged=ragged,
            check_continuity=False,
            check_collection=False,
        )

    def _stage(self, add: Callable[[Buffer], Any], count: int, streams: Any, priority: Any) -> None:
        with self._lock:
            self.require_open()
            if not count:
                add(self._outbox.staging if self._outbox else self._new_staging_buffer(None, 1))
                return
            outbox = self._outbox or self._register(add)
            is_heavy = self._has_items and outbox.staging.nbytes > MAX_STAGED_BYTES * len(
                self._cluster.shards
            )
            if count > outbox.room or is_heavy or time.monotonic() > outbox.deadline:
                self._make_room(outbox, count)
            outbox.room -= count  # first, since an add that is cut short may have taken it
            ids = add(outbox.staging)
            if streams is None:
                streams = np.arange(count)
            elif type(streams) is not int:
                # A copy, since the caller may reuse its array.
                numbers = to_ids(streams).flatten()
                streams = numbers if len(numbers) == count else int(numbers[0])
            # The steps of an add that Ctrl-C stops before this line are never sent.
            outbox.drafts[-1].entries.append((count, ids, streams, priority is not None))

    def _make_room(self, outbox: Outbox, count: int) -> None:
        """Begins a chunk before an add, so that an earlier chunk's error refuses the whole add."""
        outbox.send()
        if outbox.staging.capacity == (rows := max(count, self._rows_per_chunk)):
            outbox.staging.clear()
        else:
            outbox.staging = self._new_staging_buffer(outbox.staging.schema, rows)
        # So a slow writer makes a few calls a second, however many shards there are.
        outbox.deadline = time.monotonic() + WAIT_PER_SHARD * len(self._cluster.shards)
        outbox.room = rows

    def _register(self, add: Callable[[Buffer], Any]) -> Outbox:
        """Agrees on the schema, which a trial of the first add proposes if there is none yet."""
        add(trial := self._new_staging_buffer(self._cluster.schema(), 1))
        writer_id, schema = self._cluster.call_directory("register_writer", trial.schema)
        step_bytes = sum(field.nbytes for field in leaves(schema.fields))
        self._has_items = any(field.ragged for field in leaves(schema.fields))
        for_each_shard = min(CHUNK_BYTES // step_bytes + 1, CHUNK_ROWS)
        self._rows_per_chunk = for_each_shard * len(self._cluster.shards)
        staging = self._new_staging_buffer(schema, self._rows_per_chunk)
        timer.watch(self)
        self._outbox = Outbox(self._cluster, writer_id, staging)
        return self._outbox


def flush_writers_of(cluster: Cluster) -> None:
    """Flushes every writer and copy of one buffer in this process."""
    for sender in timer.writers():
        sender.flush_if_writing_to(cluster)


class RemoteWriting(Writing[None, None], Closing):
    """The add methods on Ray, where steps are sent later and so have no ids yet."""

    _writer: Sender

    def flush(self) -> None:
        """Returns once the shards hold all that was added here, or raises what one of them did."""
        self._writer.flush()


class RemoteWriter(RemoteWriting):
    """Writes to a `RemoteBuffer` on stream numbers of its own. It is a context manager."""

    def __init__(self, cluster: Cluster) -> None:
        self._writer = Sender(cluster, "RemoteWriter")

    def close(self) -> None:
        """Flushes, and cuts this writer's open episodes, as `Writer.close` does."""
        self._writer.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a writer can't be sent elsewhere: send the buffer, and take one there")


def _count(terminated: Any) -> int:
    shape = to_array("terminated", terminated).shape
    return shape[0] if shape else 1  # the staging buffer refuses a scalar, and says why
