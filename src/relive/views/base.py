"""What every view has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from relive._combine import join_rows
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
    def read(self, storage: Storage, rows: int | Array, beta: float) -> Values:
        """Builds a batch's arrays. A read that fails must take back its draws.

        Args:
            storage: Of the buffer that is read.
            rows: How many steps the sampler is to draw, or the ids of the steps to take.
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
