"""Sequences of one-step rows, for recurrent agents and world models."""

from typing import Any

import numpy as np

from relive import _kernel
from relive._storage.protocol import Output, OutputKind, RowSet, Storage
from relive._util import arguments
from relive._util.casting import BOOL, FLOAT64, Array, cast, same_but_for_unit_axes, to_array
from relive._util.nests import Nest
from relive.views.plans import Names, batch_plan


def sequence_shape(
    length: int, burn_in: int, cross_episodes: bool, pad: bool
) -> _kernel.SequenceShape:
    length = arguments.integer("length", length, most=_kernel.MAX_SEQUENCE)
    return _kernel.SequenceShape(
        arguments.integer("burn_in", burn_in, least=0, most=_kernel.MAX_SEQUENCE - length),
        length,
        arguments.boolean("cross_episodes", cross_episodes),
        arguments.boolean("pad", pad),
    )


def sequence_plan(storage: Storage, names: Names, with_discount: bool) -> dict[str, Nest]:
    return batch_plan(storage, names, with_discount) | {
        "valid": Output(RowSet.FIRST, OutputKind.VALID),
        "is_first": Output(RowSet.FIRST, OutputKind.IS_FIRST),
        "is_last": Output(RowSet.FIRST, OutputKind.IS_LAST),
        "anchor_id": Output(RowSet.ANCHOR, OutputKind.ID),
    }


def sequence_priority(errors: Any, valid: Any, eta: float = 0.9) -> Array:
    """R2D2's error for each sequence, `(B,)`, to pass to `update_priorities` with `anchor_id`.

        eta * max |error| + (1 - eta) * mean |error|

    `errors` and `valid` are `(B, T)`, as arrays or tensors. Only valid steps count, whatever the
    others hold, and a sequence with none gives 0.
    """
    eta = arguments.number("eta", eta, most=1)
    errors, valid = to_array("errors", errors), cast("valid", to_array("valid", valid), BOOL)
    if valid.ndim != 2 or not same_but_for_unit_axes(errors.shape, valid.shape):
        raise ValueError(
            f"errors and valid must both have shape (B, T), got {errors.shape} and {valid.shape}"
        )
    sizes = np.where(valid, np.abs(errors.reshape(valid.shape).astype(FLOAT64)), 0)
    means = sizes.sum(axis=1) / np.maximum(valid.sum(axis=1), 1)
    mixed: Array = eta * sizes.max(axis=1, initial=0) + (1 - eta) * means
    return mixed
