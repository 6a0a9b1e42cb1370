"""Hands a shared storage to another process, through `multiprocessing`."""

import os
import sys
from contextlib import ExitStack
from multiprocessing import reduction
from typing import Any

from relive._core.core import NEEDS_SCHEMA, Core, open_storage
from relive._core.row_format import RowFormat


class SharedHandle:
    """What another process needs to attach to the buffer. One process may use it, once."""

    def __init__(self, core: Core) -> None:
        storage = core.if_built()
        if storage is None:
            raise ValueError(NEEDS_SCHEMA)
        self.settings, self.schema = storage.settings, storage.schema
        self.lineage = core.lineage
        self.files: dict[str, Any] = {}
        if sys.platform == "linux":  # `Settings` has refused any other
            self.files = {
                name: reduction.DupFd(file) for name, file in storage.store.files().items()
            }

    def attach(self) -> Core:
        with ExitStack() as opened:
            files = {}
            for name, file in self.files.items():
                files[name] = file.detach()
                opened.callback(os.close, files[name])
            core = Core(self.settings)
            core.lineage = self.lineage
            row_format = RowFormat(self.schema, self.settings)
            core.storage = open_storage(self.schema, self.settings, row_format, files)
        return core
