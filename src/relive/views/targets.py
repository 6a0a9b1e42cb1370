"""The target of a temporal-difference update."""

from typing import Any

import numpy as np

from relive._util.casting import is_tensor, to_array
from relive.batch import Batch


def td_target(batch: Batch, next_value: Any) -> Any:
    """`reward + discount * next_value`, in the shape of `batch.reward`, for NumPy, torch or JAX.

    `next_value` has that shape too: `(B,)`, or `(B, N)` for a vector reward, with a time axis for
    sequences. For a scalar reward it may end in an axis of size 1, as a critic's output does. Where
    `discount` is 0 the target is the reward, even if `next_value` is NaN or infinite there, as the
    maximum over no legal actions is. The same holds for an agent of a joint step that isn't
    `next_alive`.

    Raises:
        ValueError: `next_value` has any other shape, which would broadcast into a wrong target.
    """
    reward, discount = batch["reward"], batch["discount"]
    alive = batch["next_alive"] if "next_alive" in batch else None  # noqa: SIM401 (quicker)
    if alive is not None and reward.ndim == discount.ndim + 1 and _is_mask_of(alive, reward):
        discount = discount[..., None] * alive
    if is_tensor(next_value) or is_tensor(reward):
        import torch

        library: Any = torch
        device = (next_value if is_tensor(next_value) else reward).device
        reward, discount, next_value = (
            x if is_tensor(x) else torch.as_tensor(x, device=device)
            for x in (reward, discount, next_value)
        )
    else:
        if not hasattr(next_value, "shape"):
            next_value = to_array("next_value", next_value)
        others = (x for x in (next_value, reward) if not isinstance(x, np.ndarray | np.generic))
        library = next((x.__array_namespace__() for x in others), np)

    shape, given = tuple(reward.shape), tuple(next_value.shape)
    if (rows := tuple(discount.shape)) not in (shape, shape[:-1]):
        raise ValueError(f"discount: expected a value for each row of {shape}, got {rows}")
    if reward.ndim > discount.ndim:
        discount = discount[..., None]
    elif given == (*shape, 1) and batch["discount"].ndim == reward.ndim:
        next_value = next_value[..., 0]
    if tuple(next_value.shape) != shape:
        raise ValueError(f"next_value: expected the reward's shape {shape}, got {given}")
    return reward + discount * library.where(discount == 0, 0, next_value)


def _is_mask_of(values: Any, reward: Any) -> bool:
    """An extra of that name may be anything else."""
    return getattr(values, "shape", None) == reward.shape and "bool" in str(values.dtype)
