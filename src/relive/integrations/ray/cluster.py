"""One process's calls to the actors."""

import pickle
import threading
from typing import Any

import numpy as np
import ray
from ray.exceptions import ActorDiedError, RayTaskError

from relive.casting import Array
from relive.errors import warn
from relive.integrations.ray.actors import Health, split_ids


class Cluster:
    def __init__(self, directory: Any, shards: list[Any], capacity: int, sampler: Any) -> None:
        self.directory, self.shards = directory, shards
        self.capacity, self.sampler = capacity, sampler
        self.unused = [0] * len(shards)  # steps drawn to spare, which each shard is yet to hear of
        self.closed = False
        self._seen = [Health(0, 0, 0, "")] * len(shards)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        self.require_open()
        handles = self.directory, self.shards, self.capacity, self.sampler
        return Cluster, handles, {"_seen": self._seen}

    def require_open(self) -> None:
        if self.closed:
            raise ValueError("the buffer is closed")

    def destroy(self) -> None:
        self.closed = True
        for actor in (*self.shards, self.directory):
            ray.kill(actor)

    def ask_directory(self, method: str, *arguments: Any) -> Any:
        self.require_open()
        return _fetch(getattr(self.directory, method).remote(*arguments))

    def send(self, shard: int, method: str, *arguments: Any) -> Any:
        """Starts a call of a shard's method. `answer` waits for it."""
        self.require_open()
        unused, self.unused[shard] = self.unused[shard], 0
        return self.shards[shard].call.remote(method, unused, arguments)

    def answer(self, shard: int, pending: Any) -> Any:
        health, result = pickle.loads(_fetch(pending))
        with self._lock:
            before = self._seen[shard]
            self._seen[shard] = max(before, health, key=lambda one: one[:2])
        if health.restarts > before.restarts:
            warn(
                f"shard {shard} died, losing at least {max(before.added - health.restored, 0):,} "
                f"steps, and its earlier ids are stale. It came back {health.origin}"
            )
        return result

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        pending = [self.send(shard, method, *arguments) for shard in range(len(self.shards))]
        return [self.answer(*pair) for pair in enumerate(pending)]

    def require_issued(self, ids: Array) -> None:
        """Checked here, so that no shard applies its part of a call that another refuses."""
        shard, restarts, local = split_ids(ids, len(self.shards))

        def unknown() -> Array:
            latest, added = np.array([health[:2] for health in self._seen]).T[:, shard]
            too_new = (restarts > latest) | (restarts == latest) & (local >= added)
            return np.asarray(ids[(ids < -1) | too_new])

        if unknown().size:
            self.ask_all("stats")  # another copy may have drawn them since this one last heard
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
