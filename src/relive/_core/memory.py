"""Where the kernel's named arrays live: on the heap, in scratch files or in shared memory."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from relive import _kernel
from relive._util.system import physical_memory

Files: TypeAlias = dict[str, int]  # an array's name, or "shared" for all the rest, and a descriptor


@contextmanager
def new_files(scratch_dir: Path | None, shared: bool) -> Iterator[Files]:
    """None of them has a name, so the system frees each with its last user, even a killed one.

    The kernel duplicates the descriptors that it is given.
    """
    files = {}
    with ExitStack() as opened:
        if shared:
            files["shared"] = _kernel.create_shared_file()
            opened.callback(os.close, files["shared"])
        for name in ("rows", "frames", "items") if scratch_dir else ():  # indexes are always hot
            try:
                files[name] = opened.enter_context(tempfile.TemporaryFile(dir=scratch_dir)).fileno()
            except OSError as error:
                reason = f"scratch_dir must be a writable folder ({error.strerror})"
                raise OSError(error.errno, reason, str(scratch_dir)) from None
        yield files


def available_bytes(scratch_dir: Path | None) -> tuple[int, str]:
    """The bytes that a buffer can grow to, and the words for where they are."""
    if scratch_dir is None:
        return memory_limit(), "of memory"
    return shutil.disk_usage(scratch_dir).free, f"free in {scratch_dir}"


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the least limit of the control groups that this process is in."""
    limits = [physical_memory()]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 2 names no controller, and version 1 has a tree for each.
        tree, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        if tree in controllers.split(","):
            inner = PurePosixPath(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                limit = _text(root / "sys/fs/cgroup" / tree / folder / file).strip()
                limits += [int(limit)] if limit.isdigit() else []
    return min(limits)


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
