"""Lets a process change its copy of a host's adapter, as it may change that of a stock buffer."""

from contextlib import suppress
from weakref import WeakSet

from relive import Buffer
from relive._util.system import on_fork
from relive.integrations._internal import options_of

_adapters: WeakSet[object] = WeakSet()


def adopt_everywhere(adapter: object) -> None:
    """Adopts the adapter's buffers, here and after any fork. Call it to build and to unpickle."""
    _adapters.add(adapter)
    _adopt(adapter)


def _adopt(adapter: object) -> None:
    for value in vars(adapter).values():
        if isinstance(value, Buffer) and not options_of(value)["shared"]:
            with suppress(ValueError):  # it is closed
                value.adopt()


def _in_the_child() -> None:
    for adapter in _adapters:
        _adopt(adapter)


on_fork(after_in_child=_in_the_child)
