"""Hands a shared storage to another process, through `multiprocessing`."""

import os
from contextlib import ExitStack
from multiprocessing import reduction

from relive.storage.contents import NEEDS_SCHEMA, Contents
from relive.storage.layout import Layout


class Invitation:
    """What another process needs to attach. It is good for one process, once."""

    def __init__(self, contents: Contents) -> None:
        storage = contents.existing()
        if storage is None:
            raise ValueError(NEEDS_SCHEMA)
        self.settings, self.schema = storage.settings, storage.schema
        self.files = {name: reduction.DupFd(file) for name, file in storage.store.files().items()}

    def accept(self) -> Contents:
        with ExitStack() as opened:
            files = {}
            for name, file in self.files.items():
                files[name] = file.detach()
                opened.callback(os.close, files[name])
            contents = Contents(self.settings)
            contents.storage = contents.open(self.schema, Layout(self.schema, self.settings), files)
        return contents
