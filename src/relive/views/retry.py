"""Reads that take more than one call of the kernel."""

from collections.abc import Callable
from typing import TypeVar

from relive._core.storage import Storage
from relive.errors import NotEnoughData, NotStored

T = TypeVar("T")

MAX_ATTEMPTS = 100


class EvictedDuringRead(Exception):
    """A writer evicted a step between two parts of a read."""


def retry_if_evicted(storage: Storage, read: Callable[[], T]) -> T:
    """Repeats `read` while steps are evicted under it. If it fails, its draws are taken back.

    The buffer's lock is never held while a user's function runs, so writers go on meanwhile.
    """
    before = storage.store.save_draw_state()
    try:
        for _ in range(MAX_ATTEMPTS):
            try:
                return read()
            except EvictedDuringRead:
                continue
        raise NotEnoughData(
            f"the drawn steps were evicted during the read, {MAX_ATTEMPTS} times in a row: the "
            "buffer is too small for the pace of its writers"
        )
    except BaseException:
        storage.store.restore_draw_state(before)
        raise


def expect_stored(read: Callable[[], T]) -> T:
    """Reads steps that were stored a moment ago. If one is gone, the read starts again."""
    try:
        return read()
    except NotStored as error:
        raise EvictedDuringRead from error
