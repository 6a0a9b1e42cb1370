"""Batches that a thread draws while the learner computes."""

from __future__ import annotations

import inspect
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from relive._util import arguments
from relive._util.waiting import Consumer, this_thread

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Source(Protocol[T_co]):
    @property
    def sample(self) -> Callable[..., T_co]: ...
    @property
    def sample_sequences(self) -> Callable[..., T_co]: ...


def draw_ahead(
    source: Source[T],
    batch_size: int,
    prefetch: int,
    device: Any,
    transform: Callable[[T], Any] | None,
    options: dict[str, Any],
) -> Batches[Any]:
    """The body of every `batches` method."""
    prefetch = arguments.integer("prefetch", prefetch, least=0, most=2**16)
    if transform is not None:
        arguments.function("transform", transform)
    method = source.sample_sequences if "length" in options else source.sample
    inspect.signature(method).bind(arguments.integer("batch_size", batch_size), **options)
    if isinstance(options.get("fields"), Iterator):
        options["fields"] = tuple(options["fields"])
    varying = [k for k, value in options.items() if callable(value) and k != "reward_transform"]

    def draw() -> Any:
        batch: Any = method(batch_size, **options | {name: options[name]() for name in varying})
        batch = batch if device is None else batch.to_torch(device)
        return batch if transform is None else transform(batch)

    return Batches(draw, prefetch)


class Batches(Iterator[T]):
    """What `batches` returns: an iterator with `close`, and a context manager."""

    def __init__(self, draw: Callable[[], T], prefetch: int) -> None:
        self._process, self._next_lock = os.getpid(), threading.Lock()
        # The thread doesn't refer to this object, so dropping this stops it. So does an exit.
        self._thread = _PrefetchThread(draw, prefetch)
        weakref.finalize(self, self._thread.stop, 1.0)

    def __next__(self) -> T:
        if os.getpid() != self._process:
            raise RuntimeError("a fork doesn't copy threads: call batches() in this process")
        with self._next_lock:
            result = self._thread.take()
        if not isinstance(result, BaseException):
            return result
        self.close()
        raise result

    def close(self) -> None:
        """Stops the thread, and returns once it has ended."""
        self._thread.stop(None)

    def __enter__(self) -> Batches[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _PrefetchThread(threading.Thread, Generic[T]):
    """Draws while too few batches are ready. Ctrl-C may end any method but `run` at any point."""

    def __init__(self, draw: Callable[[], T], prefetch: int) -> None:
        super().__init__(name="relive batches", daemon=True)
        self._draw, self._prefetch, self._consumer = draw, prefetch, Consumer()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        self._cuda_stream: Any = None

    def take(self) -> T | BaseException:
        """For one consumer at a time."""
        ready = self._ready  # before the test, so that `stop` can't be missed
        if self._consumer.closed:
            return StopIteration()
        if self._prefetch and self.ident is None:
            self._begin()
        if not self._prefetch:
            return self._try_draw()
        try:
            self._consumer.waiting = True
            if ready.empty():
                self._wake_ups.put(None)  # in case Ctrl-C came before the one below
            result = ready.get()
        finally:
            self._consumer.waiting = False
        self._wake_ups.put(None)
        return StopIteration() if self._consumer.closed else result

    def stop(self, timeout: float | None) -> None:
        self._consumer.closed = True
        self._wake_ups.put(None)
        ready, self._ready = self._ready, queue.SimpleQueue()  # frees the batches
        ready.put(StopIteration())
        if self.is_alive() and self is not threading.current_thread():
            self.join(timeout)

    def _begin(self) -> None:
        # The current device and stream belong to a thread, and the consumer's are the ones meant.
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            self._cuda_stream = torch.cuda.current_stream()
        try:
            self.start()
        except RuntimeError:  # Python starts no thread once it is exiting
            self._prefetch *= self.ident is not None

    def run(self) -> None:
        this_thread.consumer = self._consumer
        if self._cuda_stream is not None:
            sys.modules["torch"].cuda.set_stream(self._cuda_stream)
        while not self._consumer.closed:
            if self._ready.qsize() >= self._prefetch or not self._wake_ups.empty():
                self._wake_ups.get()
                continue
            self._ready.put(result := self._try_draw())
            if isinstance(result, BaseException):
                return

    def _try_draw(self) -> T | BaseException:
        try:
            return self._draw()
        except StopIteration as error:  # it would end the consumer's loop without a word
            failure = RuntimeError("an option's function raised StopIteration")
            failure.__cause__ = error
            return failure
        except BaseException as error:
            return error
