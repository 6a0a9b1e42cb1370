"""Keeps a save from replacing anything but a checkpoint that this release could have written.

A damaged checkpoint may be replaced, or a job could never save again. It is told from a foreign
file by several marks, since the damage may have hit any one of them.
"""

import errno
import os
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from relive._checkpoint.folder import manifest as folder_manifest
from relive._checkpoint.folder.reading import read_manifest
from relive._checkpoint.manifest import (
    FORMAT,
    MAX_BYTES,
    NAME,
    VERSION,
    NewerFormat,
    check_format,
    parse_json,
)
from relive._checkpoint.zip_file import LOCAL_HEADER, ZipReader
from relive._util.atomic import replace_file
from relive.errors import CheckpointError

FORMAT_MARK = f'"format": "{FORMAT}'.encode()  # a folder's format begins with a file's
OPTION_MARK = b'"check_continuity": '
# The manifest follows the zip's first header. In a pickle or a zip of a checkpoint it comes later.
MANIFEST_START = re.compile(rb'(?s).{43,63}\{\s*%b",\s*"version": (\d+)' % FORMAT_MARK)
START_BYTES = 1024


def replace_checkpoint(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    """Does as `replace_file`, unless the path holds something other than a checkpoint."""
    target = os.path.realpath(os.path.expanduser(path))

    def checked(file: BinaryIO) -> None:
        write(file)
        check_file(target)  # a file may have come during a long write

    check_file(target)
    replace_file(path, checked)


def check_file(path: str | os.PathLike[str]) -> None:
    """Raises if `path` is a file that a checkpoint may not replace."""
    if not os.path.isfile(path):
        return
    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            may_replace = _is_checkpoint(file)
        except NewerFormat as error:
            raise CheckpointError(f"{path}: {error}, or save to another path") from None
        if not may_replace:
            raise _foreign(path)


def check_folder(folder: Path) -> None:
    """Raises if an incremental save may not replace the manifest in `folder`."""
    try:
        check_format(read_manifest(folder).buffer, FORMAT, VERSION)
    except NewerFormat as error:
        raise CheckpointError(f"{folder}: {error}, or save to another path") from None
    except FileNotFoundError:
        return
    except CheckpointError:
        if not _has_damaged_manifest(folder):
            raise _foreign(folder / folder_manifest.NAME) from None


def _foreign(path: str | os.PathLike[str]) -> FileExistsError:
    reason = "a save would destroy a file that isn't a relive checkpoint"
    return FileExistsError(errno.EEXIST, f"{reason}. Choose another path, or remove it", str(path))


def _is_checkpoint(file: BinaryIO) -> bool:
    """Tells whether a file is empty, or a sound or damaged checkpoint. Raises `NewerFormat`."""
    try:
        ZipReader(file)
    except NewerFormat:
        raise
    except CheckpointError:
        return _is_damaged_checkpoint(file)
    return True


def _is_damaged_checkpoint(file: BinaryIO) -> bool:
    size, offsets = file.seek(0, os.SEEK_END), _member_offsets(file)
    file.seek(0)
    start = file.read(START_BYTES)
    has_name = start.startswith(NAME.encode(), LOCAL_HEADER.size)
    if (found := MANIFEST_START.match(start)) and (has_name or start.startswith(b"PK\3\4")):
        # A file with a table of contents has its manifest's checksum. If it was sound and newer,
        # `ZipReader` would have raised `NewerFormat`, so a later version here is damage.
        if not offsets:
            check_format({"format": FORMAT, "version": int(found[1])}, FORMAT, VERSION)
        return True
    if has_name and OPTION_MARK in start:
        return True
    if offsets.get(NAME) == 0 and {"stream.npy", "writer.npy"} <= offsets.keys():
        return True
    # What is left may end before any mark, where the file was cut or its zeros begin.
    left = start.rstrip(b"\0")
    if has_name:
        text = b"".join(left.partition(b"{\n")[2].split())
        opening = f'"format":"{FORMAT}","version":'.replace(" ", "").encode()
        return not offsets and len(left) < 128 and opening.startswith(text)
    is_in_header = len(left) < LOCAL_HEADER.size + len(NAME) and b"PK\3\4".startswith(left[:4])
    has_begun = len(left) >= 4 or len(left) == size
    return is_in_header and has_begun and NAME.encode().startswith(left[LOCAL_HEADER.size :])


def _member_offsets(file: BinaryIO) -> dict[str, int]:
    """Where each member of a zip begins, or nothing if the zip has no table of contents."""
    try:
        return {entry.filename: entry.header_offset for entry in zipfile.ZipFile(file).infolist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        return {}


def _has_damaged_manifest(folder: Path) -> bool:
    with (folder / folder_manifest.NAME).open("rb") as file:
        text = file.read(MAX_BYTES)
    if FORMAT_MARK in text or (b"{" + FORMAT_MARK).startswith(text.rstrip(b"\0")):
        return True
    has_parts = any(map(folder_manifest.PART_NAME.fullmatch, os.listdir(folder)))
    return has_parts and parse_json(text) is None
