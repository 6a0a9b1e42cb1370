"""Keeps a buffer in its `scratch_dir` through SB3's saves and loads, which take no options."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import relive
from relive._kernel import CAN_SHARE
from relive.errors import warn
from relive.integrations._internal import options_of


class Postponed:
    """Stands for a buffer whose `scratch_dir` is missing, and tries again to build it on use."""

    def __init__(self, adapter: Any, options: dict[str, Any]) -> None:
        self._adapter, self._options = adapter, options

    def _built(self) -> Any:
        if self._adapter.buffer is self:
            self._adapter.buffer = relive.Buffer(**self._options)
        return self._adapter.buffer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copying and pickling probe for hooks
            raise AttributeError(name)
        return getattr(self._built(), name)

    def __len__(self) -> int:
        return len(self._built())


class Placed:
    """Stands in a pickle for a buffer with a `scratch_dir`, which a checkpoint leaves out."""

    def __init__(self, buffer: relive.Buffer) -> None:
        self.buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        options = _plain_options(self.buffer)
        placement = {"scratch_dir": options["scratch_dir"]}
        if options["shared"]:
            # Left to itself, a shared buffer reaches another process without a copy.
            return _move, (self.buffer, placement)
        # From a checkpoint, the steps go back to the disk without a buffer in memory first.
        with tempfile.TemporaryDirectory(dir=_usable(placement["scratch_dir"])) as folder:
            self.buffer.save(path := Path(folder, "buffer"))
            return _restore, (path.read_bytes(), placement)


def _plain_options(buffer: relive.Buffer) -> dict[str, Any]:
    """Has `scratch_dir` as a string, since a pickled Path opens only on its own kind of system."""
    options = options_of(buffer)
    return options | {"scratch_dir": options["scratch_dir"] and str(options["scratch_dir"])}


def _usable(folder: str | None) -> str | None:
    return folder if folder and os.path.isdir(folder) and os.access(folder, os.W_OK) else None


# Pickles name the next two functions, so they must stay here. In those of release 0.1, `placement`
# may also have `shared` and `limit`.


def _move(buffer: relive.Buffer, placement: dict[str, Any]) -> relive.Buffer:
    is_in_place = placement.items() <= _plain_options(buffer).items()
    return buffer if is_in_place else _load(buffer.save, placement)


def _restore(checkpoint: bytes, placement: dict[str, Any]) -> relive.Buffer:
    return _load(lambda path: path.write_bytes(checkpoint), placement)


def _load(write: Callable[[Path], object], placement: dict[str, Any]) -> relive.Buffer:
    wanted = placement.get("scratch_dir")
    if (scratch_dir := _usable(wanted)) != wanted:
        warn(f"the buffer is loaded into memory, since its scratch_dir isn't writable: {wanted}")
    if not CAN_SHARE:
        placement = placement | {"shared": False}
    with tempfile.TemporaryDirectory(dir=scratch_dir) as folder:
        write(path := Path(folder, "buffer"))
        placement = placement | {"scratch_dir": scratch_dir}
        return relive.Buffer.load(path, **placement)
