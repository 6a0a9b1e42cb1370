"""The buffer: a thin front over a storage, a sampler and the views."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO, NoReturn

import numpy as np

from relive import arguments
from relive.batch import Batch
from relive.casting import INT64, Array, same_but_for_unit_axes, to_floats, to_ids
from relive.checkpoint.atomic import replacing
from relive.checkpoint.loading import Loading
from relive.checkpoint.reading import naming_the_file
from relive.checkpoint.writing import write_checkpoint
from relive.errors import NotStored, SchemaError, warn
from relive.samplers import Sampler, Uniform
from relive.samplers.base import require_priorities, resolve_beta
from relive.schema import Schema
from relive.storage.contents import Contents
from relive.storage.host import Storage
from relive.storage.settings import Settings
from relive.storage.stacks import FrameStack
from relive.views.attempts import attempt
from relive.views.episodes import Episodes, draw_episodes, read_episode, tabulate
from relive.views.hindsight import Hindsight, Relabeller
from relive.views.nstep import RewardTransform, Windows
from relive.views.sequences import sequence_plan, sequence_shape
from relive.writer import Writer, Writing


@dataclass(frozen=True)
class Stats:
    """A buffer's counters. All but `size` and `nbytes` cover its whole life, `clear` or not.

    Attributes:
        size: Steps stored now.
        added: Steps ever added.
        sampled: Steps returned by draws. `get` doesn't count.
        replay_ratio: `sampled / added`.
        episodes: Episodes that have ended, by a flag, `end_episode` or a break.
        breaks: Episodes that ended unflagged, because `obs` wasn't the last `next_obs`.
        stale_updates: Entries of updates that were skipped because their step had been evicted.
        nbytes: Bytes held now.
    """

    size: int = 0
    added: int = 0
    sampled: int = 0
    replay_ratio: float = 0.0
    episodes: int = 0
    breaks: int = 0
    stale_updates: int = 0
    nbytes: int = 0


class Buffer(Writing):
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
    """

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
    ) -> None:
        images = frame_stack, stack_axis, compress
        settings = Settings(capacity, sampler, seed, check_continuity, *images, device, scratch_dir)
        super().__init__(Contents(settings))
        vars(self)["load"] = _refuse_to_load_in_place
        self._process, self._warned_of_breaks = os.getpid(), False
        self._relabeller: Relabeller | None = None  # the next read is likely to want it too
        if schema is not None:
            if not isinstance(schema, Schema):
                raise TypeError(f"schema must be a relive.Schema, got {type(schema).__name__}")
            self._contents.storage = self._contents.build(schema)

    def writer(self) -> Writer:
        """A new writer, whose streams never meet the buffer's own or another writer's."""
        self._require_open()
        if os.getpid() != self._process:
            warn(
                "this process got a copy of the buffer by a fork, so its parent won't see what is "
                "added here. With a vector env, record that, and not the envs inside it"
            )
        return Writer(self._contents)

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
        beta = resolve_beta(self._contents.settings.sampler, beta)
        return self._read(count, beta, Windows(n_step, gamma, reward_transform, fields), hindsight)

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
        self._require_storage_for(ids, NotStored)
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
        beta = resolve_beta(self.sampler, beta)
        windows, storage = Windows(1, gamma, None, fields), self._contents.for_draw()
        if burn_in + length > 1:
            self._warn_of_breaks(storage)
        read = storage.reader(sequence_plan, windows.names, windows.has_gamma)
        return Batch(storage.deliver(read(count, 1, windows.gamma, beta, shape)))

    def sample_episodes(self, count: int, *, replace: bool = False, **options: Any) -> list[Batch]:
        """Draws episodes that have ended and are stored whole, uniformly, whatever the sampler.

        Each is a batch of its T steps in order, as `get(ids, **options)` builds it.

        Raises:
            NotEnoughData: There is no such episode or, without `replace`, fewer than `count`.
        """
        count, replace = arguments.integer("count", count), arguments.switch("replace", replace)
        storage = self._contents.for_draw()
        self._warn_of_breaks(storage)
        return draw_episodes(storage, count, replace, lambda ids: self.get(ids, **options))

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
            values = attempt(storage, lambda: relabeller.read(windows, steps, beta))
        elif windows.transform:
            values = attempt(storage, lambda: windows.read(storage, steps, beta))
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

    def update(self, ids: Any, **values: Any) -> int:
        """Rewrites extras or `reward` of stored steps, and returns how many entries it applied.

        `ids` has any shape, which leads each value's shape. Evicted ids and the padding id -1 are
        skipped. With duplicates the last wins.

        Raises:
            ValueError: A value doesn't fit, or an id was never issued. Nothing has changed.
        """
        ids = to_ids(ids)
        storage = self._contents.storage or self._require_storage_for(ids[ids != -1], ValueError)
        if storage is None:
            return 0
        allowed = ("reward", *storage.schema.extras)
        if not values:
            raise TypeError(f"update needs values for some of {', '.join(allowed)}")
        for name in values.keys() - allowed:
            raise SchemaError(f"{name}: update can rewrite only {', '.join(allowed)}")
        return storage.update(ids, values)

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """Sets p = max(|error| + eps, floor) for each id, and returns how many it set.

        `ids` has any shape, and `errors` the same but for axes of size 1. Evicted ids and the
        padding id -1 are skipped. With duplicates the last wins.

        Raises:
            ValueError: An error is NaN or infinite, or an id was never issued. Nothing has changed.
        """
        require_priorities(self._contents.settings.sampler, "update_priorities")
        ids, errors = to_ids(ids), to_floats("errors", errors)
        if not same_but_for_unit_axes(ids.shape, errors.shape):
            raise SchemaError(f"errors: expected the ids' shape {ids.shape}, got {errors.shape}")
        storage = self._contents.storage or self._require_storage_for(ids[ids != -1], ValueError)
        return storage.store.update_priorities(ids, errors) if storage else 0

    def priorities(self, ids: Any) -> Array:
        """The priority p of each id, as float64 in the ids' shape. KeyError if one isn't stored."""
        require_priorities(self._contents.settings.sampler, "priorities")
        ids = to_ids(ids)
        storage = self._require_storage_for(ids, NotStored)
        return storage.store.priorities(ids).reshape(ids.shape) if storage else np.empty(ids.shape)

    def _require_storage_for(self, ids: Array, error: type[Exception]) -> Storage | None:
        storage = self._contents.existing()
        if storage is None and ids.size:
            raise error(f"id {ids.flat[0]} was never issued: nothing has been added yet")
        return storage

    def ids(self) -> Array:
        """The ids of the stored steps, oldest first."""
        storage = self._contents.existing()
        return storage.store.ids() if storage else np.empty(0, INT64)

    def drop_before(self, id: int) -> int:
        """Evicts every step with a smaller id, and returns how many that was."""
        id = arguments.integer("id", id, least=0, most=self.stats().added)
        storage = self._contents.existing()
        return storage.store.drop_before(id) if storage else 0

    def clear(self) -> None:
        """Evicts every step and ends every episode. The schema stays, and ids are not reused."""
        if storage := self._contents.existing():
            storage.store.clear()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint. `path` holds the old file or the new one, whatever happens.

        Other threads' draws go on meanwhile, and their changes wait.
        """
        with replacing(path) as file:
            self._write_to(file)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Buffer:
        """Reads a checkpoint. The buffer then gives the batches that the saved one would have.

        `overrides` are arguments of the constructor, such as `capacity` (the newest steps are
        kept), `sampler` or `seed`. Placement isn't saved: a load is in memory by default.

        Raises:
            CheckpointError: The file is damaged, foreign, or from a newer version.
        """
        with open(os.path.expanduser(path), "rb") as file, naming_the_file(path):
            return cls._read_from(file, overrides)

    def _write_to(self, file: BinaryIO) -> None:
        write_checkpoint(file, self._contents.settings, self._contents.existing(), self._own_pen())

    @classmethod
    def _read_from(cls, file: BinaryIO, overrides: dict[str, Any]) -> Buffer:
        loading = Loading(file, overrides)
        buffer = cls(**loading.options)
        if buffer._contents.storage:
            buffer._pen = loading.restore(buffer._contents.storage)
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        self._write_to(file := io.BytesIO())
        return _unpickle, (type(self), file.getvalue())

    def close(self) -> None:
        """Frees the buffer's memory. Batches already drawn stay valid."""
        self._contents.close()

    def stats(self) -> Stats:
        """The buffer's counters, all from one moment."""
        storage = self._contents.existing()
        if storage is None:
            return Stats()
        counts = storage.counts()
        return Stats(**counts, replay_ratio=counts["sampled"] / max(counts["added"], 1))

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds."""
        return self._contents.settings.capacity

    @property
    def sampler(self) -> Sampler:
        """The rule by which steps are drawn."""
        return self._contents.settings.sampler

    @property
    def schema(self) -> Schema | None:
        """The fields of a step, or None until the first add."""
        storage = self._contents.storage
        return storage.schema if storage else None

    @property
    def num_episodes(self) -> int:
        """The number of episodes that have ended and are stored whole."""
        storage = self._contents.existing()
        return storage.store.whole_episodes() if storage else 0

    @property
    def nbytes(self) -> int:
        """The bytes held now. They grow as the ring fills for the first time."""
        return self.stats().nbytes

    def __len__(self) -> int:
        storage = self._contents.existing()
        return storage.store.size() if storage else 0

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._contents.closed:
            return f"<Buffer of {self.capacity:,} steps, closed>"
        return (
            f"<Buffer with {len(self):,} of {self.capacity:,} steps in "
            f"{self.nbytes / 1e6:,.1f} MB, {self.sampler}, {self.schema or 'no schema yet'}>"
        )


def _refuse_to_load_in_place(*arguments: Any, **overrides: Any) -> NoReturn:
    raise TypeError("load returns a new buffer: write buffer = relive.Buffer.load(path)")


def _unpickle(cls: type[Buffer], checkpoint: bytes) -> Buffer:
    """Pickles refer to this function by name, so it must stay here."""
    return cls._read_from(io.BytesIO(checkpoint), {})
