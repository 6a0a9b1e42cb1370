"""Reads that take more than one call of the kernel."""

from collections.abc import Callable
from typing import TypeVar

from relive.errors import NotEnoughData, NotStored
from relive.storage.host import Storage

T = TypeVar("T")

ATTEMPTS = 100


class Overtaken(Exception):
    """A writer evicted a step between two parts of a read."""


def attempt(storage: Storage, read: Callable[[], T]) -> T:
    """Repeats `read` while it is overtaken. If it fails, the random state and counts are restored.

    The buffer's lock is never held while a user's function runs, so writers go on meanwhile.
    """
    before = storage.store.bookmark()
    try:
        for _ in range(ATTEMPTS):
            try:
                return read()
            except Overtaken:
                continue
        raise NotEnoughData(
            f"the drawn steps were evicted during the read, {ATTEMPTS} times in a row: the buffer "
            "is too small for the pace of its writers"
        )
    except Exception:
        storage.store.rewind(before)
        raise


def unless_evicted(read: Callable[[], T]) -> T:
    """Reads steps that were stored a moment ago."""
    try:
        return read()
    except NotStored as error:
        raise Overtaken from error
