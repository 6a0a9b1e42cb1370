"""A progress bar for long work in a terminal. Anywhere else, and for short work, it is silent."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DELAY, INTERVAL = 0.5, 0.1  # seconds
WIDTH = 30


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar. The bar is erased at the end."""
    is_in_front = threading.current_thread() is threading.main_thread()
    visible = is_in_front and sys.stderr is not None and sys.stderr.isatty()
    done, due, shown = 0, time.monotonic() + DELAY, 0

    def advance(amount: int) -> None:
        nonlocal done, due, shown
        done += amount
        if visible and time.monotonic() >= due:
            share = min(done / max(total, 1), 1)
            bar = f"{label} [{'#' * round(WIDTH * share):<{WIDTH}}] {share:4.0%}"
            print(f"\r{bar}", end="", file=sys.stderr, flush=True)
            due, shown = time.monotonic() + INTERVAL, len(bar)

    try:
        yield advance
    finally:
        if shown:
            print(f"\r{' ' * shown}\r", end="", file=sys.stderr, flush=True)
