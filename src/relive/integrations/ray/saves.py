"""A folder of checkpoints, one for each shard. A save counts once it has been renamed."""

import os
import secrets
import shutil
from pathlib import Path

from relive import CheckpointError
from relive.integrations._internal import sync_folder
from relive.integrations.ray.cluster import Cluster

WHOLE, PARTIAL = "save-" + "[0-9]" * 9 + "-*-shards", "save-*.relive-partial"


def save(cluster: Cluster, path: str | os.PathLike[str]) -> None:
    folder = Path(path).expanduser().absolute()
    folder.mkdir(exist_ok=True)
    for leftover in folder.glob(PARTIAL):
        shutil.rmtree(leftover)
    older = sorted(folder.glob(WHOLE))
    number = int(older[-1].name.split("-")[1]) + 1 if older else 0
    target = folder / f"save-{number:09}-{len(cluster.shards)}-shards"
    partial = folder / PARTIAL.replace("*", secrets.token_hex(8))
    partial.mkdir()
    try:
        cluster.call_shards("save", str(partial))
        partial.rename(target)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"every node must see {folder} as the same folder: {error}"
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    sync_folder(folder)
    cluster.call_directory("saved", str(target))
    for outdated in older:
        shutil.rmtree(outdated)


def newest(path: str | os.PathLike[str]) -> tuple[str, int]:
    """The folder of the last whole save, and its number of shards."""
    found = max(Path(path).expanduser().absolute().glob(WHOLE), default=None)
    if found is None:
        raise CheckpointError(f"{path}: this is not a folder that a RemoteBuffer has saved to")
    return str(found), int(found.name.split("-")[2])
