"""Work on a thread of its own, which an exit waits for and whose error can't go unnoticed."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from traceback import format_exception

Work = Callable[[Callable[[], None]], None]


class _ReportingFuture(Future[None]):
    """An error that nobody has asked for is logged when the future is dropped, or at exit."""

    report: "weakref.finalize[..., _ReportingFuture] | None" = None

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self.report:
            self.report.detach()
        return error


def finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def in_background(work: Work, name: str, turn: "threading.RLock") -> Future[None]:
    """Returns once `work` has called the function that it is given. An earlier error is raised.

    `turn` is a lock that `work` takes.
    """
    # A signal handler can't wait for the code that it has interrupted. And in `atexit`, no thread
    # is waited for any more.
    if turn._is_owned() or not threading.main_thread().is_alive():  # type: ignore[attr-defined]
        work(lambda: None)
        return finished()
    future, may_return, has_begun = _ReportingFuture(), threading.Event(), threading.Event()
    future.set_running_or_notify_cancel()

    def begin() -> None:
        has_begun.set()
        may_return.set()

    def run(holder: list[_ReportingFuture]) -> None:
        """No frame keeps the future, since its own error would then keep it from being dropped."""
        report = None
        try:
            work(begin)
        except BaseException as error:
            text = f"{name} failed:\n{''.join(format_exception(error)).rstrip()}"
            holder[0].report = report = weakref.finalize(
                holder[0], logging.getLogger("relive").error, text
            )
            holder.pop().set_exception(error)
        else:
            holder.pop().set_result(None)
        may_return.set()
        # A forked process runs nothing at exit, but it does wait for this thread.
        while report and report.alive and threading.main_thread().is_alive():
            time.sleep(0.05)
        if report:
            report()

    threading.Thread(target=run, args=([future],), name="relive-save", daemon=False).start()
    may_return.wait()
    if not has_begun.is_set():
        future.result()
    return future
