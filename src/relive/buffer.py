"""The buffer: a source that holds its steps in one ring, in this process or in shared memory."""

from __future__ import annotations

import io
import multiprocessing
import os
from collections.abc import Iterable
from concurrent.futures import Future
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import numpy as np

from relive import _kernel
from relive._checkpoint import saving
from relive._checkpoint.container import Container
from relive._checkpoint.export import Subject
from relive._checkpoint.loading import Loader
from relive._checkpoint.reading import opened
from relive._checkpoint.zip_file import ZipReader
from relive._core.appender import Appender
from relive._core.copying import copy_steps
from relive._core.core import Core
from relive._core.settings import Settings
from relive._core.sharing import SharedHandle
from relive._core.stacks import FrameStack
from relive._core.storage import NoFastPath
from relive._local import LocalSource
from relive._util import arguments
from relive._util.casting import INT64, Array, to_ids
from relive._util.closing import Closing
from relive._util.kinds import Device, Kind
from relive._util.subclasses import added_attributes, set_attributes
from relive.errors import CheckpointError
from relive.options import HostOptions, LoadOptions
from relive.pacing import RateLimit
from relive.samplers import Sampler, Uniform
from relive.schema import Schema, with_ragged
from relive.selection import FixedSelection, Rule, RuleSelection, Selection
from relive.source import Traits
from relive.stats import Stats as Stats  # released pickles look for it in this module
from relive.views.base import Values, View
from relive.views.episodes import Episodes
from relive.views.options import fast_reader
from relive.writer import Writer, Writing

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

_OWN_ATTRIBUTES = "_core", "_writer", "_traits", "_default_beta", "_fast_reader", "load"


class Buffer(LocalSource[Kind], Writing[int, Array], Closing):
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
        check_collection: Whether an add is refused once the steps show a bug of the collection
            loop, such as rows that only reset an env.
        when_full: With `"raise"`, an add that would evict a step raises `BufferFull`. With
            `"wait"`, an add waits rather than evict a step that isn't retired, and a draw waits
            rather than raise `NotEnoughData`.
        timeout: The seconds after which such a wait raises `TimeoutError`, or None for no limit.
        max_uses: Retires a step once it has been drawn so many times. Batches then have `uses`.
    """

    @overload
    def __init__(
        self: Buffer[Array], capacity: int, *, device: None = None, **options: Unpack[HostOptions]
    ) -> None: ...
    @overload
    def __init__(
        self: Buffer[torch.Tensor], capacity: int, *, device: Device, **options: Unpack[HostOptions]
    ) -> None: ...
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
        device: Device | None = None,
        scratch_dir: str | os.PathLike[str] | None = None,
        shared: bool = False,
        limit: RateLimit | None = None,
        ragged: Iterable[str] = (),
        check_collection: bool = True,
        when_full: Literal["evict", "raise", "wait"] = "evict",
        timeout: float | None = 60.0,
        max_uses: int | None = None,
    ) -> None:
        settings = Settings(
            capacity,
            sampler,
            seed,
            check_continuity,
            frame_stack,
            stack_axis,
            compress,
            device,
            scratch_dir,
            shared,
            limit,
            ragged,
            check_collection,
            when_full,
            timeout,
            max_uses,
        )
        self._set_core(Core(settings))
        if schema is not None:
            if not isinstance(schema, Schema):
                raise TypeError(f"schema must be a relive.Schema, got {type(schema).__name__}")
            self._core.storage = self._core.build(with_ragged(schema, settings.ragged))

    def writer(self) -> Writer:
        """A new writer, whose streams never meet the buffer's own or another writer's."""
        self._core.if_built()
        return Writer(self._core)

    def adopt(self) -> None:
        """Lets this process change its copy of a buffer that isn't `shared`.

        A process that is forked, or is sent the buffer by `multiprocessing`, gets a copy. It can
        draw from that at once. A change raises until this call, since the original won't see it.
        """
        self._core.adopt()

    def extend_from(self, source: Buffer[Any] | Selection[Any], **extras: Any) -> Array:
        """Copies a buffer or a fixed selection, and returns the new ids.

        The steps keep their order, episodes, flags and retirements, and get new steps' priorities.
        A part of an episode becomes a cut episode. Each keyword is an extra with that one value.

        Raises:
            SchemaError: The fields differ from this buffer's. Nothing has changed.
        """
        if not isinstance(source, LocalSource):
            raise TypeError(
                f"extend_from takes a Buffer or a Selection, got {type(source).__name__}"
            )
        return copy_steps(source._core, source.ids(), self._core, extras)

    # Selecting

    def select(
        self, ids: Any = None, seed: int | None = None, *, episodes: Any = None
    ) -> Selection[Kind]:
        """A source that draws uniformly from these ids, while they are stored and not retired.

        It copies no steps, and its windows read the whole buffer. `episodes=` takes the ids of
        episodes' oldest stored steps, each of which stands for the steps that its episode has now.
        """
        if (ids is None) == (episodes is None):
            raise TypeError("select takes either ids or episodes=")
        if ids is None:
            ids = to_ids(episodes, "episodes")
            ids = ids[ids != -1]
            if (later := ids[self.locate(ids)[1] > 0]).size:
                raise ValueError(
                    f"episodes: id {later[0]} doesn't begin its episode. Pass first ids, and not "
                    "episodes' numbers: buffer.episodes().first_id[numbers], or locate(ids)[0]"
                )
            if storage := self._core.if_built():
                ids, _ = _kernel.episode_steps(storage.store, np.unique(ids), False)
        return FixedSelection(self, to_ids(ids), seed)

    def draw_by(self, rule: Rule, seed: int | None = None) -> Selection[Kind]:
        """A source whose steps are chosen by `rule(count, rng)`, with a NumPy generator.

        The rule returns `count` stored ids, or a pair of those and their weights. In a draw of
        episodes, an id stands for its episode. It runs with no lock held. If some of its ids can't
        be drawn, as when they are retired or have just been evicted, it is asked again for others.
        """
        return RuleSelection(self, rule, seed)

    def episodes(self) -> Episodes:
        """Arrays of the `first_id`, `length` and `total_reward` of each whole episode.

        It reads every stored reward, so call it for reports and not on every step.
        """
        if (storage := self._core.if_built()) is None:
            return Episodes(np.empty(0, INT64), np.empty(0, INT64), np.empty(0))
        first_ids, lengths, returns = storage.store.episode_table()
        return Episodes(first_ids, lengths, returns.reshape(-1, *storage.fields["reward"].shape))

    def ids(self) -> Array:
        """The ids of the stored steps, oldest first."""
        storage = self._core.if_built()
        return storage.store.ids() if storage else np.empty(0, INT64)

    # Evicting

    def drop_before(self, id: int) -> int:
        """Evicts every step with a smaller id, and returns how many that was."""
        id = arguments.integer("id", id, least=0, most=self.stats().added)
        storage = self._core.if_built()
        return storage.store.drop_before(id) if storage else 0

    def clear(self) -> None:
        """Evicts every step and ends every episode. The schema stays, and ids are not reused."""
        if storage := self._core.if_built():
            storage.store.clear()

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
                it. If nobody collects its error, the next `save` or `close` raises that.
            incremental: Whether to write only what has changed since the last save to this folder.
        """
        incremental = arguments.boolean("incremental", incremental)
        if not arguments.boolean("wait", wait):
            return saving.begin_save(self._core, path, incremental)
        saving.save(self._core, path, incremental, Subject.of(self._core))
        return None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        in_place: bool = False,
        **overrides: Unpack[LoadOptions],
    ) -> Buffer:
        """Reads a file or folder. The buffer then gives the batches that the saved one would have.

        `overrides` are arguments of the constructor, such as `capacity` (the newest steps are
        kept), `sampler` or `seed`. `device` and `scratch_dir` aren't saved, so pass them again.

        With `in_place`, a file's frames stay there, and each draw reads those that it needs. So it
        opens quickly, may be larger than memory, and processes share one cached copy. The buffer
        takes no adds, and the frames' checksums are left to `relive verify`.

        Raises:
            CheckpointError: The file is damaged, foreign, or from a newer version.
            FileNotFoundError: No save to this path has been completed.
        """
        with opened(path) as container:
            if container.manifest.is_archive:
                raise CheckpointError("this is an archive's file: use relive.Archive.load")
            return cls._restore(container, {**overrides, "in_place": in_place})

    # State

    def close(self) -> None:
        """Frees the buffer's memory, once any save has ended. Batches already drawn stay valid.

        A shared buffer lives on until the last process that has it has closed it or ended.
        """
        self._core.close()

    def stats(self) -> Stats:
        """The buffer's counters, all from one moment."""
        storage = self._core.if_built()
        if storage is None:
            return Stats()
        counts = storage.counts()
        del counts["completed"]
        return Stats(**counts, replay_ratio=counts["sampled"] / max(counts["added"], 1))

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds."""
        return self._core.settings.capacity

    @property
    def sampler(self) -> Sampler:
        """The rule by which steps are drawn."""
        return self._core.settings.sampler

    @property
    def num_episodes(self) -> int:
        """The number of episodes that have ended and are stored whole."""
        storage = self._core.if_built()
        return storage.store.whole_episodes() if storage else 0

    @property
    def nbytes(self) -> int:
        """The bytes held now. They grow as the ring fills for the first time."""
        return self.stats().nbytes

    def __len__(self) -> int:
        storage = self._core.if_built()
        return storage.store.size() if storage else 0

    def __repr__(self) -> str:
        if self._core.closed:
            return f"<Buffer of {self.capacity:,} steps, closed>"
        return (
            f"<Buffer with {len(self):,} of {self.capacity:,} steps in "
            f"{self.nbytes / 1e6:,.1f} MB, {self.sampler}, {self.schema or 'no schema yet'}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:  # whichever pickler is at work
            return self._reduce_for_a_process()
        return _rebuild, (type(self), self._checkpoint()), self.__getstate__() or None

    def __getstate__(self) -> Any:
        return added_attributes(self, _OWN_ATTRIBUTES)

    def __setstate__(self, state: Any) -> None:
        set_attributes(self, state)

    # As a source

    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        if self._fast_reader is None and (storage := self._core.storage):
            self._fast_reader = fast_reader(storage, self._default_beta) or NoFastPath()
        return self._draw_rows(view, count, self._default_beta if beta is None else beta)

    def _is_empty(self) -> bool:
        storage = self._core.if_built()
        return not (storage and storage.store.count_drawable(False, False))

    # Private helpers

    def _set_core(self, core: Core) -> None:
        self._core, self._writer, settings = core, Appender(core, is_own=True), core.settings
        prioritized, counts_uses = settings.sampler._has_priorities, bool(settings.max_uses)
        self._traits = Traits(
            takes_priorities=prioritized,
            gives_probability=prioritized,
            device=settings.device,
            waits_for_steps=settings.draws_wait,
            counts_uses=counts_uses,
            gives_uses=counts_uses,
            is_queue=counts_uses and settings.when_full == "wait",
        )
        self._default_beta, self._fast_reader = settings.sampler._exponent(None), None
        vars(self)["load"] = _refuse_to_load_in_place
        reduction.register(type(self), type(self)._reduce_for_a_process)

    @classmethod
    def _restore(cls, container: Container, overrides: dict[str, Any]) -> Buffer:
        loader = Loader(container, overrides)
        buffer = cls(**loader.options)
        loader.restore(buffer._core)
        return buffer

    def _checkpoint(self) -> bytes:
        saving.write_to(self._core, file := io.BytesIO())
        return file.getvalue()

    def _reduce_for_a_process(self) -> tuple[Any, ...]:
        """What `multiprocessing` sends: the same memory if that is shared, and else a copy."""
        core, state = self._core, self.__getstate__() or None
        if core.settings.shared:
            return _attach, (type(self), SharedHandle(core)), state
        number = core.storage.store.number_a_copy() if core.storage else 0
        parent = multiprocessing.parent_process()
        owners = (os.getpid(), parent.pid if parent else None)
        return _rebuild_elsewhere, (type(self), self._checkpoint(), number, owners), state


def _refuse_to_load_in_place(*arguments: Any, **overrides: Any) -> NoReturn:
    raise TypeError("load returns a new buffer: write buffer = relive.Buffer.load(path)")


# Pickles name these functions, so they must stay here.


def _unpickle(cls: type[Buffer], checkpoint: bytes) -> Buffer:
    """For release 0.1, whose pickles lack a subclass's attributes, and so need its constructor."""
    return cls._restore(ZipReader(io.BytesIO(checkpoint)), {})


def _rebuild(cls: type[Buffer], checkpoint: bytes) -> Buffer:
    buffer = cls.__new__(cls)
    buffer._set_core(_unpickle(Buffer, checkpoint)._core)
    return buffer


def _rebuild_elsewhere(
    cls: type[Buffer], checkpoint: bytes, number: int, owners: tuple[int, int | None]
) -> Buffer:
    """A worker gets a copy, as by a fork. A buffer that a worker sends back is its parent's own."""
    buffer = _rebuild(cls, checkpoint)
    if os.getpid() not in owners:
        buffer._core.mark_as_copy(number)
    return buffer


def _attach(cls: type[Buffer], handle: SharedHandle) -> Buffer:
    buffer = cls.__new__(cls)
    buffer._set_core(handle.attach())
    return buffer
