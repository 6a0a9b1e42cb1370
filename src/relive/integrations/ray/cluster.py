"""One process's calls to the actors."""

import pickle
import threading
from typing import Any

import ray
from ray.exceptions import RayTaskError

from relive.errors import warn
from relive.integrations.ray.actors import Health


class Cluster:
    def __init__(self, directory: Any, shards: list[Any], capacity: int, sampler: Any) -> None:
        self.directory, self.shards, self.capacity, self.sampler = (
            directory,
            shards,
            capacity,
            sampler,
        )
        self.unused = [0] * len(shards)  # steps drawn to spare, which each shard is yet to hear of
        self.closed = False
        self._seen = [Health(0, 0, 0, None)] * len(shards)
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
        return ray.get(getattr(self.directory, method).remote(*arguments))

    def send(self, shard: int, method: str, *arguments: Any) -> Any:
        """Starts a call of a shard's method. `answer` waits for it."""
        self.require_open()
        unused, self.unused[shard] = self.unused[shard], 0
        return self.shards[shard].call.remote(method, unused, arguments)

    def answer(self, shard: int, pending: Any) -> Any:
        try:
            health, result = pickle.loads(ray.get(pending))
        except RayTaskError as error:
            raise error.cause from None
        with self._lock:
            before = self._seen[shard]
            self._seen[shard] = max(before, health, key=lambda one: one[:2])
        if health.restarts > before.restarts:
            origin = (
                f"from {health.checkpoint}" if health.checkpoint else "empty, for want of a save"
            )
            warn(
                f"shard {shard} died, and came back {origin}. What it had been given since is "
                f"lost: at least {max(before.added - health.restored, 0):,} steps. Its earlier ids "
                "are stale"
            )
        return result

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        pending = [self.send(shard, method, *arguments) for shard in range(len(self.shards))]
        return [self.answer(*pair) for pair in enumerate(pending)]
