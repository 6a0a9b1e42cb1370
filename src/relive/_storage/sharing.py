"""Hands a shared storage to another process, through `multiprocessing`."""

import os
import sys
from contextlib import ExitStack
from multiprocessing import reduction
from typing import Any

from relive._storage.layout import Layout
from relive._storage.lazy import NEEDS_SCHEMA, LazyStorage, open_storage


class SharedHandle:
    """What another process needs to attach. It is good for one process, once."""

    def __init__(self, lazy: LazyStorage) -> None:
        storage = lazy.if_built()
        if storage is None:
            raise ValueError(NEEDS_SCHEMA)
        self.settings, self.schema = storage.settings, storage.schema
        self.files: dict[str, Any] = {}
        if sys.platform == "linux":  # `Settings` has refused any other
            self.files = {name: reduction.DupFd(file) for name, file in storage.files().items()}

    def attach(self) -> LazyStorage:
        with ExitStack() as opened:
            files = {}
            for name, file in self.files.items():
                files[name] = file.detach()
                opened.callback(os.close, files[name])
            lazy = LazyStorage(self.settings)
            layout = Layout(self.schema, self.settings)
            lazy.storage = open_storage(self.schema, self.settings, layout, files)
        return lazy
