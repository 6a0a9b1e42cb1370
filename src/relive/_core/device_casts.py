"""The casting rule, for values that are on the device already."""

from collections.abc import Mapping
from typing import Any

import torch

from relive._util.casting import BOOL
from relive._util.transfer import torch_dtype
from relive.errors import SchemaError
from relive.schema import Field


def cast_on_device(field: Field, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The value in the field's dtype and, if that is another, whether anything was lost."""
    dtype = torch_dtype(field.dtype)
    if value.dtype == dtype:
        return value, None
    result = value.to(dtype)
    if value.is_floating_point() and dtype.is_floating_point:
        return result, (result.isinf() & value.isfinite()).any()
    lost = (result.to(value.dtype) != value) | ((result.float() < 0) != (value.float() < 0))
    real, whole = (value, result) if value.is_floating_point() else (result, value)
    if real.is_floating_point() and whole.dtype != torch.bool:
        # Past the integers' range, a cast may saturate and so survive the round trip. The bound is
        # a power of two, which float32 holds: some devices have no float64.
        real = real if real.dtype == torch.float64 else real.float()
        lost |= ~real.isfinite() | (real >= torch.iinfo(whole.dtype).max + 1.0)
    return result, lost.any()


def refuse_losses(losses: Mapping[Field, Any]) -> None:
    for field, lost in losses.items():
        if lost:
            expected = "0 or 1" if field.dtype == BOOL else f"values that {field.dtype} can hold"
            raise SchemaError(f"{field.name}: expected {expected}, got others")
