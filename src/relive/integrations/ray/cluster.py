"""One process's calls to the actors."""

import pickle
import threading
from typing import Any

import numpy as np
import ray
from ray.exceptions import ActorDiedError, RayTaskError

from relive.errors import warn
from relive.integrations._internal import Array
from relive.integrations.ray.actors import ShardStatus, split_ids


class Cluster:
    def __init__(self, directory: Any, shards: list[Any], capacity: int, sampler: Any) -> None:
        self.directory, self.shards = directory, shards
        self.capacity, self.sampler = capacity, sampler
        self.unused = [0] * len(shards)  # steps drawn to spare, which each shard is yet to hear of
        self.closed = False
        self._statuses = [ShardStatus(0, 0, 0, "")] * len(shards)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        handles = self.directory, self.shards, self.capacity, self.sampler
        return Cluster, handles, {"_statuses": self._statuses}

    def require_open(self) -> None:
        if self.closed:
            raise ValueError("the buffer is closed")

    def destroy(self) -> None:
        self.closed = True
        for actor in (*self.shards, self.directory):
            ray.kill(actor)

    def call_directory(self, method: str, *arguments: Any) -> Any:
        self.require_open()
        return _fetch(getattr(self.directory, method).remote(*arguments))

    def send(self, shard: int, method: str, *arguments: Any) -> Any:
        """Starts a call of a shard's method. `result` waits for it."""
        self.require_open()
        unused, self.unused[shard] = self.unused[shard], 0
        return self.shards[shard].call.remote(method, unused, arguments)

    def result(self, shard: int, pending: Any) -> Any:
        status, result = pickle.loads(_fetch(pending))
        with self._lock:
            before = self._statuses[shard]
            self._statuses[shard] = max(before, status, key=lambda one: one[:2])
        if status.restarts > before.restarts:
            warn(
                f"shard {shard} died, losing at least {max(before.added - status.restored, 0):,} "
                f"steps, and its earlier ids are stale. It came back {status.origin}"
            )
        return result

    def call_shards(self, method: str, *arguments: Any) -> list[Any]:
        pending = [self.send(shard, method, *arguments) for shard in range(len(self.shards))]
        return [self.result(*pair) for pair in enumerate(pending)]

    def require_issued(self, ids: Array) -> None:
        """Checked here, so that no shard applies its part of a call that another refuses."""
        shard, restarts, local = split_ids(ids, len(self.shards))

        def unknown() -> Array:
            latest, added = np.array([status[:2] for status in self._statuses]).T[:, shard]
            too_new = (restarts > latest) | (restarts == latest) & (local >= added)
            return np.asarray(ids[(ids < -1) | too_new])

        if unknown().size:
            self.call_shards("stats")  # another copy may have drawn them since this one last heard
            for id in unknown()[:1]:
                raise ValueError(f"id {id} was never issued by this buffer")


def _fetch(pending: Any) -> Any:
    try:
        return ray.get(pending)
    except RayTaskError as error:
        raise error.cause from None
    except ActorDiedError as error:
        raise ValueError(
            "the buffer is closed, or the process that created it has ended"
        ) from error
