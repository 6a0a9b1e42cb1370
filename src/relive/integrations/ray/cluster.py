"""One process's calls to the actors."""

import os
import pickle
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import ray
from ray.exceptions import (
    ActorDiedError,
    GetTimeoutError,
    RayError,
    RayTaskError,
)

from relive import Schema
from relive._util.casting import Array
from relive._util.system import on_fork
from relive.errors import warn
from relive.integrations.ray import placement
from relive.integrations.ray.messages import Reply, ShardStatus, split_ids

# A shard that is restarting may already hold its memory, and look like one that waits for some.
SECONDS_BETWEEN_CHECKS, CHECKS_FOR_ROOM = 10.0, 3
SECONDS_TO_ANSWER = 1.0


class _Process:
    id = os.getpid()  # asking the system would slow every add


on_fork(after_in_child=lambda: setattr(_Process, "id", os.getpid()))


def new_call_id() -> int:
    return secrets.randbits(96)


class Cluster:
    def __init__(self, directory: Any, shards: list[Any], capacity: int, sampler: Any) -> None:
        self.directory, self.shards = directory, shards
        self.capacity, self.sampler = capacity, sampler
        self.closed = False
        self._process = _Process.id
        self._schema: Schema | None = None
        self._statuses = [ShardStatus(0, 0, 0, "")] * len(shards)
        self._used: list[dict[int, int]] = [{} for _ in shards]  # `note_use`s yet to be sent
        self._abandoned: list[Any] = []  # the calls of updates that nobody waited for
        self._warned: set[str] = set()
        self._lock = threading.RLock()  # a signal handler may call while its thread holds it

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        handles = self.directory, self.shards, self.capacity, self.sampler
        return Cluster, handles, {"_statuses": list(self._statuses), "_warned": set(self._warned)}

    @property
    def is_usable(self) -> bool:
        return not self.closed and self._process == _Process.id

    def require_open(self) -> None:
        if self.closed:
            raise ValueError("the buffer is closed")
        if self._process != _Process.id:
            raise RuntimeError("Ray doesn't survive a fork: pass the buffer to a task or an actor")

    def destroy(self) -> None:
        self.closed = True
        if self._process == _Process.id:
            for shard in self.shards:
                ray.kill(shard)
            with suppress(RayError):  # the file is small, and goes with Ray's logs anyway
                ray.get(self.directory.remove_file.remote(), timeout=SECONDS_TO_ANSWER)
            ray.kill(self.directory)

    def schema(self) -> Schema | None:
        self.require_open()
        if self._schema is None:  # once settled, it stays
            self._schema = self.call_directory("schema")
        return self._schema

    def call_directory(self, method: str, *arguments: Any) -> Any:
        self.require_open()
        with _unwrapped_errors():
            return ray.get(getattr(self.directory, method).remote(*arguments))

    def send(self, shard: int, method: str, *arguments: Any) -> Any:
        """Starts a call of a shard's method. `result` waits for it."""
        self.require_open()
        told = self._used[shard].copy()
        pending = self.shards[shard].call.remote(method, told, arguments)
        with self._lock:
            for draw, _ in told.items() & self._used[shard].copy().items():
                self._used[shard].pop(draw, None)
        return pending

    def wait(self, shard: int, pending: Any) -> Reply | Exception:
        """The shard's reply, or the error that it met. It raises only if neither has come."""
        checks = 0
        while True:
            with _unwrapped_errors(), suppress(GetTimeoutError):
                try:
                    reply: Reply = pickle.loads(ray.get(pending, timeout=SECONDS_BETWEEN_CHECKS))
                except RayTaskError as error:
                    cause: Exception = error.cause
                    return cause
                return reply
            checks = checks + 1 if self._waits_for_memory(shard) else 0
            if checks == CHECKS_FOR_ROOM:
                reason = placement.describe_room(self.call_directory("memory"))
                raise MemoryError(f"shard {shard} is down, and can't be placed: {reason}")

    def open(self, shard: int, reply: Reply | Exception) -> Any:
        """Gives a reply's warnings, and returns its result."""
        if isinstance(reply, Exception):
            raise reply from None
        status = reply.status
        # Each shard has figures of its own, so a warning is known by its words alone.
        by_kind = {re.sub(r"[\d.,]+", "", message): message for message in reply.warnings}
        with self._lock:
            before = self._statuses[shard]
            self._statuses[shard] = max(before, status, key=lambda one: one[:2])
            new = by_kind.keys() - self._warned
            self._warned |= new
        messages = [f"in shard {shard}, {text}" for kind, text in by_kind.items() if kind in new]
        if status.restarts > before.restarts:
            warn(
                f"shard {shard} died, losing at least {max(before.added - status.restored, 0):,} "
                f"steps, and its earlier ids are stale. It came back {status.origin}"
            )
        for message in messages:
            warn(message)
        return reply.result

    def results(self, pending: dict[int, Any]) -> list[Any]:
        """The calls' results. An error is raised only once every shard has replied."""
        replies = {shard: self.wait(shard, call) for shard, call in pending.items()}
        return [self.open(*pair) for pair in replies.items()]

    def call_shards(self, method: str, *arguments: Any) -> list[Any]:
        return self.results(self._send_to_all(method, *arguments))

    def update(self, method: str, ids: Array, values: dict[str, Any]) -> int:
        """Updates every shard. After Ctrl-C, all apply it before any later update, or none does."""
        for shard, pending in list(self._abandoned):
            self.wait(shard, pending)
            with suppress(ValueError):  # another thread has removed it
                self._abandoned.remove((shard, pending))
        call = "update", new_call_id(), method, ids, values
        try:
            return sum(self.call_shards(*call))
        except BaseException as error:
            if not isinstance(error, Exception):  # a shard that has had it will know it by its id
                self._abandoned += self._send_to_all(*call).items()
            raise

    def note_use(self, shard: int, draw: int, steps: int) -> None:
        """The next call tells the shard that only these steps of a draw count as sampled."""
        with self._lock:
            self._used[shard][draw] = steps

    def report_use(self) -> dict[int, Any]:
        """Starts a call to each shard that has yet to hear of a `note_use`."""
        return {shard: self.send(shard, "stats") for shard, due in enumerate(self._used) if due}

    def take_back(self, draw: int) -> None:
        """Undoes a draw without waiting, since a silent shard may be why the draw was given up."""
        for shard in range(len(self.shards)) if self.is_usable else ():
            self.note_use(shard, draw, 0)
            self.send(shard, "take_back", draw)

    def never_issued(self, ids: Array) -> Array:
        """Marks unknown ids here, so that no shard applies a call that another would refuse."""
        shard, restarts, local = split_ids(ids, len(self.shards))

        def unknown() -> Array:
            latest, added = np.array([status[:2] for status in self._statuses]).T[:, shard]
            too_new = (restarts > latest) | (restarts == latest) & (local >= added)
            return np.asarray((ids < -1) | too_new)

        if unknown().any():
            self.call_shards("stats")  # another copy may have drawn them since this one last heard
        return unknown()

    @property
    def has_heard_of_steps(self) -> bool:
        return any(status.added for status in self._statuses)

    def _waits_for_memory(self, shard: int) -> bool:
        """Whether the shard is down, and no node has room for it."""
        is_up, _ = ray.wait([self.shards[shard].ping.remote()], timeout=SECONDS_TO_ANSWER)
        return not is_up and not placement.has_room(1, self.call_directory("memory"))

    def _send_to_all(self, method: str, *arguments: Any) -> dict[int, Any]:
        return {shard: self.send(shard, method, *arguments) for shard in range(len(self.shards))}


@contextmanager
def _unwrapped_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        raise error.cause from None
    except ActorDiedError as error:
        raise ValueError(
            "the buffer is closed, or the process that created it has ended"
        ) from error
