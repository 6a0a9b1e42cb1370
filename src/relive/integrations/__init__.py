"""Adapters for other libraries, over the public API and `_internal`. The core imports none."""

from typing import Any, Protocol

from relive import Schema


class Recordable(Protocol):
    """What `record` can write to: a `Buffer` or a `RemoteBuffer`."""

    @property
    def schema(self) -> Schema | None: ...
    def writer(self) -> Any: ...
