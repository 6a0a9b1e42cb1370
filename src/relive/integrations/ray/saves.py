"""A folder of checkpoints, one for each shard. A save counts once it has been renamed."""

import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from relive import CheckpointError
from relive._util.system import sync_folder
from relive.integrations.ray.cluster import Cluster

WHOLE, PARTIAL = "save-" + "[0-9]" * 9 + "-*-shards", "save-*.relive-partial"

LONGEST_SLEEP = 0.05  # seconds, between two questions to the shards

turn = threading.RLock()  # a signal handler may save during a save
_in_progress: set[Path] = set()


def save(
    cluster: Cluster,
    path: str | os.PathLike[str],
    incremental: bool,
    on_begin: Callable[[], None],
) -> None:
    """`on_begin` is called once every shard has settled the moment that it saves."""
    folder = Path(path).expanduser().absolute()
    folder.mkdir(exist_ok=True)
    partial = folder / PARTIAL.replace("*", secrets.token_hex(8))
    with turn:
        # A shard may still be writing to the folder of a save that Ctrl-C stopped.
        for leftover in set(folder.glob(PARTIAL)) - _in_progress:
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            _in_progress.add(partial)
            partial.mkdir()
            _begin(cluster, partial, incremental)
            on_begin()
            _wait(cluster, partial)
            _commit(cluster, partial)
        finally:
            _in_progress.discard(partial)
            shutil.rmtree(partial, ignore_errors=True)


def _begin(cluster: Cluster, partial: Path, incremental: bool) -> None:
    previous = max(map(str, partial.parent.glob(WHOLE)), default=None)
    errors = cluster.call_shards("begin_save", str(partial), incremental, previous)
    if missing := next(filter(None, errors), None):
        raise FileNotFoundError(
            f"every node must see {partial.parent} as the same folder: {missing}"
        )


def _wait(cluster: Cluster, partial: Path) -> None:
    start = time.monotonic()
    while not all(cluster.call_shards("has_saved", str(partial))):
        time.sleep(min(time.monotonic() - start, LONGEST_SLEEP))


def _commit(cluster: Cluster, partial: Path) -> None:
    """Older saves go last, so the one that a shard would come back from is always there."""
    folder, serial = partial.parent, cluster.call_directory("number_save")
    older = sorted(folder.glob(WHOLE))
    number = int(older[-1].name.split("-")[1]) + 1 if older else 0
    target = folder / f"save-{number:09}-{len(cluster.shards)}-shards"
    try:
        partial.rename(target)
    except OSError:
        if not any(other.name >= target.name for other in folder.glob(WHOLE)):
            raise
        _commit(cluster, partial)  # a signal handler's save has just taken that number
        return
    sync_folder(folder)
    if cluster.call_directory("saved", serial, str(target)):
        for outdated in older:
            shutil.rmtree(outdated, ignore_errors=True)


def newest(path: str | os.PathLike[str]) -> tuple[str, int]:
    """The folder of the last whole save, and its number of shards."""
    found = max(Path(path).expanduser().absolute().glob(WHOLE), default=None)
    if found is None:
        raise CheckpointError(f"{path}: this is not a folder that a RemoteBuffer has saved to")
    return str(found), int(found.name.split("-")[2])
