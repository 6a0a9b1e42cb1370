"""Saves on a thread of their own, which an exit waits for and whose errors can't go unnoticed."""

import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from traceback import clear_frames, format_exception

Save = Callable[[Callable[[], None]], None]


@dataclass
class _Failure:
    error: BaseException
    is_collected: bool = False

    def log(self, text: str) -> None:
        if not self.is_collected:
            logging.getLogger("relive").error(text)


class _SaveFuture(Future[None]):
    """Notes whether anybody has asked for its error."""

    failure: _Failure | None = None

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if self.failure:
            self.failure.is_collected = True
        return error


def finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


class BackgroundSaves:
    """Runs one buffer's saves, and keeps their errors until somebody has been told.

    `turn` is the lock that a save holds while it runs.
    """

    def __init__(self) -> None:
        self._failures: dict[tuple[int, str], _Failure] = {}  # by process and path

    def run(self, save: Save, path: str | os.PathLike[str], turn: "threading.RLock") -> None:
        """Saves on this thread, and only then raises any failure that the save hasn't made good."""
        with turn:
            save(lambda: None)
            if made_good := self._failures.pop(_key(path), None):
                made_good.is_collected = True
            self.raise_failure()

    def start(
        self, save: Save, path: str | os.PathLike[str], turn: "threading.RLock"
    ) -> Future[None]:
        """Returns once `save` has called the function that it is given, or raises its error."""
        # A signal handler can't wait for the code that it has interrupted. And in `atexit`, no
        # thread is waited for any more.
        if turn._is_owned() or not threading.main_thread().is_alive():  # type: ignore[attr-defined]
            self.run(save, path, turn)
            return finished()
        future, may_return, has_begun = _SaveFuture(), threading.Event(), threading.Event()
        future.set_running_or_notify_cancel()
        key = _key(path)

        def begin() -> None:
            has_begun.set()
            may_return.set()

        def run(holder: list[_SaveFuture]) -> None:
            """No frame keeps the future, or its own error would keep it from being dropped."""
            with turn:
                try:
                    self.raise_failure()
                    save(begin)
                except BaseException as error:
                    if has_begun.is_set():
                        self._note_failure(holder[0], key, error)
                    holder.pop().set_exception(error)
                else:
                    holder.pop().set_result(None)
            may_return.set()

        threading.Thread(target=run, args=([future],), name="relive-save", daemon=False).start()
        may_return.wait()
        if not has_begun.is_set():
            future.result()
        return future

    def raise_failure(self) -> None:
        """Raises the error of a save that nobody has collected. The caller holds `turn`."""
        for key in list(self._failures):
            failure = self._failures.pop(key)
            if key[0] == os.getpid() and not failure.is_collected:
                failure.is_collected = True
                raise failure.error

    def _note_failure(
        self, future: _SaveFuture, key: tuple[int, str], error: BaseException
    ) -> None:
        future.failure = self._failures[key] = failure = _Failure(error)
        text = f"the save to {key[1]} failed:\n{''.join(format_exception(error)).rstrip()}"
        clear_frames(error.__traceback__)  # or a kept error would keep the steps that were read
        vars(error)["__notes__"] = [f"It ended the save to {key[1]}, which ran in the background."]
        # No further save or close may come. A worker process doesn't even run `atexit`.
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():
            failure.log(text)
        else:
            weakref.finalize(future, failure.log, text)


def _key(path: str | os.PathLike[str]) -> tuple[int, str]:
    return os.getpid(), os.path.realpath(os.path.expanduser(path))
