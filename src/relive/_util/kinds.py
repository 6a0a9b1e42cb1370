"""Names for the kinds of array, which let a checker tell NumPy's batches from torch's."""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

if TYPE_CHECKING:
    import torch
    import typing_extensions

    # With the default, a plain `relive.Batch` in a user's annotation means any batch.
    Kind = typing_extensions.TypeVar("Kind", default=Any)
    Device: TypeAlias = torch.device | str | int
else:
    Kind = TypeVar("Kind")
    Device = Any
