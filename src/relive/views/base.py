"""What every view has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from relive import _kernel
from relive._combine import join_rows
from relive._core.outputs import Rows
from relive._core.storage import Storage
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.views.plans import check_batch_size

Values: TypeAlias = dict[Any, Nest]  # a batch's arrays, by key


class View(ABC):
    """A read's options, checked once, and the way to build a batch from drawn steps.

    A subclass is a frozen dataclass, so that views can be compared, and sent to Ray's shards. It
    must define `read`. The other methods suit a view whose arrays all lead with an axis of rows.
    A view that builds on n-step windows derives from `OfWindows`.
    """

    draws_episodes: ClassVar[bool] = False  # uniformly, and not through the buffer's sampler

    @abstractmethod
    def read(self, storage: Storage, rows: Rows, beta: float) -> Values:
        """Builds a batch's arrays. A read that fails must take back its draws.

        Args:
            storage: Of the buffer that is read.
            rows: The steps to draw or to take. Hand it to a read of the storage as it is.
            beta: The exponent of the importance weights.

        Returns:
            At least `id`, `weight` and, if the sampler drew by priorities, `probability`. If a row
            has several steps, `anchor_id` names the one that was drawn.
        """

    def join(self, parts: Sequence[Values], rows: Array) -> Values:
        """Takes `rows` of what several sources have read, as if those parts lay end to end."""
        values: Values = join_rows(parts, rows)
        return values

    def steps_in_rows(self, values: Values) -> Array:
        """How many steps each row counts as in `Stats.sampled`. Padding is no step."""
        ids = values["id"]
        steps: Array = np.count_nonzero(ids.reshape(len(ids), -1) >= 0, axis=1)
        return steps

    def check_size(self, count: int, field_bytes: Mapping[str, int]) -> int:
        """Returns the least bytes that `count` rows take, or refuses a batch that is too large."""
        return check_batch_size(count, sum(field_bytes.values()))

    def fetches(self, name: str) -> bool:
        """Whether a batch has any of this field or extra."""
        return True

    def per_row(self, values: Values, weights: Array) -> Array:
        """A value for each drawn step or episode, in the shape of the batch's `weight`."""
        return weights

    @property
    def needs_next_obs(self) -> bool:
        """Whether a last row that is no transition is absent from this view."""
        return self.fetches("next_obs")

    @property
    def needs(self) -> _kernel.Needs:
        """What a step must have, to be drawn for this view."""
        return _kernel.Needs(self.needs_next_obs, None, self.draws_episodes)

    @property
    def follows_links(self) -> bool:
        """Whether rows take from other steps. If most steps are breaks, a read then warns."""
        return True

    @property
    def draws_distinct_episodes(self) -> bool:
        """Whether no episode comes twice in a draw."""
        return False

    @property
    def why_unsplittable(self) -> str | None:
        """Why shards that each hold some episodes couldn't draw this as one buffer would."""
        return None

    def _set_options(self, **checked: Any) -> None:
        """Replaces a frozen dataclass's options by their checked, plain values."""
        vars(self).update(checked)
