"""The buffer: a thin front over a storage, a sampler and the views."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, Literal, NoReturn, overload

import numpy as np

from relive import _kernel
from relive._checkpoint.container import Container
from relive._checkpoint.export import Subject
from relive._checkpoint.loading import Loader
from relive._checkpoint.reading import opened
from relive._checkpoint.saver import Saver
from relive._checkpoint.writing import write_checkpoint
from relive._checkpoint.zip_file import ZipReader
from relive._storage.lazy import LazyStorage
from relive._storage.lazy_writer import LazyWriter
from relive._storage.protocol import Storage
from relive._storage.settings import Settings
from relive._storage.stacks import FrameStack
from relive._util import arguments
from relive._util.casting import (
    INT64,
    Array,
    rows_for_ids,
    same_but_for_unit_axes,
    to_flags,
    to_floats,
    to_ids,
)
from relive._util.nests import leaves, map_leaves
from relive._util.prefetch import Batches, draw_ahead
from relive._util.transfer import download, download_nest, is_on_accelerator
from relive._util.waiting import wait_for_rate_limit
from relive.batch import Batch
from relive.errors import CheckpointError, NotEnoughData, NotStored, RateLimited, SchemaError, warn
from relive.pacing import RateLimit
from relive.samplers import Sampler, Uniform
from relive.samplers.base import require_priorities, resolve_beta
from relive.schema import Schema, with_ragged
from relive.views.episodes import (
    Episodes,
    draw_episodes,
    draw_padded_episodes,
    read_episode,
    tabulate,
)
from relive.views.hindsight import Hindsight, Relabeller
from relive.views.nstep import RewardTransform, WindowOptions
from relive.views.plans import batch_plan, field_names
from relive.views.retry import retry_if_evicted
from relive.views.sequences import SequenceOptions
from relive.writer import Writer

SPAWNED = 1 << 32  # keeps the numbers of spawned copies apart from those of forks


@dataclass(frozen=True)
class Stats:
    """A buffer's counters. All but `size` and `nbytes` cover its whole life, `clear` or not.

    Attributes:
        size: Steps stored now.
        added: Steps ever added.
        sampled: Steps returned by draws. `get` doesn't count.
        replay_ratio: `sampled / added`.
        episodes: Episodes that have ended, in whatever way.
        breaks: Episodes that ended unflagged, because `obs` wasn't the last `next_obs`.
        stale_updates: Entries of updates that were skipped because their step had been evicted.
        nbytes: Bytes held now.
        repairs: Times that a shared buffer was mended, after a process had died inside a call.
    """

    size: int = 0
    added: int = 0
    sampled: int = 0
    replay_ratio: float = 0.0
    episodes: int = 0
    breaks: int = 0
    stale_updates: int = 0
    nbytes: int = 0
    repairs: int = 0


class Buffer:
    """A replay buffer. It is safe under threads, and a context manager.

    Args:
        capacity: The number of steps kept, over all streams. When it is full the oldest goes.
        sampler: The rule by which `sample` draws steps.
        seed: The same seed and calls give the same batches. No global random state is used.
        schema: The fields of a step. By default the first add settles them.
        check_continuity: Whether a step whose `obs` isn't the last `next_obs` begins a new
            episode. If False, only the flags and `end_episode` end episodes.
        frame_stack: How many frames an observation holds, so that each is stored only once. For a
            nested observation it is a dict, such as `{"pixels": 4}`. You still add and get whole
            stacks, and data that isn't really a stack costs memory but stays exact.
        stack_axis: The axis along which those frames lie.
        compress: Whether large observations are compressed, losslessly.
        device: A torch device on which to keep `obs`, `action`, `next_obs` and the extras. Batches
            are then tensors there.
        scratch_dir: A folder in which to keep the steps, in mapped files that are gone after
            `close`. It serves buffers larger than memory.
        shared: Whether the buffer lives in shared memory. Once it has a schema, a process that gets
            it through `multiprocessing` or a fork uses the same buffer. Linux only.
        limit: Makes adds and draws wait for each other.
        ragged: The leaves whose first axis varies, by paths such as `"obs/points"`. Batches hold
            each as a `Ragged`. Text needs no such mention.
    """

    _warned_of_breaks = False
    _spawns = 0  # the processes that have been started with a copy
    _relabeller: Relabeller | None = None  # the next read is likely to want it too

    def __init__(
        self,
        capacity: int,
        *,
        sampler: Sampler = Uniform(),  # noqa: B008 (immutable)
        seed: int | None = None,
        schema: Schema | None = None,
        check_continuity: bool = True,
        frame_stack: FrameStack = None,
        stack_axis: int = 0,
        compress: bool = False,
        device: Any = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        shared: bool = False,
        limit: RateLimit | None = None,
        ragged: Iterable[str] = (),
    ) -> None:
        images, placement = (frame_stack, stack_axis, compress), (device, scratch_dir, shared)
        settings = Settings(
            capacity, sampler, seed, check_continuity, *images, *placement, limit, ragged
        )
        self._set_storage(LazyStorage(settings))
        if schema is not None:
            if not isinstance(schema, Schema):
                raise TypeError(f"schema must be a relive.Schema, got {type(schema).__name__}")
            self._lazy.storage = self._lazy.build(with_ragged(schema, settings.ragged))

    # Writing

    @_kernel.with_fast_path
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> int:
        """Copies one step into the buffer, and returns its id.

        The step continues its stream's episode if the step before did not end and `obs` equals
        that step's `next_obs`. Otherwise it begins a new one.

        Raises:
            SchemaError: A value doesn't fit its field. Nothing has changed.
        """
        id = self._writer.fast_path.try_add(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if id is None:
            values = obs, action, reward, next_obs, terminated, truncated
            id = int(self._writer.write("add", values, extras, stream, priority)[0])
        return id

    @_kernel.with_fast_path
    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> Array:
        """Adds a step of E environments, and returns the ids, `(E,)`.

        Every value has a leading axis of E rows, and one `priority` may serve them all. `streams`
        names each row's stream, and defaults to 0 to E - 1. It equals E calls of `add`, in order,
        except that one bad row refuses them all.
        """
        ids = self._writer.fast_path.try_add_batch(
            obs, action, reward, next_obs, terminated, truncated, extras, streams, priority
        )
        if ids is None:
            values = obs, action, reward, next_obs, terminated, truncated
            ids = self._writer.write("add_batch", values, extras, streams, priority)
        return ids

    @_kernel.with_fast_path
    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> Array:
        """Adds T consecutive steps of one stream, and returns the ids, `(T,)`.

        Every value has a leading axis of T rows, which may span several episodes. It equals T
        calls of `add`, except that one bad row refuses them all.
        """
        ids = self._writer.fast_path.try_extend(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if ids is None:
            values = obs, action, reward, next_obs, terminated, truncated
            ids = self._writer.write("extend", values, extras, stream, priority)
        return ids

    def end_episode(self, stream: int | None = None) -> None:
        """Ends the open episode of one stream, or of all of them. Its flags stay as given.

        The streams of other writers are not touched.
        """
        self._writer.end_episode(stream)

    def writer(self) -> Writer:
        """A new writer, whose streams never meet the buffer's own or another writer's."""
        self._lazy.if_built()
        if os.getpid() != self._lazy.process and not self._lazy.settings.shared:
            warn(
                "this process got a copy of the buffer by a fork, so its parent won't see what is "
                "added here. Pass shared=True or, with a vector env, record that, and not the "
                "envs inside it"
            )
        return Writer(self._lazy)

    # Reading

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
            fields: Which of `obs`, `action`, `next_obs` and the extras to fetch. By default, all.

        Raises:
            NotEnoughData: The buffer doesn't hold enough to draw from.
        """
        count = arguments.integer("batch_size", batch_size)
        settings = self._lazy.settings
        exponent = resolve_beta(settings.sampler, beta)
        windows = WindowOptions(n_step, gamma, reward_transform, fields)
        try:
            return self._read(count, exponent, windows, hindsight)
        except RateLimited:
            again = partial(self._read, count, exponent, windows, hindsight)
            return wait_for_rate_limit(settings.limit, again)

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
        """The windows that start at these ids, as `sample` builds them, with weight 1.

        The ids' shape leads each array's. But a single id, or a shape such as `(B, 1)` with only
        one axis that isn't 1, gives one axis of rows.

        Raises:
            KeyError: An id isn't stored.
        """
        ids = self._to_stored_ids(ids)
        windows = WindowOptions(n_step, gamma, reward_transform, fields)
        return _shaped_like(ids, self._read(ids, 0.0, windows, hindsight))

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        pad: bool = True,
        align: str = "departure",
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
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
                reward and flags that led there. Each episode then has a row in front, with its
                first observation, `id` -1 and zeros elsewhere. Only that row `is_first`, and it
                takes index `burn_in` if the anchor begins the episode.
            n_step: Each row is a window as in `sample`, which may reach past the sequence's end.
            gamma: If given, the batch has a `discount`.
            beta: As in `sample`.
            reward_transform: As in `sample`. Rows that are no step keep a reward of 0.
            fields: As in `sample`.

        Raises:
            NotEnoughData: The buffer is empty, or has no full sequence under `pad=False`.
        """
        count = arguments.integer("batch_size", batch_size)
        windows = WindowOptions(n_step, gamma, reward_transform, fields)
        sequences = SequenceOptions(length, burn_in, cross_episodes, pad, align, windows)
        exponent = resolve_beta(self._lazy.settings.sampler, beta)
        draw = partial(self._read_sequences, count, exponent, sequences)
        return wait_for_rate_limit(self._lazy.settings.limit, draw)

    def get_sequences(
        self,
        ids: Any,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        pad: bool = True,
        align: str = "departure",
        n_step: int = 1,
        gamma: float | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """The runs around these anchors, as `sample_sequences` builds them, with weight 1.

        The ids' shape comes before the axis of time, as it comes first in `get`.

        Raises:
            KeyError: An id isn't stored.
            NotEnoughData: Under `pad=False`, a run needs padding.
        """
        ids = self._to_stored_ids(ids)
        windows = WindowOptions(n_step, gamma, reward_transform, fields)
        sequences = SequenceOptions(length, burn_in, cross_episodes, pad, align, windows)
        return _shaped_like(ids, self._read_sequences(ids, 0.0, sequences))

    def sample_episodes(self, count: int, *, replace: bool = False, **options: Any) -> list[Batch]:
        """Draws episodes that have ended and are stored whole, uniformly, whatever the sampler.

        Each is a batch of its T steps in order, as `get(ids, **options)` builds it.

        Raises:
            NotEnoughData: There is no such episode or, without `replace`, fewer than `count`.
        """
        count, replace = arguments.integer("count", count), arguments.boolean("replace", replace)
        names = options["fields"] = field_names(options.get("fields"))

        def draw() -> list[Batch]:
            storage = self._lazy.require()
            self._warn_of_breaks(storage)
            return draw_episodes(storage, count, replace, names, partial(self.get, **options))

        return wait_for_rate_limit(self._lazy.settings.limit, draw)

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
    ) -> Batch:
        """Draws as `sample_episodes` does, into one batch with the leading axes `(count, T)`.

        T is `length`, or else that of the longest episode drawn. The batch has the keys of
        `sample_sequences`, with each episode's first step as its anchor, but no `probability`.
        The other options are those of `get`.

        Raises:
            NotEnoughData: As in `sample_episodes`.
            ValueError: A drawn episode is longer than `length`.
        """
        count, replace = arguments.integer("count", count), arguments.boolean("replace", replace)
        length = length if length is None else arguments.integer("length", length)
        windows = WindowOptions(n_step, gamma, reward_transform, fields)
        relabel = partial(self._read, beta=0.0, windows=windows, hindsight=hindsight)

        def draw() -> Batch:
            storage = self._lazy.require()
            self._warn_of_breaks(storage)
            return draw_padded_episodes(
                storage, count, replace, length, windows, None if hindsight is None else relabel
            )

        return wait_for_rate_limit(self._lazy.settings.limit, draw)

    def get_episode(self, id: int, **options: Any) -> Batch:
        """The stored part of the episode that holds this step, as `get(ids, **options)` builds it.

        Raises:
            KeyError: The step isn't stored.
        """
        ids = to_ids(id, "id")
        if ids.size != 1:
            raise SchemaError(f"id: expected one id, got shape {ids.shape}")
        self._require_storage_for(ids, NotStored)
        storage = self._lazy.require()
        self._warn_of_breaks(storage)
        return read_episode(storage, ids.item(), lambda ids: self.get(ids, **options))

    def episodes(self) -> Episodes:
        """Arrays of the `first_id`, `length` and `total_reward` of each whole episode.

        It reads every stored reward, so call it for reports and not on every step.
        """
        return tabulate(self._lazy.if_built())

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        device: Any = None,
        transform: Callable[[Batch], Any] | None = None,
        **options: Any,
    ) -> Batches[Any]:
        """An endless iterator of batches, which a thread draws ahead. Close it, or use `with`.

        Drawing starts at the first `next`. An error in a draw is raised by the `next` that would
        have returned the batch, and closes the iterator. Batches drawn ahead don't see the adds
        and priorities that came after.

        Args:
            batch_size: As in `sample`.
            prefetch: How many batches are kept ready. With 0 there is no thread.
            device: If given, batches come as tensors there, copied by the thread.
            transform: The thread calls it on each batch, after any copy, and hands on its result.
            **options: Those of `sample` or, if `length` is among them, of `sample_sequences`. Any
                but `reward_transform` may be a function of no arguments, which is called for each
                batch: `beta=lambda: min(1, 0.4 + step / steps)`.
        """
        return draw_ahead(self, batch_size, prefetch, device, transform, options)

    # Changing what is stored

    def update(self, ids: Any, **values: Any) -> int:
        """Rewrites extras or `reward` of stored steps, and returns how many entries it applied.

        `ids` has any shape, which leads each value's shape. Evicted ids and the padding id -1 are
        skipped. With duplicates the last wins.

        `terminated=True`, or a flag for each id, ends episodes after the fact. It suits a stream's
        newest step and an episode's last, and can't be taken back.

        Raises:
            ValueError: A value doesn't fit, an id was never issued, or a step can't take its flag.
                Nothing has changed.
        """
        is_on_device = self._lazy.settings.device is not None
        on_host = values.keys() & {"reward", "terminated"} if is_on_device else values.keys()
        ids, fetched = download_nest((ids, {name: values[name] for name in on_host}))
        ids, values = to_ids(ids), values | fetched
        storage = self._lazy.storage or self._require_storage_for(ids[ids != -1], ValueError)
        if storage is None:
            return 0
        allowed = ("reward", *storage.schema.extras, "terminated")
        if not values:
            raise TypeError(f"update needs values for some of {', '.join(allowed)}")
        for name in values.keys() - allowed:
            raise SchemaError(f"{name}: update can rewrite only {', '.join(allowed)}")
        for field in leaves(tuple(storage.fields[name] for name in values)):
            if field.ragged:
                raise SchemaError(f"{field.name}: update can't rewrite a field of varying size")
        if "terminated" not in values:
            return storage.update(ids, values, None)
        terminated = to_flags("terminated", values.pop("terminated"), ids.shape)
        return storage.update(ids, values, terminated)

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Sets p = max(|error| + eps, floor) for each id, and returns how many it set.

        `ids` has any shape, and `errors` the same but for axes of size 1. Evicted ids and the
        padding id -1 are skipped. With duplicates the last wins.

        Raises:
            ValueError: An error is NaN or infinite, or an id was never issued. Nothing has changed.
        """
        require_priorities(self._lazy.settings.sampler, "update_priorities")
        if is_on_accelerator(ids):
            ids, errors = download([ids, errors])
        ids, errors = to_ids(ids), to_floats("errors", errors)
        if not same_but_for_unit_axes(ids.shape, errors.shape):
            raise SchemaError(f"errors: expected the ids' shape {ids.shape}, got {errors.shape}")
        storage = self._lazy.storage or self._require_storage_for(ids[ids != -1], ValueError)
        return storage.update_priorities(ids, errors) if storage else 0

    def priorities(self, ids: Any) -> Array:
        """The priority p of each id, as float64 in the ids' shape. KeyError if one isn't stored."""
        require_priorities(self._lazy.settings.sampler, "priorities")
        ids = to_ids(ids)
        storage = self._require_storage_for(ids, NotStored)
        return storage.priorities(ids) if storage else np.empty(ids.shape)

    def ids(self) -> Array:
        """The ids of the stored steps, oldest first."""
        storage = self._lazy.if_built()
        return storage.ids() if storage else np.empty(0, INT64)

    def drop_before(self, id: int) -> int:
        """Evicts every step with a smaller id, and returns how many that was."""
        id = arguments.integer("id", id, least=0, most=self.stats().added)
        storage = self._lazy.if_built()
        return storage.drop_before(id) if storage else 0

    def clear(self) -> None:
        """Evicts every step and ends every episode. The schema stays, and ids are not reused."""
        if storage := self._lazy.if_built():
            storage.clear()

    # Checkpoints

    @overload
    def save(
        self, path: str | os.PathLike[str], *, wait: Literal[True] = True, incremental: bool = False
    ) -> None: ...
    @overload
    def save(
        self, path: str | os.PathLike[str], *, wait: Literal[False], incremental: bool = False
    ) -> Future[None]: ...
    @overload
    def save(
        self, path: str | os.PathLike[str], *, wait: bool, incremental: bool = False
    ) -> Future[None] | None: ...
    def save(
        self, path: str | os.PathLike[str], *, wait: bool = True, incremental: bool = False
    ) -> Future[None] | None:
        """Writes the buffer as it is now. `path` holds the old save or the new, whatever happens.

        Adds, draws and updates go on meanwhile, except on a device. An earlier save ends first.

        Args:
            path: A file or, if `incremental`, a folder.
            wait: If False, a thread writes, and a future of its end is returned. An exit waits for
                it, and an error that nobody collects is logged.
            incremental: Whether to write only what has changed since the last save to this folder.
        """
        incremental = arguments.boolean("incremental", incremental)
        if not arguments.boolean("wait", wait):
            return self._saver.start(path, self._subject(), incremental)
        self._saver.save(path, self._subject(), incremental)
        return None

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Buffer:
        """Reads a file or folder. The buffer then gives the batches that the saved one would have.

        `overrides` are arguments of the constructor, such as `capacity` (the newest steps are
        kept), `sampler` or `seed`. Placement isn't saved: a load is in memory by default.

        Raises:
            CheckpointError: The file is damaged, foreign, or from a newer version.
            FileNotFoundError: No save to this path has been completed.
        """
        with opened(path) as container:
            if container.manifest.is_archive:
                raise CheckpointError("this is an archive's file: use relive.Archive.load")
            return cls._restore(container, overrides)

    # State

    def close(self) -> None:
        """Frees the buffer's memory, once any save has ended. Batches already drawn stay valid.

        A shared buffer lives on until the last process that has it has closed it or ended.
        """
        with self._saver.turn:
            self._lazy.close()

    def stats(self) -> Stats:
        """The buffer's counters, all from one moment."""
        storage = self._lazy.if_built()
        if storage is None:
            return Stats()
        counts = storage.counts()
        return Stats(**counts, replay_ratio=counts["sampled"] / max(counts["added"], 1))

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds."""
        return self._lazy.settings.capacity

    @property
    def sampler(self) -> Sampler:
        """The rule by which steps are drawn."""
        return self._lazy.settings.sampler

    @property
    def schema(self) -> Schema | None:
        """The fields of a step, or None until the first add."""
        storage = self._lazy.storage
        return storage.schema if storage else None

    @property
    def num_episodes(self) -> int:
        """The number of episodes that have ended and are stored whole."""
        storage = self._lazy.if_built()
        return storage.num_episodes() if storage else 0

    @property
    def nbytes(self) -> int:
        """The bytes held now. They grow as the ring fills for the first time."""
        return self.stats().nbytes

    def __len__(self) -> int:
        storage = self._lazy.if_built()
        return storage.size() if storage else 0

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._lazy.closed:
            return f"<Buffer of {self.capacity:,} steps, closed>"
        return (
            f"<Buffer with {len(self):,} of {self.capacity:,} steps in "
            f"{self.nbytes / 1e6:,.1f} MB, {self.sampler}, {self.schema or 'no schema yet'}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.context import get_spawning_popen

        is_spawning = get_spawning_popen() is not None  # whichever pickler is at work
        if is_spawning and self._lazy.settings.shared:
            return self._reduce_for_a_process()
        self._write_to(file := io.BytesIO())
        if is_spawning:
            self._spawns += 1
            # A copy that hasn't drawn yet still has the same random state as its siblings.
            key = self._lazy.storage.copy_key() if self._lazy.storage else 0
            number = (key + SPAWNED + self._spawns) % 2**64
            return _unpickle_in_child, (type(self), file.getvalue(), number)
        return _unpickle, (type(self), file.getvalue())

    # Private helpers

    def _set_storage(self, lazy: LazyStorage) -> None:
        self._lazy, self._writer, self._saver = lazy, LazyWriter(lazy), Saver()
        vars(self)["load"] = _refuse_to_load_in_place
        if lazy.settings.shared:
            from multiprocessing import reduction

            reduction.register(type(self), type(self)._reduce_for_a_process)

    def _read(
        self, steps: int | Array, beta: float, windows: WindowOptions, hindsight: Hindsight | None
    ) -> Batch:
        storage = self._lazy.require()
        if windows.n_step > 1 or hindsight is not None:
            self._warn_of_breaks(storage)
        if hindsight is not None:
            relabeller = self._relabeller
            if relabeller is None or relabeller.hindsight is not hindsight:
                relabeller = self._relabeller = Relabeller(hindsight, storage)
            read = partial(relabeller.read, windows, steps, beta)
        elif windows.transform is not None:
            read = partial(windows.read_transformed, storage, steps, beta)
        else:
            read_batch = storage.batch_reader(batch_plan, windows.names, windows.has_gamma)
            return Batch(read_batch(steps, windows.n_step, windows.gamma, beta, None))
        return Batch(retry_if_evicted(storage, lambda: storage.deliver(read())))

    def _read_sequences(self, steps: int | Array, beta: float, sequences: SequenceOptions) -> Batch:
        storage = self._lazy.require()
        if sequences.shape.width > 1 or sequences.windows.n_step > 1:
            self._warn_of_breaks(storage)
        return Batch(sequences.read(storage, steps, beta))

    def _to_stored_ids(self, ids: Any) -> Array:
        array = to_ids(ids)
        if self._require_storage_for(array, NotStored) is None:
            raise NotEnoughData("the buffer is empty")
        return array

    def _warn_of_breaks(self, storage: Storage) -> None:
        if not self._warned_of_breaks and storage.mostly_breaks():
            self._warned_of_breaks = True
            warn(
                "most steps begin a new episode, because their obs isn't the next_obs of their "
                "stream's last step, so windows hold a single step. Give each environment its own "
                "stream. In a game, next_obs is what the player sees at its next turn. If "
                "observations change between steps on purpose, pass check_continuity=False to "
                "trust the flags alone"
            )

    def _require_storage_for(self, ids: Array, error: type[Exception]) -> Storage | None:
        storage = self._lazy.if_built()
        if storage is None and ids.size:
            raise error(f"id {ids.flat[0]} was never issued: nothing has been added yet")
        return storage

    def _subject(self) -> Subject:
        lazy = self._lazy
        return Subject(lazy.settings, lazy.if_built(), self._writer.streams, lazy.lineage)

    def _write_to(self, file: BinaryIO) -> None:
        with self._saver.turn:
            write_checkpoint(file, self._subject())

    @classmethod
    def _read_from(cls, file: BinaryIO) -> Buffer:
        return cls._restore(ZipReader(file), {})

    @classmethod
    def _restore(cls, container: Container, overrides: dict[str, Any]) -> Buffer:
        loader = Loader(container, overrides)
        buffer = cls(**loader.options)
        if storage := buffer._lazy.storage:
            buffer._writer.bind(storage, loader.restore(storage, buffer._saver.bases))
            buffer._lazy.lineage = container.manifest.lineage
            buffer._lazy.loaded_at = buffer.stats().added
        return buffer

    def _reduce_for_a_process(self) -> tuple[Any, ...]:
        if not self._lazy.settings.shared:
            return self.__reduce__()
        from relive._storage.sharing import SharedHandle

        return _attach, (type(self), SharedHandle(self._lazy))


def _shaped_like(ids: Array, batch: Batch) -> Batch:
    if ids.ndim == 1 or len(rows := rows_for_ids(ids.shape)) == 1:
        return batch
    return Batch(map_leaves(lambda array: array.reshape(rows + array.shape[1:]), dict(batch)))


def _refuse_to_load_in_place(*arguments: Any, **overrides: Any) -> NoReturn:
    raise TypeError("load returns a new buffer: write buffer = relive.Buffer.load(path)")


def _unpickle(cls: type[Buffer], checkpoint: bytes) -> Buffer:
    """Pickles refer to this function by name, so it must stay here."""
    return cls._read_from(io.BytesIO(checkpoint))


def _unpickle_in_child(cls: type[Buffer], checkpoint: bytes, number: int) -> Buffer:
    """As after a fork, each child's copy draws a random sequence of its own."""
    buffer = _unpickle(cls, checkpoint)
    if storage := buffer._lazy.storage:
        storage.mark_as_copy(number)
    return buffer


def _attach(cls: type[Buffer], handle: Any) -> Buffer:
    buffer = cls.__new__(cls)
    buffer._set_storage(handle.attach())
    return buffer
