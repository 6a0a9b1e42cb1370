"""Allocators. The kernel keeps everything in named flat arrays, and asks where each is to live."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

HEAP = -1


class Memory(ExitStack):
    """The heap. The kernel duplicates the descriptors that it gets, so ours may then be closed."""

    description = "of memory"

    def file_for(self, name: str) -> int:
        """The descriptor of a file for the kernel to map as the named array, or `HEAP`."""
        return HEAP

    def room(self) -> int:
        return memory_limit()


class ScratchMemory(Memory):
    """The bulk in files that have no name, so that even a killed process leaves none behind."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.description = f"free in {folder}"

    def file_for(self, name: str) -> int:
        if name not in ("rows", "frames"):  # indexes are small, and read at random all the time
            return HEAP
        try:
            return self.enter_context(tempfile.TemporaryFile(dir=self.folder)).fileno()
        except OSError as error:
            raise OSError(
                error.errno,
                f"scratch_dir must be a writable folder ({error.strerror})",
                str(self.folder),
            ) from None

    def room(self) -> int:
        return shutil.disk_usage(self.folder).free


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the least limit of the control groups that this process is in."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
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
