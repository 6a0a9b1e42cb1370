"""Replaces a file so that a crash at any moment leaves the old one or the new one."""

import errno
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from relive._util.system import create_held, remove_if_abandoned, replace, sync_file, sync_folder

SUFFIX = ".relive-partial"

# A signal handler may save to the path that its thread is saving to. The older save then gives way.
_unfinished: dict[tuple[int, Path], str] = {}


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
    for leftover in target.parent.glob(f".*{SUFFIX}"):
        remove_if_abandoned(leftover)
    key = threading.get_ident(), target
    interrupted = _unfinished.get(key)
    while True:
        partial = os.path.join(target.parent, f".{secrets.token_hex(8)}{SUFFIX}")
        try:
            _unfinished[key] = partial
            with create_held(partial) as file:
                if not os.path.exists(partial):
                    continue  # another save took it for a leftover before it was held
                # Windows can neither replace nor remove a read-only file, and has no other mode.
                if target.exists() and sys.platform != "win32":
                    shutil.copymode(target, partial)
                write(file)
                file.flush()
                sync_file(file.fileno())
                if _unfinished.get(key) != partial:  # on Windows, its removal waits for the close
                    raise FileNotFoundError
                replace(partial, target)
            break
        except BaseException as error:
            with suppress(OSError):
                os.unlink(partial)
            if isinstance(error, FileNotFoundError) and _unfinished.get(key) != partial:
                return
            _unfinished.pop(key, None)
            _unfinished.update({key: interrupted} if interrupted else {})
            if isinstance(error, OSError) and error.filename == partial:
                raise OSError(error.errno, error.strerror, str(path)) from None
            raise
    _unfinished.pop(key, None)
    if interrupted:
        Path(interrupted).unlink(missing_ok=True)
    sync_folder(target.parent)
