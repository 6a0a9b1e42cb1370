"""Replaces a file so that a crash at any moment leaves the old one or the new one."""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SUFFIX = ".relive-partial"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a new file that takes the place of `path`, synced, if the block succeeds."""
    target = Path(os.path.realpath(os.path.expanduser(path)))  # a link stays a link
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "a checkpoint can replace only a regular file", str(path))
    _remove_leftovers(target.parent)
    try:
        file, partial = _create_partial(target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """Makes a rename in it survive a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _create_partial(folder: Path) -> tuple[BinaryIO, Path]:
    """A save holds a lock on its file. The system lifts that if the process dies."""
    while True:
        partial = folder / f".{secrets.token_hex(8)}{SUFFIX}"
        file = partial.open("xb")
        with suppress(OSError):  # where files can't be locked, nobody removes leftovers either
            fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():
            return file, partial
        file.close()  # another save took it for a leftover before it was locked


def _remove_leftovers(folder: Path) -> None:
    for partial in folder.glob(f".*{SUFFIX}"):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()
