"""The buffer: a thin front over a storage, a sampler and the views."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from typing import Any, BinaryIO, NoReturn

import numpy as np

from relive import arguments
from relive.casting import INT64, Array, same_but_for_unit_axes, to_floats, to_ids
from relive.checkpoint.atomic import replacing
from relive.checkpoint.loading import Loading
from relive.checkpoint.reading import naming_the_file
from relive.checkpoint.writing import write_checkpoint
from relive.errors import NotStored, SchemaError, warn
from relive.pacing import RateLimit
from relive.reading import Reading
from relive.samplers import Sampler, Uniform
from relive.samplers.base import require_priorities
from relive.schema import Schema
from relive.storage.contents import Contents
from relive.storage.settings import Settings
from relive.storage.stacks import FrameStack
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


class Buffer(Writing, Reading):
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
        shared: bool = False,
        limit: RateLimit | None = None,
    ) -> None:
        images, placement = (frame_stack, stack_axis, compress), (device, scratch_dir, shared)
        settings = Settings(capacity, sampler, seed, check_continuity, *images, *placement, limit)
        self._hold(Contents(settings))
        if schema is not None:
            if not isinstance(schema, Schema):
                raise TypeError(f"schema must be a relive.Schema, got {type(schema).__name__}")
            self._contents.storage = self._contents.build(schema)

    def _hold(self, contents: Contents) -> None:
        Writing.__init__(self, contents)
        vars(self)["load"] = _refuse_to_load_in_place
        if contents.settings.shared:
            from multiprocessing import reduction

            reduction.register(type(self), type(self)._reduce_for_a_process)

    def writer(self) -> Writer:
        """A new writer, whose streams never meet the buffer's own or another writer's."""
        self._require_open()
        if os.getpid() != self._contents.process and not self._contents.settings.shared:
            warn(
                "this process got a copy of the buffer by a fork, so its parent won't see what is "
                "added here. Pass shared=True or, with a vector env, record that, and not the "
                "envs inside it"
            )
        return Writer(self._contents)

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

    def _reduce_for_a_process(self) -> tuple[Any, ...]:
        if not self._contents.settings.shared:
            return self.__reduce__()
        from relive.storage.sharing import Invitation

        return _attach, (type(self), Invitation(self._contents))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._contents.settings.shared:
            from multiprocessing.context import get_spawning_popen

            if get_spawning_popen():  # another pickler is at work, as in Gymnasium's vector envs
                return self._reduce_for_a_process()
        self._write_to(file := io.BytesIO())
        return _unpickle, (type(self), file.getvalue())

    def close(self) -> None:
        """Frees the buffer's memory. Batches already drawn stay valid.

        A shared buffer lives on until the last process that has it has closed it or ended.
        """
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


def _attach(cls: type[Buffer], invitation: Any) -> Buffer:
    buffer = cls.__new__(cls)
    buffer._hold(invitation.accept())
    return buffer
