"""What a buffer and its writers share: a storage that may not exist yet."""

import os
import threading
from importlib import import_module

from relive._storage.footprint import Example, check_size
from relive._storage.host import HostStorage
from relive._storage.layout import Layout
from relive._storage.memory import Files, new_files
from relive._storage.protocol import Storage
from relive._storage.settings import Settings
from relive._storage.stacks import LARGE_LEAF
from relive._util.system import on_fork
from relive.errors import NotEnoughData, RateLimited, warn
from relive.schema import Schema

NEEDS_SCHEMA = (
    "a shared buffer needs its schema before another process gets it: pass schema=, or add a "
    "step first"
)


class LazyStorage:
    """The storage is built once the schema is known, which may be at the first add."""

    # Held only for a writer's first add, and to close. The kernel's lock does all else.
    setup_lock = threading.RLock()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.storage: Storage | None = None
        self.closed = False
        self.process = os.getpid()
        self.warnings: set[str] = set()  # those that have been given, and aren't repeated
        # An archive gives these two. Checkpoints keep the first, and a load is a new instance.
        self.lineage: str | None = None
        self.instance: str | None = None
        self.loaded_at: int | None = None  # the next id at that load
        if settings.compress:  # so that a missing codec shows now, and not at the first add
            import_module("relive._storage.codec")

    def build(self, schema: Schema, example: Example | None = None) -> Storage:
        """A new storage, which isn't yet this one's."""
        settings = self.settings
        layout = Layout(schema, settings)
        check_size(layout, settings, example)
        if settings.compress and not layout.frame_fields:
            warn(
                f"compress=True has no effect: it applies to observations of {LARGE_LEAF:,} bytes "
                "or more, and to those that frame_stack names"
            )
        with new_files(settings.scratch_dir, settings.shared) as files:
            return open_storage(schema, settings, layout, files)

    def if_built(self) -> Storage | None:
        """None until the schema is known. It raises if the buffer can't be used."""
        if self.closed:
            raise ValueError("the buffer is closed")
        if self.storage is None and self.settings.shared and os.getpid() != self.process:
            raise ValueError(NEEDS_SCHEMA)
        return self.storage

    def require(self) -> Storage:
        """For a draw, to which a buffer with no schema is an empty one."""
        if self.storage is None:
            self.if_built()
            raise (RateLimited if self.settings.limit else NotEnoughData)("the buffer is empty")
        return self.storage  # if it has been closed, the kernel will say so

    def close(self) -> None:
        with self.setup_lock:
            self.closed = True
        if self.storage:
            self.storage.close()


def open_storage(schema: Schema, settings: Settings, layout: Layout, files: Files) -> Storage:
    """A storage in these files, which are new or hold that of another process."""
    if settings.device is not None:
        from relive._storage.device import DeviceStorage

        return DeviceStorage(schema, settings, files)
    if settings.compress and layout.frame_fields:
        from relive._storage.compressed import CompressedStorage

        return CompressedStorage(schema, settings, layout, files)
    return HostStorage(schema, settings, layout, files)


# The thread that held the lock doesn't exist in a forked child.
on_fork(after_in_child=lambda: setattr(LazyStorage, "setup_lock", threading.RLock()))
