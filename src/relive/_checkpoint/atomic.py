"""Replaces a file so that a crash at any moment leaves the old one or the new one."""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

SUFFIX = ".relive-partial"


def replace_file(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    """Gives `write` a new file, which takes the place of `path`, synced, if that succeeds.

    It is no context manager, since Ctrl-C could come between one's `__enter__` and its block.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))  # a link stays a link
    if target.exists() and not target.is_file():
        hint = ", unless it is saved with incremental=True" if target.is_dir() else ""
        raise OSError(
            errno.EINVAL, f"a checkpoint can replace only a regular file{hint}", str(path)
        )
    _remove_leftovers(target.parent)
    while True:
        partial = os.path.join(target.parent, f".{secrets.token_hex(8)}{SUFFIX}")
        try:
            with open(partial, "xb") as file:
                # The lock shows that the save is alive. The system lifts it if the process dies.
                with suppress(OSError):  # where files can't be locked, nobody removes leftovers
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not os.path.exists(partial):
                    continue  # another save took it for a leftover before it was locked
                if target.exists():
                    shutil.copymode(target, partial)
                write(file)
                file.flush()
                sync_file(file.fileno())
                os.replace(partial, target)
            break
        except BaseException as error:
            with suppress(OSError):
                os.unlink(partial)
            if isinstance(error, OSError) and error.filename == partial:
                raise OSError(error.errno, error.strerror, str(path)) from None
            raise
    sync_folder(target.parent)


def sync_folder(path: Path) -> None:
    """Makes a rename in it survive a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        sync_file(folder)
    finally:
        os.close(folder)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS that leaves the data in the drive's cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # which network file systems refuse
            fcntl.fcntl(descriptor, full_sync)


def _remove_leftovers(folder: Path) -> None:
    for partial in folder.glob(f".*{SUFFIX}"):
        with suppress(OSError), partial.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()
