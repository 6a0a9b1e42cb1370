"""Batches that a thread draws while the learner computes."""

from __future__ import annotations

import inspect
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from relive import arguments
from relive.batch import Batch
from relive.pacing import waiter


class Prefetching:
    sample: Callable[..., Batch]
    sample_sequences: Callable[..., Batch]

    def batches(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, **options: Any
    ) -> Batches:
        """An endless iterator of batches, which a thread draws ahead. Close it, or use `with`.

        An error in a draw is raised by the `next` that would have returned the batch, and closes
        the iterator. Batches drawn ahead don't see the adds and priorities that came after.

        Args:
            batch_size: As in `sample`.
            prefetch: How many batches are kept ready. With 0 there is no thread.
            device: If given, batches come as tensors there, copied by the thread.
            **options: Those of `sample` or, if `length` is among them, of `sample_sequences`. Any
                but `reward_transform` may be a function of no arguments, which is called for each
                batch: `beta=lambda: min(1, 0.4 + step / steps)`.
        """
        prefetch = arguments.integer("prefetch", prefetch, least=0, most=2**16)
        method = self.sample_sequences if "length" in options else self.sample
        inspect.signature(method).bind(arguments.integer("batch_size", batch_size), **options)
        if isinstance(options.get("fields"), Iterator):
            options["fields"] = tuple(options["fields"])
        varying = [k for k, value in options.items() if callable(value) and k != "reward_transform"]

        def draw() -> Batch:
            batch = method(batch_size, **options | {name: options[name]() for name in varying})
            return batch if device is None else batch.to_torch(device)

        return Batches(draw, prefetch)


class Batches(Iterator[Batch]):
    """What `batches` returns: an iterator with `close`, and a context manager."""

    def __init__(self, draw: Callable[[], Batch], prefetch: int) -> None:
        self._process = os.getpid()
        # The thread doesn't refer to this object, so one that is dropped stops it.
        self._feed = feed = _Feed(draw, prefetch)
        weakref.finalize(self, feed.stop)
        if prefetch:
            feed.start()

    def __next__(self) -> Batch:
        feed = self._feed
        if os.getpid() != self._process:
            raise RuntimeError("a fork doesn't copy threads: call batches() in this process")
        if feed.stopped.is_set():
            raise StopIteration
        if feed.ident is None:
            result = feed.try_draw()
        else:
            result = feed.ready.get()
            feed.orders.put(True)
        if isinstance(result, Batch):
            return result
        self.close()
        raise result

    def close(self) -> None:
        """Stops the thread, and returns once it has ended."""
        feed = self._feed
        feed.stop()
        if feed.is_alive() and feed is not threading.current_thread():
            feed.join()
        while not feed.ready.empty():
            feed.ready.get()
        feed.ready.put(StopIteration())  # for another thread that is waiting in `next`

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Feed(threading.Thread):
    """Draws one batch for each order."""

    def __init__(self, draw: Callable[[], Batch], prefetch: int) -> None:
        super().__init__(name="relive batches", daemon=True)
        self.draw, self.stopped = draw, threading.Event()
        self.orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
        for _ in range(prefetch):
            self.orders.put(True)

    def run(self) -> None:
        waiter.cancel = self.stopped
        while self.orders.get() and not self.stopped.is_set():
            result = self.try_draw()
            self.ready.put(StopIteration() if self.stopped.is_set() else result)
            if not isinstance(result, Batch):
                return

    def try_draw(self) -> Batch | BaseException:
        try:
            return self.draw()
        except StopIteration as error:  # it would end the consumer's loop without a word
            failure = RuntimeError("an option's function raised StopIteration")
            failure.__cause__ = error
            return failure
        except BaseException as error:
            return error

    def stop(self) -> None:
        self.stopped.set()
        self.orders.put(False)
