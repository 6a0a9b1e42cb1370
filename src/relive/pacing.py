"""Rate limits, and the waiting that they cause. The kernel decides who has to wait."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from relive import _kernel, arguments
from relive.errors import HeldBack

T = TypeVar("T")

SHORTEST_NAP, LONGEST_NAP = 50e-6, 2e-3


@dataclass(frozen=True)
class RateLimit:
    """Makes the adds and the draws of different threads or processes wait for each other.

        lead = samples_per_insert * (steps added - min_size) - steps sampled

    An add waits while it would take `lead` above `tolerance`, and a draw while it would take it
    below `-tolerance`. While fewer than `min_size` steps are stored, every draw waits and no add
    does. `get` is neither counted nor held back.

    Attributes:
        samples_per_insert: How many steps are to be drawn for each one added.
        min_size: How many must be stored before the first draw.
        tolerance: In sampled steps. It must be at least half of what one draw and one add move
            `lead` by together, or each can end up waiting for the other. A few batches is usual.
        timeout: The seconds after which a waiting call raises `TimeoutError`, having changed
            nothing. With None it waits for ever.
    """

    samples_per_insert: float
    min_size: int
    tolerance: float
    timeout: float | None = 60.0

    def __post_init__(self) -> None:
        ratio = arguments.number("samples_per_insert", self.samples_per_insert, 1e-12, 1e12)
        vars(self).update(
            samples_per_insert=ratio,
            min_size=arguments.integer("min_size", self.min_size, most=_kernel.MAX_CAPACITY),
            tolerance=arguments.number("tolerance", self.tolerance),
            timeout=None if self.timeout is None else arguments.number("timeout", self.timeout),
        )
        if self.tolerance < max(ratio, 1):
            raise ValueError(
                f"tolerance must be at least {max(ratio, 1):g}, got {self.tolerance:g}: with less, "
                "adds and draws of even one step can wait for each other for ever"
            )


class Cancelled(Exception):
    """Nobody wants the result of the call that was waiting any more."""


class _Waiter(threading.local):
    cancel: threading.Event | None = None  # a thread's waits end when this is set


waiter = _Waiter()


def when_admitted(limit: RateLimit | None, call: Callable[[], T]) -> T:
    """Repeats `call` while it is held back. No lock is held in between, and Ctrl-C works."""
    start, nap = time.monotonic(), SHORTEST_NAP
    while True:
        try:
            return call()
        except HeldBack as reason:
            if limit and limit.timeout is not None and time.monotonic() - start >= limit.timeout:
                raise TimeoutError(
                    f"waited {limit.timeout:g} s under {limit}: {reason}. Either the other side "
                    "has stopped, or the tolerance is too small for one draw and one add together"
                ) from None
        if waiter.cancel and waiter.cancel.is_set():
            raise Cancelled
        time.sleep(nap)
        nap = min(2 * nap, LONGEST_NAP)
