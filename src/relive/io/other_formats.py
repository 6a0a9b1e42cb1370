"""Names the formats that relive doesn't read, so that a refusal can give the way in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relive.io.messages import WAY_IN

RLDS = "TFRecord data, such as RLDS"
JSON = "JSON, such as RLlib's output"
# The files that give a folder's format away. The first match counts.
FOLDERS = {
    "*.tfrecord*": RLDS,
    "*/*.tfrecord*": RLDS,
    "storage_metadata.json": "a storage of TorchRL's",
    "*/storage_metadata.json": "a replay buffer of TorchRL's",
    "*.memmap": "a TensorDict, such as TorchRL's",
    "output-*.json": JSON,
}


def refusal(name: str) -> ValueError:
    return ValueError(f"this is {name}, which relive doesn't read. {WAY_IN}")


def refuse_other_file(path: Path) -> None:
    """Refuses a file whose format `kind_of` didn't know, if it can be named."""
    if ".tfrecord" in path.name.lower():
        raise refusal(RLDS)
    with path.open("rb") as file:
        start = file.read(1024).lstrip()
    if start.startswith(b"\x93NUMPY"):
        raise refusal("a single NumPy array")
    if start.startswith((b"{", b"[")):
        raise refusal(JSON)


def refuse_other_folder(folder: Path) -> None:
    for pattern, name in FOLDERS.items():
        if any(folder.glob(pattern)):
            raise refusal(name)


def refuse_other_groups(tree: Mapping[str, Any]) -> None:
    if isinstance(tree.get("_meta"), Mapping):
        raise refusal("a replay buffer of Tianshou's")
