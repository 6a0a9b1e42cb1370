"""The thread that sends the chunks of writers that have gone idle."""

import threading
import time
import weakref
from typing import Protocol

from relive._util.system import on_fork
from relive.integrations.ray.cluster import Cluster

SECONDS_BETWEEN_ROUNDS = 0.1


class Timed(Protocol):
    def send_if_due(self) -> None: ...
    def flush_if_writing_to(self, cluster: Cluster) -> None: ...


class Timer:
    """Visits this process's writers for as long as it has any. It keeps none of them alive."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._writers: weakref.WeakSet[Timed] = weakref.WeakSet()
        self._is_running = False

    def watch(self, writer: Timed) -> None:
        with self._lock:
            self._writers.add(writer)
            if not self._is_running:
                threading.Thread(target=self._run, name="relive chunks", daemon=True).start()
                self._is_running = True

    def forget(self, writer: Timed) -> None:
        with self._lock:
            self._writers.discard(writer)

    def writers(self) -> list[Timed]:
        with self._lock:
            return list(self._writers)

    def _run(self) -> None:
        while self._make_a_round():
            time.sleep(SECONDS_BETWEEN_ROUNDS)

    def _make_a_round(self) -> bool:
        with self._lock:
            writers = list(self._writers)
            self._is_running = bool(writers)
        for writer in writers:
            writer.send_if_due()
        return bool(writers)


timer = Timer()
on_fork(after_in_child=lambda: Timer.__init__(timer))  # the child has no thread, and can't use Ray
