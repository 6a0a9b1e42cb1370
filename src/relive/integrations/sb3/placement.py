"""Keeps a buffer where it was placed through SB3's saves and loads, which take no options."""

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
    """Stands for a buffer in a pickle, and unpickles as the buffer with its placement."""

    def __init__(self, buffer: relive.Buffer) -> None:
        self.buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        placement = _placement_of(self.buffer)
        if "scratch_dir" not in placement or "shared" in placement:
            # Left to itself, a shared buffer reaches another process without a copy.
            return _move, (self.buffer, placement)
        # From a checkpoint, the steps go back to the disk without a buffer in memory first.
        with tempfile.TemporaryDirectory(dir=_usable(placement["scratch_dir"])) as folder:
            self.buffer.save(path := Path(folder, "buffer"))
            return _restore, (path.read_bytes(), placement)


def _placement_of(buffer: relive.Buffer) -> dict[str, Any]:
    """The options that a checkpoint leaves out."""
    options = options_of(buffer)
    if options["scratch_dir"]:  # a pickled Path opens only on its own kind of system
        options["scratch_dir"] = str(options["scratch_dir"])
    return {name: options[name] for name in ("scratch_dir", "shared", "limit") if options[name]}


def _usable(folder: str | None) -> str | None:
    return folder if folder and os.path.isdir(folder) and os.access(folder, os.W_OK) else None


# Pickles name the next two functions, so they must stay here.


def _move(buffer: relive.Buffer, placement: dict[str, Any]) -> relive.Buffer:
    return buffer if _placement_of(buffer) == placement else _load(buffer.save, placement)


def _restore(checkpoint: bytes, placement: dict[str, Any]) -> relive.Buffer:
    return _load(lambda path: path.write_bytes(checkpoint), placement)


def _load(write: Callable[[Path], object], placement: dict[str, Any]) -> relive.Buffer:
    wanted = placement.get("scratch_dir")
    if (scratch_dir := _usable(wanted)) != wanted:
        warn(f"the buffer is loaded into memory, since its scratch_dir isn't writable: {wanted}")
    if placement.get("shared") and not CAN_SHARE:
        warn("the buffer is loaded as a private one, since shared=True needs Linux")
        placement = placement | {"shared": False}
    with tempfile.TemporaryDirectory(dir=scratch_dir) as folder:
        write(path := Path(folder, "buffer"))
        placement = placement | {"scratch_dir": scratch_dir}
        return relive.Buffer.load(path, **placement)
