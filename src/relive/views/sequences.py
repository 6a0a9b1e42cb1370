"""Sequences of rows, for recurrent agents and world models."""

from typing import Any

import numpy as np

from relive import _kernel
from relive._storage.protocol import Output, OutputKind, RowSet, Storage
from relive._util import arguments
from relive._util.casting import BOOL, FLOAT64, Array, cast, same_but_for_unit_axes, to_array
from relive._util.nests import Nest, map_leaves
from relive.views.nstep import WindowOptions
from relive.views.plans import Names, Plan
from relive.views.retry import retry_if_evicted


class SequenceOptions:
    """The options of a read of sequences, checked."""

    __slots__ = ("is_arrival", "shape", "windows")

    def __init__(
        self,
        length: int,
        burn_in: int,
        cross_episodes: bool,
        pad: bool,
        align: str,
        windows: WindowOptions,
    ) -> None:
        self.is_arrival = arguments.choice("align", align, ("departure", "arrival")) == "arrival"
        self.windows = windows
        length = arguments.integer("length", length, most=_kernel.MAX_SEQUENCE)
        self.shape = _kernel.SequenceShape(
            arguments.integer("burn_in", burn_in, least=0, most=_kernel.MAX_SEQUENCE - length),
            length,
            arguments.boolean("cross_episodes", cross_episodes),
            arguments.boolean("pad", pad),
            self.is_arrival,
        )
        if self.is_arrival and windows.n_step > 1:
            raise ValueError(
                'align="arrival" can\'t go with n_step: its rows look back at the one step that '
                "led to an observation, and a window looks ahead"
            )
        if self.is_arrival and "next_obs" in (windows.names or ()):
            raise ValueError("fields: arrival rows have no 'next_obs', since that is their 'obs'")

    def read(self, storage: Storage, steps: int | Array, beta: float) -> Nest:
        """Draws so many sequences, or builds them around these ids."""
        windows = self.windows
        plan = _plan, windows.plan, windows.names, windows.has_gamma, self.is_arrival
        request = steps, windows.n_step, windows.gamma, beta, self.shape

        def read_transformed() -> Nest:
            windows.transform_padded(values := storage.reader(*plan)(*request))
            return storage.deliver(values)

        if windows.transform is None:
            return storage.batch_reader(*plan)(*request)
        return retry_if_evicted(storage, read_transformed)


def _plan(
    storage: Storage, of_rows: Plan, names: Names, with_discount: bool, is_arrival: bool
) -> Nest:
    plan = of_rows(storage, names, with_discount) | {
        "valid": Output(RowSet.FIRST, OutputKind.VALID),
        "is_first": Output(RowSet.FIRST, OutputKind.IS_FIRST),
        "is_last": Output(RowSet.FIRST, OutputKind.IS_LAST),
        "anchor_id": Output(RowSet.ANCHOR, OutputKind.ID),
    }
    if is_arrival:
        plan.pop("next_obs", None)
    if is_arrival and "obs" in plan:
        plan["obs"] = map_leaves(
            lambda after, before: Output(RowSet.FIRST, after, front=before),
            storage.fields["next_obs"],
            storage.fields["obs"],
        )
    return plan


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
