"""For Linux and macOS."""

import fcntl
import os
import sys
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

assert sys.platform != "win32"

on_fork, replace = os.register_at_fork, os.replace


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def create_held(path: str) -> BinaryIO:
    """A new file, which `remove_if_abandoned` leaves alone from now until it is closed.

    It can be renamed while it is open. The system lifts the hold if the process dies.
    """
    file = open(path, "xb")  # noqa: SIM115
    with suppress(OSError):  # where files can't be locked, none counts as abandoned
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def open_removable(path: Path) -> BinaryIO:
    """A file that exists, for writing. Others may remove it meanwhile."""
    return path.open("r+b")


def read_at(file: FileIO, into: memoryview, offset: int) -> int:
    """Reads some bytes, and returns how many. Threads and forks may share the file."""
    return os.preadv(file.fileno(), [into], offset)


def remove_if_abandoned(path: Path) -> None:
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS that leaves the data in the drive's cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # which network file systems refuse
            fcntl.fcntl(descriptor, full_sync)


def sync_folder(path: Path) -> None:
    """Makes a rename in it survive a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        sync_file(folder)
    finally:
        os.close(folder)
