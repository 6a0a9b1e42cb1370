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
from relive.pacing import errand


class Prefetching:
    sample: Callable[..., Batch]
    sample_sequences: Callable[..., Batch]

    def batches(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, **options: Any
    ) -> Batches:
        """An endless iterator of batches, which a thread draws ahead. Close it, or use `with`.

        Drawing starts at the first `next`. An error in a draw is raised by the `next` that would
        have returned the batch, and closes the iterator. Batches drawn ahead don't see the adds
        and priorities that came after.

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
        self._process, self._taking = os.getpid(), threading.Lock()
        # The thread doesn't refer to this object, so dropping this stops it. So does an exit.
        self._feed = _Feed(draw, prefetch)
        weakref.finalize(self, self._feed.stop, 1.0)

    def __next__(self) -> Batch:
        if os.getpid() != self._process:
            raise RuntimeError("a fork doesn't copy threads: call batches() in this process")
        with self._taking:
            result = self._feed.take()
        if isinstance(result, Batch):
            return result
        self.close()
        raise result

    def close(self) -> None:
        """Stops the thread, and returns once it has ended."""
        self._feed.stop(None)

    def __enter__(self) -> Batches:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Feed(threading.Thread):
    """Draws one batch for each order."""

    def __init__(self, draw: Callable[[], Batch], prefetch: int) -> None:
        super().__init__(name="relive batches", daemon=True)
        self._draw, self._prefetch = draw, prefetch
        self._cancelled, self._awaited = threading.Event(), threading.Event()
        self._orders: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
        for _ in range(prefetch):
            self._orders.put(None)

    def take(self) -> Batch | BaseException:
        """For one consumer at a time."""
        ready = self._ready  # before the test, so that `stop` can't be missed
        if self._cancelled.is_set():
            return StopIteration()
        if not self._prefetch:
            return self._try_draw()
        if self.ident is None:
            self.start()
        self._awaited.set()
        try:
            result = ready.get()
        finally:
            self._awaited.clear()
        self._orders.put(None)
        return StopIteration() if self._cancelled.is_set() else result

    def stop(self, patience: float | None) -> None:
        self._cancelled.set()
        self._orders.put(None)
        ready, self._ready = self._ready, queue.SimpleQueue()  # frees the batches
        ready.put(StopIteration())
        if self.is_alive() and self is not threading.current_thread():
            self.join(patience)

    def run(self) -> None:
        errand.cancelled, errand.awaited = self._cancelled, self._awaited
        while True:
            self._orders.get()
            if self._cancelled.is_set():
                return
            self._ready.put(result := self._try_draw())
            if not isinstance(result, Batch):
                return

    def _try_draw(self) -> Batch | BaseException:
        try:
            return self._draw()
        except StopIteration as error:  # it would end the consumer's loop without a word
            failure = RuntimeError("an option's function raised StopIteration")
            failure.__cause__ = error
            return failure
        except BaseException as error:
            return error
