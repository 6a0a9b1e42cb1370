"""The casting rule, for values that are on the device already."""

from typing import Any

import numpy as np
import torch

from relive._storage.device_rows import torch_dtype
from relive._util.casting import BOOL
from relive.errors import SchemaError
from relive.schema import Field


class DeviceCasts:
    """Casts on the device. Whether each kept its values is learnt in the call's one transfer."""

    def __init__(self) -> None:
        self._losses: dict[Field, torch.Tensor] = {}

    def cast(self, field: Field, value: Any) -> Any:
        dtype = torch_dtype(field)
        if not isinstance(value, torch.Tensor) or value.dtype == dtype:
            return value
        result = value.to(dtype)
        if value.is_floating_point() and dtype.is_floating_point:
            lost = result.isinf() & value.isfinite()
        else:
            lost = (result.to(value.dtype) != value) | ((result.float() < 0) != (value.float() < 0))
            real, whole = (value, result) if value.is_floating_point() else (result, value)
            if real.is_floating_point() and whole.dtype != torch.bool:
                # Past the integers' range, a cast may saturate and so survive the round trip.
                lost |= ~real.isfinite() | (real.double() >= torch.iinfo(whole.dtype).max + 1.0)
        self._losses[field] = lost.any()
        return result

    def fetch(self, wanted: dict[Any, Any]) -> dict[Any, Any]:
        """Brings float32 and bool tensors to the host, or raises if a cast lost something."""
        tensors = {key: value for key, value in wanted.items() if isinstance(value, torch.Tensor)}
        parts = [part.reshape(-1).float() for part in (*tensors.values(), *self._losses.values())]
        flat = torch.cat(parts).cpu().numpy() if parts else np.empty(0)
        *chunks, losses = np.split(
            flat, np.cumsum([t.numel() for t in tensors.values()], dtype=int)
        )
        for field, lost in zip(self._losses, losses, strict=True):
            if lost:
                expected = (
                    "0 or 1" if field.dtype == BOOL else f"values that {field.dtype} can hold"
                )
                raise SchemaError(f"{field.name}: expected {expected}, got others")
        return wanted | {
            key: chunk != 0 if tensor.dtype == torch.bool else chunk
            for (key, tensor), chunk in zip(tensors.items(), chunks, strict=True)
        }
