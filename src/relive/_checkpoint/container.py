"""What a reader needs from a checkpoint, whether that is a file or a folder."""

from typing import Any, Protocol

import numpy as np

from relive._checkpoint.manifest import Manifest
from relive._checkpoint.pieces import Column


class Container(Protocol):
    manifest: Manifest
    size: int  # in bytes
    evicted: int  # evicted steps at a folder's start, for which a log's `references` has rows

    def column(
        self, name: str, dtype: np.dtype[Any], rows: int | None, shape: tuple[int, ...] = ()
    ) -> Column:
        """Opens a member, which must be `dtype[rows, *shape]`. `rows=None` allows any number."""
