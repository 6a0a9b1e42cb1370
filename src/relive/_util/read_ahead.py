"""An iterator's next item, made by a thread while the caller works on the last."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """The items, none of which may be None. It does without the thread if none can be had."""
    item = next(items, None)
    with ThreadPoolExecutor(1) as pool:
        while item is not None:
            try:
                coming = pool.submit(next, items, None)
            except RuntimeError:
                # The call may be queued all the same, and would swallow an item if it ever ran.
                pool.shutdown(cancel_futures=True)
                yield item
                yield from items
                return
            yield item
            item = coming.result()
