"""Waiting for another thread or process, and giving up when nobody wants the result."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

MIN_SLEEP, MAX_SLEEP = 50e-6, 2e-3  # seconds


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


def repeat_while_raising(
    errors: tuple[type[Exception], ...], call: Callable[[], T], timeout: float | None, rule: object
) -> T:
    """Repeats `call` until it succeeds. No lock is held in between, and Ctrl-C works.

    `rule` is what makes the call wait, for the message of the `TimeoutError`.
    """
    start, sleep = time.monotonic(), MIN_SLEEP
    while True:
        try:
            return call()
        except errors as reason:
            if this_thread.consumer and not this_thread.consumer.waiting:
                start = time.monotonic()
            elif timeout is not None and time.monotonic() - start >= timeout:
                raise TimeoutError(f"waited {timeout:g} s under {rule}: {reason}") from None
        raise_if_cancelled()
        time.sleep(sleep)
        sleep = min(2 * sleep, MAX_SLEEP)
