"""An iterator's next item, made by a thread while the caller works on the last."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The items, none of which may be None. Once Python is exiting, it does without the thread."""
    with ThreadPoolExecutor(1) as pool:

        def fetch() -> Future[T | None] | None:
            try:
                return pool.submit(next, items, None)
            except RuntimeError:
                return None

        coming = fetch()
        while (item := coming.result() if coming else next(items, None)) is not None:
            coming = fetch()
            yield item
