"""The waiting that a rate limit causes."""

import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from relive.errors import RateLimited

T = TypeVar("T")

MIN_SLEEP, MAX_SLEEP = 50e-6, 2e-3  # seconds


class Limit(Protocol):
    @property
    def timeout(self) -> float | None: ...


class Cancelled(Exception):
    """Nobody wants the result of the call that was waiting any more."""


class _Consumer(threading.local):
    """In a prefetching thread, the state of whoever takes its batches."""

    closed: threading.Event | None = None
    waiting: threading.Event | None = None  # time counts toward the timeout only while this is set


consumer = _Consumer()


def wait_for_rate_limit(limit: Limit | None, call: Callable[[], T]) -> T:
    """Repeats `call` while it is rate-limited. No lock is held in between, and Ctrl-C works."""
    start, sleep = time.monotonic(), MIN_SLEEP
    while True:
        try:
            return call()
        except RateLimited as reason:
            if consumer.waiting and not consumer.waiting.is_set():
                start = time.monotonic()
            elif limit and limit.timeout is not None and time.monotonic() - start >= limit.timeout:
                raise TimeoutError(f"waited {limit.timeout:g} s under {limit}: {reason}") from None
        if consumer.closed and consumer.closed.is_set():
            raise Cancelled
        time.sleep(sleep)
        sleep = min(2 * sleep, MAX_SLEEP)
