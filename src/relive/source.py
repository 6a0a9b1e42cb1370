"""Whatever batches can be drawn from."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar, overload

from relive import _kernel
from relive._core.storage import NoFastPath
from relive._util import arguments
from relive._util.casting import Array, same_but_for_unit_axes, to_flags, to_floats, to_ids
from relive._util.kinds import Device, Kind
from relive._util.nests import Nest
from relive._util.prefetch import Batches, Mark
from relive._util.transfer import download, download_nest, is_on_accelerator
from relive.batch import Batch
from relive.errors import SchemaError
from relive.options import DrawOptions
from relive.schema import FLAG_KEYS, Schema
from relive.views.base import Values, View
from relive.views.episodes import WholeEpisodes
from relive.views.hindsight import Hindsight
from relive.views.options import sequences_view, windows_view
from relive.views.padded_episodes import PaddedEpisodes
from relive.views.wanted import Offsets
from relive.views.windows import RewardTransform

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

T = TypeVar("T")


class Traits(NamedTuple):
    """The facts about a source that a mixture needs. None of them ever changes."""

    takes_priorities: bool = False  # whether `beta` and `update_priorities` mean anything to it
    gives_probability: bool = False
    device: Any = None
    waits_for_steps: bool = False  # whether a draw waits, rather than fail, while it is empty
    first_id: int = 0  # it issues no smaller id
    counts_uses: bool = False  # whether a draw uses up any step, under `max_uses`
    gives_uses: bool = False
    is_queue: bool = False  # whether adds wait for steps to be used up, and then evict them at once


class DrawMark(NamedTuple):
    """A moment in a source's draws."""

    undo: Callable[[], None]  # takes back the draws since, unless another thread has drawn too
    copy_key: int = 0  # tells the copies in different processes apart, and is 0 in the original


class Source(ABC, Generic[Kind]):
    """Something to draw batches from: a buffer, a selection, an archive or a mixture.

    Any source can be a mixture's member. `len` counts the steps that it holds. Use this type in
    annotations and `isinstance`. What a subclass must define is private, and may change.
    """

    # The kernel's reader answers a plain `sample` by itself, and then the body below doesn't run.
    _fast_reader: _kernel.FastReader | NoFastPath | None = None

    @_kernel.with_fast_path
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
        offsets: Offsets | None = None,
    ) -> Batch[Kind]:
        """Draws steps with the sampler, and builds a window of k steps from each.

        k is `n_step`, or less at a flag, at the episode's end or at its newest step. For a window
        that starts at step t, the target is `td_target(batch, V(next_obs))`, with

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
            fields: Which of `obs`, `action`, `next_obs` and the extras to fetch, by their names or
                by paths such as `"obs/state"`. By default, all.
            offsets: For fields or paths, the steps to fetch, from t on: `{"action": range(16)}`.
                Each such array gains an axis after the rows. Past the stored part of the episode
                its edge repeats, and `batch.is_pad[key]` is true. With `gamma`, `next_obs` has the
                offsets of `obs`. Without it, `next_obs` is left out unless `fields` names it.

        Raises:
            NotEnoughData: The source doesn't hold enough to draw from.
        """
        view = windows_view(n_step, gamma, hindsight, reward_transform, fields, offsets)
        return self._sample(view, batch_size, beta)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        pad: bool = True,
        align: Literal["departure", "arrival"] = "departure",
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch[Kind]:
        """Draws runs of rows, with the leading axes `(batch_size, burn_in + length)`.

        The sampler draws the step at index `burn_in`. Its `anchor_id`, `weight` and `probability`
        are `(batch_size,)`. Positions outside the episode, evicted or not yet written are zeros,
        with `valid` false and `id` -1. `is_first` and `is_last` mark an episode's ends.

        Args:
            batch_size: The number of sequences.
            length: The rows from the anchor on.
            burn_in: The rows before the anchor.
            cross_episodes: Whether a sequence follows its stream through resets.
            pad: If False, only sequences that need no padding are drawn.
            align: With `"arrival"`, a step's row has its `next_obs` as `obs`, beside the action,
                reward and flags that led there. Each episode then has an opening row, with its
                first observation, `id` -1 and zeros elsewhere. Only that row `is_first`, and it
                takes index `burn_in` if the anchor begins the episode.
            n_step: Each row is a window as in `sample`, which may reach past the sequence's end.
            gamma: If given, the batch has a `discount`.
            beta: As in `sample`.
            reward_transform: As in `sample`. Rows that are no step keep a reward of 0.
            fields: As in `sample`.

        Raises:
            NotEnoughData: The source is empty, or has no full sequence under `pad=False`.
        """
        windows = windows_view(n_step, gamma, None, reward_transform, fields)
        view = sequences_view(windows, length, burn_in, cross_episodes, pad, align)
        return self._sample(view, batch_size, beta)

    def sample_episodes(
        self,
        count: int,
        *,
        replace: bool = False,
        n_step: int = 1,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> list[Batch[Kind]]:
        """Draws episodes that have ended and are stored whole, uniformly, whatever the sampler.

        Each is a batch of its T steps in order. The options after `replace` are those of `sample`.

        Raises:
            NotEnoughData: There is no such episode or, without `replace`, fewer than `count`.
        """
        windows = windows_view(n_step, gamma, hindsight, reward_transform, fields)
        view = WholeEpisodes(windows, replace)
        return view.split(self._draw(view, arguments.integer("count", count), None))

    def sample_padded_episodes(
        self,
        count: int,
        *,
        length: int | None = None,
        replace: bool = False,
        n_step: int = 1,
        gamma: float | None = None,
        hindsight: Hindsight | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch[Kind]:
        """Draws as `sample_episodes` does, into one batch with the leading axes `(count, T)`.

        T is `length`, or else that of the longest episode drawn. The batch has the keys of
        `sample_sequences`, with each episode's first step as its anchor, but no `probability`.

        Raises:
            NotEnoughData: As in `sample_episodes`.
            ValueError: A drawn episode is longer than `length`.
        """
        windows = windows_view(n_step, gamma, hindsight, reward_transform, fields)
        view = PaddedEpisodes(windows, replace, length)
        return Batch(self._draw(view, arguments.integer("count", count), None))

    @overload
    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        device: None = None,
        transform: None = None,
        **options: Unpack[DrawOptions],
    ) -> Batches[Batch[Kind]]: ...
    @overload
    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        device: Device,
        transform: None = None,
        **options: Unpack[DrawOptions],
    ) -> Batches[Batch[torch.Tensor]]: ...
    @overload
    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        device: Device | None = None,
        transform: Callable[[Batch], T],
        **options: Unpack[DrawOptions],
    ) -> Batches[T]: ...
    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        device: Device | None = None,
        transform: Callable[[Batch], Any] | None = None,
        **options: Unpack[DrawOptions],
    ) -> Batches[Any]:
        """An endless iterator of batches, which a thread draws ahead. Close it, or use `with`.

        Drawing starts at the first `next`. An error in a draw is raised by the `next` that would
        have returned the batch, and closes the iterator. Batches drawn ahead don't see the adds
        and priorities that came after. Under `max_uses`, closing gives their uses back. With
        `when_full="wait"` too, nothing is drawn ahead, since adds would evict it before then.

        Args:
            batch_size: As in `sample`.
            prefetch: How many batches are kept ready. With 0 there is no thread.
            device: If given, batches come as tensors there, copied by the thread.
            transform: The thread calls it on each batch, after any copy, and hands on its result.
            **options: Those of `sample` or, if `length` is among them, of `sample_sequences`. Any
                but `reward_transform` may be a function of no arguments, which is called for each
                batch: `beta=lambda: min(1, 0.4 + step / steps)`.
        """
        given = VaryingOptions(self, batch_size, options)
        method = self._for_prefetching(given.method) if prefetch else given.method
        draw = finishing(lambda: method(batch_size, **given.now()), device, transform)
        return Batches(draw, *self._drawing_ahead(prefetch))

    def update(self, ids: Any, **values: Any) -> int:
        """Rewrites `action`, `reward`, flags or extras, and returns how many entries it applied.

        `ids` has any shape, which leads each value's shape. One value may serve for a flag or a
        scalar extra. Evicted ids and the padding id -1 are skipped. With duplicates the last wins.

        A flag stops windows wherever it is. Setting one on a stream's newest step also ends the
        episode, which can't be taken back. An episode that loses its last flag is truncated.

        Raises:
            ValueError: A value doesn't fit, or an id was never issued. Nothing has changed.
        """
        is_on_device = self._traits.device is not None
        on_host = values.keys() & {"reward", *FLAG_KEYS} if is_on_device else values.keys()
        ids, fetched = download_nest((ids, {name: values[name] for name in on_host}))
        ids, values = to_ids(ids), values | fetched
        if schema := self.schema:
            _require_rewritable(schema, values)
        for name in values.keys() & FLAG_KEYS:
            values[name] = to_flags(name, values[name], ids.shape)
        return self._update(ids, values)

    def retire(self, ids: Any) -> int:
        """Keeps these steps, and their episodes, from being drawn again. Returns how many were new.

        They stay stored until their turn to be evicted, and `get` and other steps' windows still
        read them. Evicted ids and the padding id -1 are skipped.

        Raises:
            ValueError: An id was never issued. Nothing has changed.
        """
        return self._retire(to_ids(ids))

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Sets p = max(|error| + eps, floor) for each id, and returns how many it set.

        `ids` has any shape, and `errors` the same but for axes of size 1. Evicted ids and the
        padding id -1 are skipped. With duplicates the last wins.

        Raises:
            ValueError: An error is NaN or infinite, or an id was never issued. Nothing has changed.
        """
        if not self._traits.takes_priorities:
            self._refuse_priorities("update_priorities")
        if is_on_accelerator(ids):
            ids, errors = download([ids, errors])
        ids, errors = to_ids(ids), to_floats("errors", errors)
        if not same_but_for_unit_axes(ids.shape, errors.shape):
            raise SchemaError(f"errors: expected the ids' shape {ids.shape}, got {errors.shape}")
        return self._update_priorities(ids, errors)

    @property
    @abstractmethod
    def schema(self) -> Schema | None:
        """The fields of a step, or None until the first step has come."""

    @abstractmethod
    def __len__(self) -> int: ...

    def _sample(self, view: View, batch_size: int, beta: float | None) -> Batch[Kind]:
        """Checks the two arguments that every draw through the sampler has, and draws."""
        if beta is not None:
            if not self._traits.takes_priorities:
                self._refuse_priorities("beta=")
            beta = arguments.number("beta", beta, most=1)
        return Batch(self._draw(view, arguments.integer("batch_size", batch_size), beta))

    # What each kind of source defines, beside `schema` and `__len__`. The arguments come converted,
    # but whether an id was issued, or a field exists, is for the source to find out.

    _traits: Traits

    @abstractmethod
    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        """Draws `count` rows of a view. A draw that fails changes nothing."""

    @abstractmethod
    def _mark_draws(self) -> DrawMark:
        """Lets a mixture take back this member's draw, if another member's then fails."""

    @abstractmethod
    def _update(self, ids: Array, values: dict[str, Nest]) -> int: ...

    @abstractmethod
    def _retire(self, ids: Array) -> int: ...

    @abstractmethod
    def _never_issued(self, ids: Array) -> Array:
        """The mask of the ids that an update would refuse."""

    def _update_priorities(self, ids: Array, errors: Array) -> int:
        """Called only on a source that takes priorities."""
        raise NotImplementedError

    def _refuse_priorities(self, feature: str) -> None:
        raise ValueError(f"{feature} needs priorities, and {self!r} has none")

    def _drawing_ahead(self, prefetch: int) -> tuple[int, Mark | None]:
        """How many batches to draw ahead, and how to give their uses back."""
        prefetch = arguments.integer("prefetch", prefetch, least=0, most=2**16)

        def mark() -> Callable[[], None]:
            self._wait_for_storage()
            return self._mark_draws().undo

        return 0 if self._traits.is_queue else prefetch, mark if self._traits.counts_uses else None

    def _is_empty(self) -> bool:
        return not len(self)

    def _wait_for_storage(self) -> None:
        """Waits for a queue's first add. A mark made before that couldn't give any uses back."""

    def _for_prefetching(self, method: Callable[..., Batch]) -> Callable[..., Batch]:
        """A source may wrap the method that a thread of `batches` calls, to fetch many at once."""
        return method


class VaryingOptions:
    """The options of `batches` or `epoch`, of which some may be functions that give them."""

    def __init__(self, source: Source[Any], batch_size: int, options: DrawOptions) -> None:
        given = self._given = dict[str, Any](options)
        is_sequence = "length" in given
        self.method: Callable[..., Batch] = (
            source.sample_sequences if is_sequence else source.sample
        )
        inspect.signature(self.method).bind(arguments.integer("batch_size", batch_size), **given)
        if isinstance(given.get("fields"), Iterator):
            given["fields"] = tuple(given["fields"])
        self.varying = [n for n in given if callable(given[n]) and n != "reward_transform"]

    def now(self) -> dict[str, Any]:
        return self._given | {name: self._given[name]() for name in self.varying}


def finishing(
    draw: Callable[[], Batch], device: Device | None, transform: Callable[[Batch], Any] | None
) -> Callable[[], Any]:
    """A draw, followed by the copy to `device` and by `transform`."""
    if transform is not None:
        arguments.function("transform", transform)

    def finished() -> Any:
        batch = draw() if device is None else draw().to_torch(device)
        return batch if transform is None else transform(batch)

    return finished


def _require_rewritable(schema: Schema, values: dict[str, Any]) -> None:
    allowed = ("action", "reward", *schema.extras, *FLAG_KEYS)
    if not values:
        raise TypeError(f"update needs values for some of {', '.join(allowed)}")
    for name in values:
        if name not in allowed:
            hint = "" if name in schema.fields else ". An extra must come with the adds first"
            raise SchemaError(f"{name}: update can rewrite only {', '.join(allowed)}{hint}")
