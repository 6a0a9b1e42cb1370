"""Whole episodes in one batch, padded to one length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from relive._core.outputs import Rows
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import Array, is_tensor
from relive._util.nests import leaves, map_leaves
from relive.ragged import Ragged, offsets_of, spread
from relive.views.base import Values, View
from relive.views.episodes import WholeEpisodes
from relive.views.hindsight import Relabelled
from relive.views.plans import check_batch_size
from relive.views.retry import expect_stored, retry_if_evicted
from relive.views.sequences import Sequences


@dataclass(frozen=True)
class PaddedEpisodes(WholeEpisodes):
    """A row is the sequence that an episode's first step anchors."""

    length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is not None:
            self._set_options(length=arguments.integer("length", self.length))

    def read(self, storage: Storage, rows: Rows, beta: float) -> Values:
        return retry_if_evicted(storage, partial(self._read_once, storage, rows))

    def join(self, parts: Sequence[Values], rows: Array) -> Values:
        """Each source has padded its episodes only to the longest of its own."""
        width = max(part["id"].shape[1] for part in parts)
        if self.length is None and len(rows) < sum(len(part["id"]) for part in parts):
            width = int(np.concatenate([self.steps_in_rows(part) for part in parts])[rows].max())
        check_batch_size(len(rows) * width, _bytes_per_step(parts[0]))
        return View.join(self, [_with_width(part, width) for part in parts], rows)

    def steps_in_rows(self, values: Values) -> Array:
        return View.steps_in_rows(self, values)

    def per_row(self, values: Values, weights: Array) -> Array:
        return weights

    def check_size(self, count: int, field_bytes: Mapping[str, int]) -> int:
        return self.windows.check_size(count * (self.length or 1), field_bytes)

    def _read_once(self, storage: Storage, rows: Rows) -> Values:
        first_ids, lengths, uses = self._pick(storage, rows, lists_steps=False)
        longest = int(lengths.max())
        if self.length is not None and longest > self.length:
            raise ValueError(
                f"a drawn episode has {longest:,} steps, which is more than "
                f"length={self.length:,}. Leave length out, or cut episodes with sample_sequences"
            )
        sequences = Sequences(self.windows, self.length or longest)
        values = expect_stored(lambda: sequences.read(storage, first_ids, 0.0))
        values.pop("probability", None)  # the sampler had no part in the draw
        if len(uses):
            values |= storage.deliver({"uses": uses[offsets_of(lengths)[:-1]]})
        if isinstance(self.windows, Relabelled):
            self._relabel(storage, values)
        return values

    def _relabel(self, storage: Storage, values: Values) -> None:
        """Reads the steps again under hindsight, and puts them in their places."""
        ids = storage.to_host(values["id"]).ravel()
        places = np.flatnonzero(ids >= 0)
        steps = expect_stored(lambda: self.windows.read(storage, ids[places], 0.0))
        values["relabelled"] = values["valid"] & False

        per_episode = {"weight", "uses"} if storage.settings.max_uses else {"weight"}

        def put(sequences: Any, source: Any) -> None:
            count, width, *shape = sequences.shape
            if not isinstance(sequences, Ragged):
                sequences = sequences.reshape(count * width, *shape)
            storage.set_rows(sequences, places, source)

        for key in values.keys() & steps.keys() - per_episode:
            map_leaves(put, values[key], steps[key])


def _bytes_per_step(values: Values) -> int:
    arrays = (leaf for leaf in leaves(values) if not isinstance(leaf, Ragged) and leaf.ndim > 1)
    return sum(array[0, :1].nbytes for array in arrays)


def _with_width(values: Values, width: int) -> Values:
    """The same rows, with their axis of time shortened or padded."""
    if values["id"].shape[1] == width:
        return values

    def resized(leaf: Any) -> Any:
        if len(leaf.shape) < 2:  # it has a value for each episode
            return leaf
        leaf = leaf[:, :width]
        count, kept, *shape = leaf.shape
        if is_tensor(leaf):
            padded = leaf.new_zeros(count, width, *shape)
            padded[:, :kept] = leaf
            return padded
        is_kept = np.broadcast_to(np.arange(width) < kept, (count, width))
        return spread(leaf.reshape((count * kept, *shape)), is_kept)

    # The padding of ids is -1, and that of all else is 0.
    ids = {key: resized(values[key] + 1) - 1 for key in values.keys() & {"id", "local_id"}}
    return dict(map_leaves(resized, values)) | ids
