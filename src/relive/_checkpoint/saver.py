"""A buffer's saves, one after another, each on the caller's thread or on one of its own."""

import os
import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from relive._checkpoint.atomic import replace_file
from relive._checkpoint.export import Subject
from relive._checkpoint.folder.manifest import Bases
from relive._checkpoint.folder.saving import save_to_folder
from relive._checkpoint.writing import write_checkpoint
from relive._util.background import finished, in_background


class Saver:
    def __init__(self) -> None:
        self.bases = Bases()
        self._locks: dict[int, threading.RLock] = {}

    @property
    def turn(self) -> threading.RLock:
        """Held during a save. A forked child has its own, since the holder doesn't exist there."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def save(self, path: str | os.PathLike[str], subject: Subject, incremental: bool) -> None:
        with self.turn:
            if incremental:
                save_to_folder(path, subject, self.bases)
            else:
                replace_file(path, partial(write_checkpoint, subject=subject))

    def start(
        self, path: str | os.PathLike[str], subject: Subject, incremental: bool
    ) -> Future[None]:
        if subject.settings.device is not None:  # its changes would wait all the same
            self.save(path, subject, incremental)
            return finished()
        return in_background(
            lambda begun: self.save(path, replace(subject, on_begin=begun), incremental),
            f"the save to {path}",
            self.turn,
        )
