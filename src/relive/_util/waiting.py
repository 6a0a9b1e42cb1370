"""Waiting for a rate limit, and giving up when nobody wants the result."""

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


class Consumer:
    """Whoever takes a prefetching thread's batches. It has no lock that Ctrl-C could leave held."""

    closed = False
    waiting = False  # time counts toward a timeout only while this is set


class _ThisThread(threading.local):
    consumer: Consumer | None = None


this_thread = _ThisThread()


def raise_if_cancelled() -> None:
    """For every loop that waits, the kernel's too."""
    if this_thread.consumer and this_thread.consumer.closed:
        raise Cancelled


def wait_for_rate_limit(limit: Limit | None, call: Callable[[], T]) -> T:
    """Repeats `call` while it is rate-limited. No lock is held in between, and Ctrl-C works."""
    start, sleep = time.monotonic(), MIN_SLEEP
    while True:
        try:
            return call()
        except RateLimited as reason:
            if this_thread.consumer and not this_thread.consumer.waiting:
                start = time.monotonic()
            elif limit and limit.timeout is not None and time.monotonic() - start >= limit.timeout:
                raise TimeoutError(f"waited {limit.timeout:g} s under {limit}: {reason}") from None
        raise_if_cancelled()
        time.sleep(sleep)
        sleep = min(2 * sleep, MAX_SLEEP)
