"""Reading steps: the methods of a buffer that return batches."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from relive import arguments
from relive.batch import Batch
from relive.casting import Array, same_but_for_unit_axes, to_ids
from relive.errors import HeldBack, NotEnoughData, NotStored, SchemaError, warn
from relive.pacing import when_admitted
from relive.prefetch import Prefetching
from relive.samplers.base import resolve_beta
from relive.storage.contents import Contents
from relive.storage.host import Storage
from relive.views.attempts import attempt
from relive.views.episodes import Episodes, draw_episodes, read_episode, tabulate
from relive.views.hindsight import Hindsight, Relabeller
from relive.views.nstep import RewardTransform, Windows
from relive.views.sequences import sequence_plan, sequence_shape


class Reading(Prefetching):
    _contents: Contents
    _warned_of_breaks = False
    _relabeller: Relabeller | None = None  # the next read is likely to want it too

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        hindsight: Hindsight | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draws steps with the buffer's sampler, and builds a window of k steps from each.

        k is `n_step`, or less where the episode ends or no later step is stored yet. For a window
        that starts at step t, the target is `reward + discount * V(next_obs)`, with

            reward = sum of gamma^i r(t + i) for i < k
            discount = gamma^k, or 0 if the last step terminated

        `obs`, `action`, the extras and `id` are those of step t. `next_obs`, `terminated`,
        `truncated` and extras named `next_*` are those of the last step. `steps` is k.

        Args:
            batch_size: The number of rows.
            n_step: The most steps in a window.
            gamma: The discount. Without it `n_step` must be 1, and the batch has no `discount`.
            beta: The exponent of the importance weights, in place of the sampler's.
            hindsight: Relabels rows with goals that were reached.
            reward_transform: Maps an array of single rewards, before they are summed.
            fields: Which of `obs`, `action`, `next_obs` and the extras to fetch. By default, all.

        Raises:
            NotEnoughData: The buffer doesn't hold enough to draw from.
        """
        count = arguments.integer("batch_size", batch_size)
        settings = self._contents.settings
        exponent = resolve_beta(settings.sampler, beta)
        windows = Windows(n_step, gamma, reward_transform, fields)
        try:
            return self._read(count, exponent, windows, hindsight)
        except HeldBack:
            again = partial(self._read, count, exponent, windows, hindsight)
            return when_admitted(settings.limit, again)

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """The windows that start at these ids, `(B,)`, as `sample` builds them, with weight 1.

        Raises:
            KeyError: An id isn't stored.
        """
        ids = to_ids(ids)
        if not same_but_for_unit_axes(ids.shape, (ids.size,)):
            raise SchemaError(f"ids: expected one axis, got shape {ids.shape}")
        if self._require_storage_for(ids, NotStored) is None:
            raise NotEnoughData("the buffer is empty")
        return self._read(ids, 0.0, Windows(n_step, gamma, reward_transform, fields), hindsight)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        pad: bool = True,
        gamma: float | None = None,
        beta: float | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draws runs of one-step rows, with the leading axes `(batch_size, burn_in + length)`.

        The sampler draws the step at index `burn_in`. Its `anchor_id`, `weight` and `probability`
        are `(batch_size,)`. Positions outside the episode, evicted or not yet written are zeros,
        with `valid` false and `id` -1. `is_first` and `is_last` mark an episode's ends.

        Args:
            batch_size: The number of sequences.
            length: The steps from the anchor on.
            burn_in: The steps before the anchor.
            cross_episodes: Whether a sequence follows its stream through resets.
            pad: If False, only sequences that need no padding are drawn.
            gamma: If given, the batch has a one-step `discount`.
            beta: As in `sample`.
            fields: As in `sample`.

        Raises:
            NotEnoughData: The buffer is empty, or has no full sequence under `pad=False`.
        """
        count = arguments.integer("batch_size", batch_size)
        shape = sequence_shape(length, burn_in, cross_episodes, pad)
        exponent = resolve_beta(self._contents.settings.sampler, beta)
        windows = Windows(1, gamma, None, fields)

        def draw() -> Batch:
            storage = self._contents.for_draw()
            if burn_in + length > 1:
                self._warn_of_breaks(storage)
            read = storage.reader(sequence_plan, windows.names, windows.has_gamma)
            return Batch(storage.deliver(read(count, 1, windows.gamma, exponent, shape)))

        return when_admitted(self._contents.settings.limit, draw)

    def sample_episodes(self, count: int, *, replace: bool = False, **options: Any) -> list[Batch]:
        """Draws episodes that have ended and are stored whole, uniformly, whatever the sampler.

        Each is a batch of its T steps in order, as `get(ids, **options)` builds it.

        Raises:
            NotEnoughData: There is no such episode or, without `replace`, fewer than `count`.
        """
        count, replace = arguments.integer("count", count), arguments.switch("replace", replace)

        def draw() -> list[Batch]:
            storage = self._contents.for_draw()
            self._warn_of_breaks(storage)
            return draw_episodes(storage, count, replace, lambda ids: self.get(ids, **options))

        return when_admitted(self._contents.settings.limit, draw)

    def get_episode(self, id: int, **options: Any) -> Batch:
        """The stored part of the episode that holds this step, as `get(ids, **options)` builds it.

        Raises:
            KeyError: The step isn't stored.
        """
        ids = to_ids(id, "id")
        if ids.size != 1:
            raise SchemaError(f"id: expected one id, got shape {ids.shape}")
        self._require_storage_for(ids, NotStored)
        storage = self._contents.for_draw()
        self._warn_of_breaks(storage)
        return read_episode(storage, ids.item(), lambda ids: self.get(ids, **options))

    def episodes(self) -> Episodes:
        """Arrays of the `first_id`, `length` and `total_reward` of each whole episode.

        It reads every stored reward, so call it for reports and not on every step.
        """
        return tabulate(self._contents.existing())

    def _read(
        self, steps: int | Array, beta: float, windows: Windows, hindsight: Hindsight | None
    ) -> Batch:
        storage = self._contents.for_draw()
        if windows.n_step > 1 or hindsight is not None:
            self._warn_of_breaks(storage)
        if hindsight is not None:
            relabeller = self._relabeller
            if relabeller is None or relabeller.hindsight is not hindsight:
                relabeller = self._relabeller = Relabeller(hindsight, storage)
            values = attempt(storage, partial(relabeller.read, windows, steps, beta))
        elif windows.transform:
            values = attempt(storage, partial(windows.read, storage, steps, beta))
        else:
            values = windows.read(storage, steps, beta)
        return Batch(storage.deliver(values))

    def _warn_of_breaks(self, storage: Storage) -> None:
        if not self._warned_of_breaks and storage.store.mostly_breaks():
            self._warned_of_breaks = True
            warn(
                "most steps begin a new episode, because their obs isn't the next_obs of their "
                "stream's last step, so windows hold a single step. Give each environment its own "
                "stream or, if observations change between steps on purpose, pass "
                "check_continuity=False to trust the flags alone"
            )

    def _require_storage_for(self, ids: Array, error: type[Exception]) -> Storage | None:
        storage = self._contents.existing()
        if storage is None and ids.size:
            raise error(f"id {ids.flat[0]} was never issued: nothing has been added yet")
        return storage
