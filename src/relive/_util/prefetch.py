"""Batches that a thread draws while the learner computes."""

from __future__ import annotations

import math
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

from relive._util.closing import Closing
from relive._util.streams import Written, current_stream, hand_over, mark_written, use_stream
from relive._util.waiting import Consumer, this_thread

T = TypeVar("T")
# It is called before a draw, and returns the function that takes that draw back.
Mark: TypeAlias = Callable[[], Callable[[], None]]


class Batches(Iterator[T], Closing):
    """What `batches` returns: an iterator with `close`, and a context manager."""

    def __init__(
        self,
        draw: Callable[[], T],
        prefetch: int,
        mark: Mark | None = None,
        count: float = math.inf,
    ) -> None:
        self._process, self._next_lock = os.getpid(), threading.Lock()
        # The thread doesn't refer to this iterator, so it can be stopped when the iterator is
        # dropped, and at exit.
        self._thread = _PrefetchThread(draw, prefetch, mark, count)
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


class Epoch(Batches[T]):
    """What `epoch` returns: `Batches` that come to an end. `len` is their number from the start."""

    def __init__(self, draw: Callable[[], T], prefetch: int, mark: Mark | None, count: int) -> None:
        super().__init__(draw, prefetch, mark, count)
        self._count = count

    def __len__(self) -> int:
        return self._count


class _PrefetchThread(threading.Thread, Generic[T]):
    """Draws while too few batches are ready. Ctrl-C may end any method but `run` at any point."""

    def __init__(
        self, draw: Callable[[], T], prefetch: int, mark: Mark | None, count: float
    ) -> None:
        super().__init__(name="relive batches", daemon=True)
        self._draw, self._prefetch, self._consumer = draw, prefetch, Consumer()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[tuple[T | BaseException, Written | None]] = (
            queue.SimpleQueue()
        )
        self._cuda_stream: Any = None  # the one that the consumer last took a batch on
        self._mark, self._left, self._process = mark, count, os.getpid()
        self._undos: deque[Callable[[], None]] = deque()  # of the draws not yet handed over

    def take(self) -> T | BaseException:
        """The next batch, or its draw's error. Only one thread may be in here at a time."""
        ready = self._ready  # read before `closed`, since `stop` wakes only this queue
        if self._consumer.closed:
            return StopIteration()
        self._cuda_stream = stream = current_stream() if self._prefetch else None
        if self._prefetch and self.ident is None:
            self._begin()
        if not self._prefetch:
            return self._handed_over(self._try_draw())
        try:
            self._consumer.waiting = True
            if ready.empty():
                self._wake_ups.put(None)  # in case Ctrl-C kept the last call from waking it
            result, written = ready.get()
        finally:
            self._consumer.waiting = False
        self._wake_ups.put(None)
        if written is not None:
            hand_over(result, written, stream)
        return StopIteration() if self._consumer.closed else self._handed_over(result)

    def stop(self, timeout: float | None) -> None:
        self._consumer.closed = True
        self._wake_ups.put(None)
        ready, self._ready = self._ready, queue.SimpleQueue()  # frees the batches
        ready.put((StopIteration(), None))
        if self.is_alive() and self is not threading.current_thread():
            self.join(timeout)
        while self._undos and not self.is_alive() and os.getpid() == self._process:
            self._undos.pop()()

    def _handed_over(self, result: T | BaseException) -> T | BaseException:
        if self._undos and not isinstance(result, BaseException):
            self._undos.popleft()
        return result

    def _begin(self) -> None:
        try:
            self.start()
        except RuntimeError:  # Python starts no thread once it is exiting
            if self.ident is None:
                self._prefetch = 0

    def run(self) -> None:
        this_thread.consumer = self._consumer
        while not self._consumer.closed:
            if self._ready.qsize() >= self._prefetch or not self._wake_ups.empty():
                self._wake_ups.get()
                continue
            use_stream(self._cuda_stream)
            result = self._try_draw()
            self._ready.put((result, mark_written()))
            if isinstance(result, BaseException):
                return

    def _try_draw(self) -> T | BaseException:
        if not self._left:
            return StopIteration()
        self._left -= 1
        try:
            if self._mark:
                self._undos.append(self._mark())
            return self._draw()
        except StopIteration as error:  # it would end the consumer's loop without a word
            failure = RuntimeError("an option's function raised StopIteration")
            failure.__cause__ = error
            return failure
        except BaseException as error:
            return error
