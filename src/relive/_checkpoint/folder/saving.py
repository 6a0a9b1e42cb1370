"""Moves a folder from one save to the next, so that it always holds a whole checkpoint.

A save first creates a claim file, and removes all other claims. It completes by renaming its claim
to the manifest. So of two saves at once only the later can complete, and a kill leaves no lock.
"""

import errno
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from relive._checkpoint.destination import check_folder
from relive._checkpoint.export import Subject
from relive._checkpoint.folder.manifest import CLAIM_NAME, NAME, PART_NAME, FolderManifest
from relive._checkpoint.folder.plan import past_in
from relive._checkpoint.folder.reading import read_manifest
from relive._checkpoint.folder.writing import write_parts
from relive._checkpoint.manifest import NewerFormat
from relive._core.saved import Bases
from relive._util.system import open_removable, replace, sync_file, sync_folder
from relive.errors import CheckpointError


def save_to_folder(path: str | os.PathLike[str], subject: Subject, bases: Bases) -> None:
    folder = Path(os.path.realpath(os.path.expanduser(path)))
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "an incremental save needs a folder", str(path))
    check_folder(folder)
    if not folder.exists():
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)
    token, known = secrets.token_hex(8), set(bases)
    claim = folder / f"{token}.relive-claim"
    # Only files that exist now may be removed, since newer files may belong to a later save.
    older = set(filter(PART_NAME.fullmatch, os.listdir(folder)))
    may_be_renamed = False
    try:
        claim.touch(exist_ok=False)
        for other in set(filter(CLAIM_NAME.fullmatch, os.listdir(folder))) - {claim.name}:
            (folder / other).unlink(missing_ok=True)
        if (before := _current(folder)) or not (folder / NAME).exists():
            _remove(folder, older - _names_in(before))  # what dead saves left may fill the disk
        after = write_parts(folder, token, past_in(folder, before, bases), subject, bases)
        with open_removable(claim) as file:
            file.write(after.to_json())
            file.flush()
            sync_file(file.fileno())
        sync_folder(folder)
        may_be_renamed = True
        replace(claim, folder / NAME)
    except BaseException as error:
        is_overtaken = isinstance(error, FileNotFoundError) and not claim.exists()
        # Ctrl-C may come just after the rename, and then the files must stay.
        if is_overtaken or not may_be_renamed or claim.exists():
            with suppress(OSError):
                _remove(folder, [name for name in os.listdir(folder) if name.startswith(token)])
        if not is_overtaken or not folder.exists():
            raise
        if (now := _current(folder)) and now.save in bases.keys() - known:
            # A signal handler saved this buffer. On Windows it couldn't remove our open files.
            _remove(folder, older - _names_in(now))
            return
        raise CheckpointError(f"{path}: another save began there before this one ended") from None
    sync_folder(folder)
    _remove(folder, (older | _names_in(before)) - _names_in(after))


def _current(folder: Path) -> FolderManifest | None:
    """The folder's manifest, or None if it is missing or damaged. A save then starts afresh."""
    try:
        return read_manifest(folder)
    except NewerFormat as error:
        raise CheckpointError(f"{folder}: {error}") from None
    except (FileNotFoundError, CheckpointError):
        return None


def _names_in(listing: FolderManifest | None) -> set[str]:
    return {part.name for part in listing.parts} if listing else set()


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        with suppress(OSError):  # the next save will try again
            (folder / name).unlink()
