"""Runs a buffer's saves one at a time, on the caller's thread or in the background."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from relive._checkpoint.destination import replace_checkpoint
from relive._checkpoint.export import Subject
from relive._checkpoint.folder.saving import save_to_folder
from relive._checkpoint.writing import write_checkpoint
from relive._core.core import Core
from relive._util.background import finished


def save(core: Core, path: str | os.PathLike[str], incremental: bool, subject: Subject) -> None:
    core.background.run(partial(_write, core, path, incremental, subject), path, core.turn)


def begin_save(core: Core, path: str | os.PathLike[str], incremental: bool) -> Future[None]:
    """Starts a save in the background, and returns once later changes can't get into it."""
    subject = Subject.of(core)
    if core.settings.device is not None:  # every change would wait for the save anyway
        save(core, path, incremental, subject)
        return finished()
    return core.background.start(partial(_write, core, path, incremental, subject), path, core.turn)


def _write(
    core: Core,
    path: str | os.PathLike[str],
    incremental: bool,
    subject: Subject,
    on_begin: Callable[[], None],
) -> None:
    subject = replace(subject, on_begin=on_begin)
    if incremental:
        save_to_folder(path, subject, core.bases)
    else:
        replace_checkpoint(path, partial(write_checkpoint, subject=subject))


def write_to(core: Core, file: BinaryIO) -> None:
    with core.turn:
        write_checkpoint(file, Subject.of(core))
