"""Whole episodes, each as a batch of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from relive import _kernel
from relive._core.outputs import Rows
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import Array
from relive.batch import Batch
from relive.ragged import offsets_of
from relive.views.base import Values
from relive.views.plans import OTHER_BYTES_PER_STEP
from relive.views.retry import expect_stored, retry_if_evicted
from relive.views.windows import OfWindows

_LENGTHS = ("lengths",)  # a key that no extra can have


class Episodes(NamedTuple):
    """One entry for each episode that has ended and is stored whole, oldest first.

    `total_reward` is the undiscounted return as float64, with an axis more for vector rewards.
    """

    first_id: Array
    length: Array
    total_reward: Array


@dataclass(frozen=True)
class WholeEpisodes(OfWindows):
    """A row is an episode. The `windows` of its steps lie end to end, until `split` parts them."""

    draws_episodes: ClassVar[bool] = True
    replace: bool = False

    def __post_init__(self) -> None:
        self._set_options(replace=arguments.boolean("replace", self.replace))

    def read(self, storage: Storage, rows: Rows, beta: float) -> Values:
        """A mere id stands for the stored part of its episode."""

        def read() -> Values:
            ids, lengths, uses = self._pick(storage, rows, lists_steps=True)
            values = expect_stored(lambda: self.windows.read(storage, ids, 0.0))
            if len(uses):
                values |= storage.deliver({"uses": uses})
            return values | {_LENGTHS: lengths}

        return retry_if_evicted(storage, read)

    def join(self, parts: Sequence[Values], rows: Array) -> Values:
        lengths = np.concatenate([part[_LENGTHS] for part in parts])
        starts, lengths = offsets_of(lengths)[rows], lengths[rows]
        steps = (starts - offsets_of(lengths)[:-1]).repeat(lengths) + np.arange(lengths.sum())
        return super().join([_without_lengths(part) for part in parts], steps) | {_LENGTHS: lengths}

    def end_to_end(self, values: Values) -> Batch[Any]:
        return Batch(_without_lengths(values))

    def split(self, values: Values) -> list[Batch[Any]]:
        steps = self.end_to_end(values)
        return [steps[start:end] for start, end in pairwise(offsets_of(values[_LENGTHS]).tolist())]

    def steps_in_rows(self, values: Values) -> Array:
        lengths: Array = values[_LENGTHS]
        return lengths

    def per_row(self, values: Values, weights: Array) -> Array:
        return weights.repeat(values[_LENGTHS])

    @property
    def draws_distinct_episodes(self) -> bool:
        return not self.replace

    def _pick(self, storage: Storage, rows: Rows, lists_steps: bool) -> tuple[Array, Array, Array]:
        """The episodes' steps or only their first ones, their lengths, and their steps' uses.

        The uses are empty unless this is a draw under `max_uses`.
        """
        if isinstance(rows, np.ndarray):
            ids, lengths = _kernel.episode_steps(storage.store, rows, False)
            return ids if lists_steps else ids[offsets_of(lengths)[:-1]], lengths, ids[:0]
        step_bytes = self.windows.wanted.bytes_per_step(storage.field_bytes)
        most = _kernel.MAX_BATCH_BYTES // (step_bytes + OTHER_BYTES_PER_STEP)
        return _kernel.pick_episodes(
            storage.store, rows, self.needs_next_obs, self.replace, most, lists_steps
        )


def _without_lengths(values: Values) -> Values:
    return {key: nest for key, nest in values.items() if key != _LENGTHS}
