"""The state that a buffer shares with its writers and its checkpoints."""

import os
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TypeVar

from relive import _kernel
from relive._core.breaks import BreakCheck
from relive._core.collection_checks import LookBudget
from relive._core.footprint import Example, check_size
from relive._core.lineage import branched, new_lineage
from relive._core.memory import Files, new_files
from relive._core.row_format import RowFormat
from relive._core.saved import Bases
from relive._core.settings import Settings
from relive._core.stacks import LARGE_LEAF
from relive._core.storage import Storage
from relive._util.background import BackgroundSaves
from relive._util.system import on_fork
from relive._util.waiting import repeat_while_raising
from relive.errors import BufferFull, ChangedCopy, NotEnoughData, RateLimited, SchemaError, warn
from relive.schema import Schema

T = TypeVar("T")

NEEDS_SCHEMA = (
    "a shared buffer needs its schema before another process gets it: pass schema=, or add a "
    "step first"
)


class Core:
    """A buffer's settings, and its storage once the schema is known.

    Attributes:
        storage: None until the schema is known, which may be at the first add.
        own_streams: The streams of the buffer's own `add`, with which a loaded buffer goes on.
        looks: How often its writers' steps have been looked over for bugs of collection.
        bases: The incremental saves to which the next one can add.
        background: The saves in the background that have failed.
        lineage: Which steps it has in common with its checkpoints and copies.
        process: The process that owns it, or 0 if this one was sent a copy.
    """

    # Held only for a writer's first add, and to close. The kernel's lock does all else.
    setup_lock = threading.RLock()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.storage: Storage | None = None
        self.own_streams: _kernel.Streams | None = None
        self.closed = False
        self.process = os.getpid()
        self.looks = LookBudget()
        self._breaks = BreakCheck()
        self.bases = Bases()
        self.background = BackgroundSaves()
        self.lineage = new_lineage()
        self._turns: dict[int, threading.RLock] = {}
        if settings.compress:  # so that a missing codec shows now, and not at the first add
            import_module("relive._core.codec")

    @property
    def turn(self) -> threading.RLock:
        """Held during a save. A forked child has its own, since the holder doesn't exist there."""
        return self._turns.setdefault(os.getpid(), threading.RLock())

    def build(self, schema: Schema, example: Example | None = None) -> Storage:
        """A new storage. The caller assigns it to `storage` once nothing more can fail."""
        settings = self.settings
        if settings.max_uses and "uses" in schema.extras:
            raise SchemaError("uses: under max_uses, batches have this key. Rename the extra")
        row_format = RowFormat(schema, settings)
        check_size(row_format, settings, example)
        if settings.compress and not row_format.frame_fields:
            warn(
                f"compress=True has no effect: it applies to observations of {LARGE_LEAF:,} bytes "
                "or more, and to those that frame_stack names"
            )
        with new_files(settings.scratch_dir, settings.shared) as files:
            return open_storage(schema, settings, row_format, files)

    def if_built(self) -> Storage | None:
        """The storage, or None until the schema is known. Raises if the buffer can't be used."""
        if self.closed:
            raise ValueError("the buffer is closed")
        if self.storage is None and self.settings.shared and os.getpid() != self.process:
            raise ValueError(NEEDS_SCHEMA)
        return self.storage

    def require(self) -> Storage:
        """The storage, for a draw. A buffer with no schema counts as an empty one."""
        if self.storage is None:
            self.if_built()
            raise (RateLimited if self.settings.limit else NotEnoughData)("the buffer is empty")
        return self.storage  # if it has been closed, the kernel will say so

    def waiting(self, call: Callable[[], T]) -> T:
        """Makes an add or a draw, and waits where the rate limit or `when_full` says so."""
        limit, timeout = self.settings.limit, self.settings.timeout
        if limit:
            call = partial(repeat_while_raising, (RateLimited,), call, limit.timeout, limit)
        if self.settings.when_full != "wait":
            return call()
        return repeat_while_raising((BufferFull, NotEnoughData), call, timeout, 'when_full="wait"')

    def require_own(self) -> None:
        """Refuses a change to another process's buffer, as the kernel does with its own changes."""
        if os.getpid() != self.process and not self.settings.shared:
            raise ChangedCopy(_kernel.CHANGED_COPY)

    def mark_as_copy(self, number: int) -> None:
        self.process = 0
        if self.storage:
            self.storage.store.mark_as_copy(number)

    def adopt(self) -> None:
        if (storage := self.if_built()) is None:
            self.lineage = self.lineage if os.getpid() == self.process else new_lineage()
        elif storage.store.adopt():
            self.lineage = branched(self.lineage, storage.counts())
        self.process = os.getpid()

    def check_breaks(self, storage: Storage) -> None:
        """Called before a read that follows the links between steps."""
        if storage.store.mostly_breaks():
            self._breaks.before_read(storage)

    def close(self) -> None:
        with self.turn:
            with self.setup_lock:
                self.closed = True
            if self.storage:
                self.storage.close()
            self.background.raise_failure()


def open_storage(
    schema: Schema, settings: Settings, row_format: RowFormat, files: Files
) -> Storage:
    """A storage in these files, which are new or hold the storage of another process."""
    if settings.device is not None:
        from relive._core.device import DeviceStorage

        return DeviceStorage(schema, settings, files)
    if settings.compress and row_format.frame_fields:
        from relive._core.compressed import CompressedStorage

        return CompressedStorage(schema, settings, row_format, files)
    return Storage(schema, settings, row_format, files)


# The thread that held the lock doesn't exist in a forked child.
on_fork(after_in_child=lambda: setattr(Core, "setup_lock", threading.RLock()))
