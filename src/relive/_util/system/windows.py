"""For Windows. posix.py says what each function is for."""

import _winapi
import ctypes
import msvcrt
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

assert sys.platform == "win32"

CREATE_NEW, OTHERS_MAY_READ_AND_RENAME = 1, 1 | 4
SECONDS_FOR_READERS = 5

_seeking = threading.Lock()


def on_fork(**hooks: Callable[[], object]) -> None:
    """There is no fork."""


def physical_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which begins with its size
    ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
    return int(status[1])


def create_held(path: str) -> BinaryIO:
    """The hold is that nobody else may open it for writing."""
    return _open_to_write(path, CREATE_NEW)


def open_removable(path: Path) -> BinaryIO:
    return _open_to_write(str(path), _winapi.OPEN_EXISTING)


def _open_to_write(path: str, how: int) -> BinaryIO:
    try:
        handle = _winapi.CreateFile(
            path, _winapi.GENERIC_WRITE, OTHERS_MAY_READ_AND_RENAME, 0, how, 0, 0
        )
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno or 0), path) from None
    return open(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "wb")


def read_at(file: FileIO, into: memoryview, offset: int) -> int:
    with _seeking:
        file.seek(offset)
        return file.readinto(into) or 0


def remove_if_abandoned(path: Path) -> None:
    with suppress(OSError):
        path.open("r+b").close()
        path.unlink()


def replace(source: str | Path, target: Path) -> None:
    """A file can't be replaced while it is open, as in a load or a virus scan. So this waits."""
    end = time.monotonic() + SECONDS_FOR_READERS
    while True:
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if time.monotonic() > end:
                reason = "it is read-only, or another program has it open"
                raise PermissionError(error.errno, reason, str(target)) from None
        time.sleep(0.02)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    """There is no such call. NTFS logs a rename, so a power cut leaves one file or the other."""
