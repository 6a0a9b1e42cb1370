"""Runs code once the user has imported a library, without importing it for them."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Calls `callback(module)` now if the module is loaded, and otherwise as soon as it is."""
    if sys.modules.get(name) is None:
        sys.meta_path.insert(0, _Watcher(name, callback))  # several watchers wrap one another
    else:
        callback(importlib.import_module(name))  # which waits, if another thread is loading it


class _Watcher:
    """A finder that leaves the finding to the others, and stands in for their loader once."""

    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self._name, self._callback = name, callback
        self._is_watching = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or not self._is_watching:
            return None
        self._is_watching = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_watching = True
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self, module: ModuleType) -> None:
        # It stays in `sys.meta_path`, where a removal could make another thread skip a finder.
        self._is_watching = False
        self._callback(module)


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
