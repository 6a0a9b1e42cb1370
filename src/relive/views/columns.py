"""One field of many steps, as it is stored."""

from typing import Any

from relive._core.outputs import AnyRows, stored_output
from relive._core.storage import Storage
from relive._util.nests import Nest, at_path, map_leaves
from relive.views.plans import find_path


def read_column(storage: Storage, path: str, steps: AnyRows) -> Any:
    if not isinstance(path, str):
        raise TypeError(f"path must be a name such as 'obs/state', got {path!r}")
    return storage.batch_reader(_plan, path)(steps, 1, 0.0, 0.0, None)


def _plan(storage: Storage, path: str) -> Nest:
    fields = at_path(storage.fields, find_path("column", path, storage.fields))
    return map_leaves(stored_output, fields)
