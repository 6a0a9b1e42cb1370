"""What a buffer and its writers share: a storage that may not exist yet."""

import os
import threading

from relive.errors import HeldBack, NotEnoughData, warn
from relive.schema import Schema
from relive.storage.footprint import Example, check_size
from relive.storage.host import Storage
from relive.storage.layout import Layout
from relive.storage.memory import Files, new_files
from relive.storage.settings import Settings
from relive.storage.stacks import LARGE_LEAF

NEEDS_SCHEMA = (
    "a shared buffer needs its schema before another process gets it: pass schema=, or add a "
    "step first"
)


class Contents:
    """The storage is built once the schema is known, which may be at the first add."""

    # Held only while a writer binds to a storage. From then on the kernel's lock does everything.
    binding = threading.RLock()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.storage: Storage | None = None
        self.closed = False
        self.process = os.getpid()
        self._kind = Storage
        if settings.compress:  # the codec is imported now, so that a missing one shows early
            from relive.storage.compressed import CompressedStorage

            self._kind = CompressedStorage
        elif settings.device is not None:
            from relive.storage.device import DeviceStorage

            self._kind = DeviceStorage

    def build(self, schema: Schema, example: Example | None = None) -> Storage:
        settings = self.settings
        layout = Layout(schema, settings)
        check_size(layout, settings, example)
        if settings.compress and not layout.channels:
            warn(
                f"compress=True has no effect: it applies to observations of {LARGE_LEAF:,} bytes "
                "or more, and to those that frame_stack names"
            )
        with new_files(settings.scratch_dir, settings.shared) as files:
            return self.open(schema, layout, files)

    def open(self, schema: Schema, layout: Layout, files: Files) -> Storage:
        """A storage in these files, which are new or hold that of another process."""
        kind = Storage if self.settings.compress and not layout.channels else self._kind
        return kind(schema, self.settings, layout, files)

    def existing(self) -> Storage | None:
        if self.closed:
            raise ValueError("the buffer is closed")
        if self.storage is None and self.settings.shared and os.getpid() != self.process:
            raise ValueError(NEEDS_SCHEMA)
        return self.storage

    def for_draw(self) -> Storage:
        if self.storage is None:
            self.existing()
            raise (HeldBack if self.settings.limit else NotEnoughData)("the buffer is empty")
        return self.storage  # if it has been closed, the kernel will say so

    def close(self) -> None:
        with self.binding:
            self.closed = True
        if self.storage:
            self.storage.close()


# The thread that held the lock doesn't exist in a forked child.
os.register_at_fork(after_in_child=lambda: setattr(Contents, "binding", threading.RLock()))
