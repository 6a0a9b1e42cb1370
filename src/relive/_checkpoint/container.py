"""What a checkpoint's file and its folder have in common, for those who read them."""

from typing import Any, Protocol

import numpy as np

from relive._checkpoint.manifest import Manifest
from relive._checkpoint.pieces import Column


class Container(Protocol):
    manifest: Manifest
    size: int  # in bytes
    evicted: int  # steps in front of the stored ones, which only a log's `references` still show

    def column(
        self, name: str, dtype: np.dtype[Any], rows: int | None, shape: tuple[int, ...] = ()
    ) -> Column:
        """The member must have this dtype and the shape `(rows, *shape)`. None is any number."""
