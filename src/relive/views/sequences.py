"""Sequences of rows, for recurrent agents and world models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from relive import _kernel
from relive._core.outputs import Output, OutputKind, Rows, RowSet
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import BOOL, FLOAT64, Array, cast, same_but_for_unit_axes, to_array
from relive._util.nests import Nest, at_path, map_leaves
from relive.views.base import Values
from relive.views.plans import Plan
from relive.views.retry import retry_if_evicted
from relive.views.wanted import Wanted, field_of
from relive.views.windows import OfWindows


@dataclass(frozen=True)
class Sequences(OfWindows):
    """For each drawn step, the `windows` of the `burn_in + length` steps around it."""

    length: int
    burn_in: int = 0
    cross_episodes: bool = False
    pad: bool = True
    align: Literal["departure", "arrival"] = "departure"

    def __post_init__(self) -> None:
        length = arguments.integer("length", self.length, most=_kernel.MAX_SEQUENCE)
        self._set_options(
            length=length,
            burn_in=arguments.integer("burn_in", self.burn_in, 0, _kernel.MAX_SEQUENCE - length),
            cross_episodes=arguments.boolean("cross_episodes", self.cross_episodes),
            pad=arguments.boolean("pad", self.pad),
        )
        if arguments.choice("align", self.align, ("departure", "arrival")) == "departure":
            return
        if self.windows.n_step > 1:
            raise ValueError(
                'align="arrival" can\'t go with n_step: its rows look back at the one step that '
                "led to an observation, and a window looks ahead"
            )
        if "next_obs" in map(field_of, self.windows.fields or ()):
            raise ValueError("fields: arrival rows have no 'next_obs', since that is their 'obs'")

    def read(self, storage: Storage, rows: Rows, beta: float) -> Values:
        windows, needs_next_obs = self.windows, self.needs_next_obs
        plan = _plan, windows.plan, windows.wanted, self.align == "arrival"
        request = rows, windows.n_step, windows.gamma or 0.0, beta, self._shape()
        if windows.reward_transform is None:
            values: Values = storage.batch_reader(*plan, needs_next_obs=needs_next_obs)(*request)
            return values

        def read_transformed() -> Values:
            values = storage.reader(*plan, needs_next_obs=needs_next_obs)(*request)
            windows.sum_rewards(values)
            return storage.deliver(values)

        return retry_if_evicted(storage, read_transformed)

    def check_size(self, count: int, field_bytes: Mapping[str, int]) -> int:
        return self.windows.check_size(count * (self.burn_in + self.length), field_bytes)

    @property
    def needs_next_obs(self) -> bool:
        return self.align == "arrival" or self.windows.needs_next_obs

    @property
    def needs(self) -> _kernel.Needs:
        return _kernel.Needs(self.needs_next_obs, None if self.pad else self._shape(), False)

    @property
    def follows_links(self) -> bool:
        return self.burn_in + self.length > 1 or self.windows.follows_links

    @property
    def why_unsplittable(self) -> str | None:
        return None if self.pad else "under pad=False a shard's share of a batch is unknown"

    def _shape(self) -> _kernel.SequenceShape:
        return _kernel.SequenceShape(
            self.burn_in, self.length, self.cross_episodes, self.pad, self.align == "arrival"
        )


def _plan(storage: Storage, of_rows: Plan, wanted: Wanted, is_arrival: bool) -> Nest:
    plan = of_rows(storage, wanted) | {
        "valid": Output(RowSet.FIRST, OutputKind.VALID),
        "is_first": Output(RowSet.FIRST, OutputKind.IS_FIRST),
        "is_last": Output(RowSet.FIRST, OutputKind.IS_LAST),
        "anchor_id": Output(RowSet.ANCHOR, OutputKind.ID),
    }
    if is_arrival:
        plan.pop("next_obs", None)
    if is_arrival and "obs" in plan:
        # The kernel fills an opening row from the other side of its step, which is `obs`.
        fields = storage.fields
        plan["obs"] = map_leaves(
            lambda output: Output(RowSet.FIRST, at_path(fields["next_obs"], output.what.path[1:])),
            plan["obs"],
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
