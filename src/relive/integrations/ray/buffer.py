"""The handle that users hold."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import ActorAlreadyExistsError

from relive import Batch, Sampler, Schema, Stats
from relive._util import arguments
from relive._util.background import BackgroundSaves
from relive._util.casting import Array
from relive._util.nests import Nest, map_leaves
from relive._util.subclasses import added_attributes, set_attributes
from relive.integrations._internal import bytes_when_full, convert_step, options_of_checkpoint
from relive.integrations.ray import placement, saves
from relive.integrations.ray.cluster import Cluster
from relive.integrations.ray.directory import Directory, shard_name
from relive.integrations.ray.draws import SHARDABLE, ShardedSampler
from relive.integrations.ray.shard import Shard, shard_file
from relive.integrations.ray.stock import Stock
from relive.integrations.ray.writer import RemoteWriter, RemoteWriting, Sender, flush_writers_of
from relive.options import BufferOptions, LoadOptions
from relive.source import DrawMark, Source, Traits
from relive.views.base import Values, View

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_SHARDS = 1024
_OWN_ATTRIBUTES = (
    "_cluster",
    "_writer",
    "_traits",
    "_sharded_sampler",
    "_is_creator",
    "_background",
    "_thread",
)
_REFUSED = {
    "shared": "each shard has a single process",
    "device": "batches travel as NumPy arrays. Use batches(device=...)",
    "when_full": "a shard would refuse a chunk long after its adds have returned",
    "max_uses": "shards draw spare rows, which would use up steps that nobody gets",
    "limit": "a shard that waited would block the calls that it waits for",
}


@dataclass(frozen=True)
class RemoteStats(Stats):
    """The sums of the shards' `Stats`, and how often shards have died and come back."""

    restarts: int = 0


class RemoteBuffer(Source[Array], RemoteWriting):
    """One buffer, spread over actors of the Ray cluster that this process has joined.

    Pass it to tasks and actors, or `find` it by name. Each copy is a writer of its own. Adds are
    sent in chunks: once a chunk is full or has waited 0.25 s for each shard, and at
    `flush`, which every draw and report of the same copy does first. Ids are opaque.

    Every step has the chance and the weight that it would have in one buffer. An update skips the
    ids from before a shard's restart as stale.

    Args:
        capacity: The steps kept, divided evenly among the shards. Each shard evicts its own oldest.
        shards: How many actors hold steps. Each stream stays on one.
        name: For `find`, within Ray's namespace.
        **buffer_options: Those of `Buffer`, except `shared`, `device`, `limit`, `max_uses` and
            `when_full`.

    Raises:
        MemoryError: With a `schema`, the nodes have no room for the shards when those are full.
    """

    def __init__(
        self,
        capacity: int,
        *,
        shards: int = 1,
        name: str | None = None,
        **buffer_options: Unpack[BufferOptions],
    ) -> None:
        shards = arguments.integer("shards", shards, most=MAX_SHARDS)
        self._create(shards, name, None, {"capacity": capacity, **buffer_options})

    def _create(
        self, shards: int, name: str | None, checkpoint: str | None, options: dict[str, Any]
    ) -> None:
        per_shard = _options_of_shards(shards, options)
        _require_ray()
        memory = placement.choose_memory(shards, _sizes_of_a_shard(checkpoint, per_shard))
        key = uuid.uuid4().hex
        name = f"relive-{key}" if name is None else name
        try:
            # The buffer ends with its creator anyway, so the directory is safest on the same node.
            directory = placement.start_here(Directory, name, key, shards, checkpoint, memory)
        except ActorAlreadyExistsError:
            raise ActorAlreadyExistsError(
                f"the name {name!r} is already taken: choose another or, if a buffer has it, "
                f"call RemoteBuffer.find({name!r})"
            ) from None
        actors: list[Any] = []
        cluster = Cluster(directory, actors, 0, None)  # to destroy, if only some shards start
        try:
            for number, own in enumerate(per_shard):
                given = name, key, number, shards, own
                actors.append(
                    placement.start_anywhere(Shard, shard_name(key, number), memory, *given)
                )
            cluster = Cluster(directory, actors, 0, None)
            placement.wait_for_start(actors, memory)
            settings, schemas = zip(*cluster.call_shards("describe"), strict=True)
            cluster.capacity = sum(own["capacity"] for own in settings)
            cluster.sampler = sampler = settings[0]["sampler"]
            if shards > 1 and not isinstance(sampler, SHARDABLE):
                raise _needs_one_shard(f"{sampler} orders all the steps")
            cluster.call_directory("publish", next(filter(None, schemas), None), settings)
        except BaseException:
            cluster.destroy()
            raise
        self._connect(cluster, options.get("seed"), is_creator=True)

    def _connect(self, cluster: Cluster, seed: int | None = None, is_creator: bool = False) -> None:
        self._cluster, self._writer = cluster, Sender(cluster, "RemoteBuffer")
        self._traits = Traits(cluster.sampler._has_priorities, cluster.sampler._has_priorities)
        self._sharded_sampler, self._is_creator = ShardedSampler(cluster, seed), is_creator
        self._background = BackgroundSaves()
        self._thread = threading.local()  # `stock` is set within a draw of `batches`

    def __getstate__(self) -> tuple[Cluster, dict[str, Any]]:
        return self._cluster, added_attributes(self, _OWN_ATTRIBUTES)

    def __setstate__(self, state: tuple[Cluster, dict[str, Any]]) -> None:
        self._connect(state[0])
        set_attributes(self, state[1])

    @classmethod
    def find(cls, name: str) -> RemoteBuffer:
        """The buffer of this name. Unlike a copy that was passed on, it doesn't keep it alive.

        Raises:
            ValueError: There is none, or its constructor hasn't returned yet.
        """
        _require_ray()
        buffer = cls.__new__(cls)
        buffer._connect(_find(name))
        return buffer

    def writer(self) -> RemoteWriter:
        """A new writer, whose streams never meet another's."""
        self._writer.require_open()
        return RemoteWriter(self._cluster)

    def save(
        self, path: str | os.PathLike[str], *, wait: bool = True, incremental: bool = False
    ) -> Future[None] | None:
        """Saves every shard into a folder that all nodes share. It holds the old save or the new.

        It first flushes all of this process's writers. The shards go on serving meanwhile. From
        then on, one that dies comes back from there. The options are those of `Buffer.save`.
        """
        save = partial(
            saves.save, self._cluster, path, arguments.boolean("incremental", incremental)
        )
        self.flush()
        flush_writers_of(self._cluster)
        if not arguments.boolean("wait", wait):
            return self._background.start(save, path, saves.turn)
        self._background.run(save, path, saves.turn)
        return None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        **overrides: Unpack[LoadOptions],
    ) -> RemoteBuffer:
        """A new buffer from what `save` wrote, with as many shards. See `Buffer.load`."""
        checkpoint, shards = saves.newest(path)
        buffer = cls.__new__(cls)
        buffer._create(shards, name, checkpoint, dict(overrides))
        return buffer

    def stats(self) -> RemoteStats:
        """The shards' counters, summed."""
        self.flush()
        parts = [asdict(stats) | {"restarts": n} for stats, n in self._cluster.call_shards("stats")]
        sums: dict[str, Any] = {key: sum(part[key] for part in parts) for key in parts[0]}
        return RemoteStats(**sums | {"replay_ratio": sums["sampled"] / max(sums["added"], 1)})

    def close(self) -> None:
        """Flushes and lets go of this copy. The creator's copy also ends the actors."""
        try:
            with saves.turn:  # a save in the background ends first
                self._writer.close()
                self._background.raise_failure()
            if self._cluster.is_usable and not self._is_creator:
                with suppress(ValueError):  # the creator's copy was closed first
                    self._cluster.results(self._cluster.report_use())
        finally:
            if self._is_creator:
                self._cluster.destroy()
                self._is_creator = False  # only now, so that a second call ends what Ctrl-C left

    @property
    def capacity(self) -> int:
        """The most steps that all the shards hold together."""
        return self._cluster.capacity

    @property
    def sampler(self) -> Sampler:
        """The rule by which steps are drawn."""
        sampler: Sampler = self._cluster.sampler
        return sampler

    @property
    def schema(self) -> Schema | None:
        """The fields of a step, or None until the first add."""
        return self._cluster.schema()

    def __len__(self) -> int:
        return self.stats().size

    def __repr__(self) -> str:
        shards = len(self._cluster.shards)
        return f"<RemoteBuffer of {self.capacity:,} steps in {shards} shard(s), {self.sampler}>"

    # As a source

    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        self._writer.require_open()
        exponent = self.sampler._exponent(beta)
        stock: Stock | None = getattr(self._thread, "stock", None)
        if stock and (values := stock.take(view, count, exponent)) is not None:
            return values
        self.flush()
        if len(self._cluster.shards) > 1 and view.why_unsplittable:
            raise _needs_one_shard(view.why_unsplittable)
        return self._sharded_sampler.draw(view, count, exponent)

    def _for_prefetching(self, method: Callable[..., Batch]) -> Callable[..., Batch]:
        stock = Stock(self._cluster, int(self._sharded_sampler.rng.integers(2**63)), self.flush)

        def draw_from_stock(*arguments: Any, **options: Any) -> Batch:
            self._thread.stock = stock
            try:
                return method(*arguments, **options)
            finally:
                self._thread.stock = None

        return draw_from_stock

    def _mark_draws(self) -> DrawMark:
        return DrawMark(self._sharded_sampler.mark())

    def _update(self, ids: Array, values: dict[str, Nest]) -> int:
        self._require_issued(ids)
        if (schema := self.schema) is None:
            return 0
        # Cast here, as a buffer would: a shard may lack the values' classes, or their device.
        fields = {name: schema.fields[name] for name in values}
        values = map_leaves(convert_step(fields, values, ids.shape).get, fields)
        if values.keys() & {"terminated", "truncated"}:
            self.flush()  # steps that wait here may continue the episode
        return self._cluster.update("update", ids, values)

    def _retire(self, ids: Array) -> int:
        self._require_issued(ids)
        return self._cluster.update("retire", ids, {})

    def _update_priorities(self, ids: Array, errors: Array) -> int:
        self._require_issued(ids)
        return self._cluster.update("update_priorities", ids, {"errors": errors})

    def _never_issued(self, ids: Array) -> Array:
        self._writer.require_open()
        return self._cluster.never_issued(ids)

    def _require_issued(self, ids: Array) -> None:
        if (unknown := self._never_issued(ids)).any():
            raise ValueError(f"id {ids[unknown].flat[0]} was never issued by this buffer")

    def _refuse_priorities(self, feature: str) -> None:
        self.sampler._require_priorities(feature)

    def _is_empty(self) -> bool:
        return not (self._cluster.has_heard_of_steps or len(self))


def _options_of_shards(shards: int, options: dict[str, Any]) -> list[dict[str, Any]]:
    for name, reason in _REFUSED.items():
        value = options.get(name)
        if value is not None and value is not False and value != "evict":  # device=0 is a GPU
            raise ValueError(f"a RemoteBuffer can't take {name}: {reason}")
    own = [dict(options) for _ in range(shards)]
    for number in range(shards):
        if "capacity" in options:
            capacity = arguments.integer("capacity", options["capacity"], least=shards)
            own[number]["capacity"] = (capacity + number) // shards
        if options.get("seed") is not None:
            seed = arguments.integer("seed", options["seed"], least=0, most=2**128)
            own[number]["seed"] = (seed * shards + number) % 2**128
    return own


def _sizes_of_a_shard(checkpoint: str | None, per_shard: list[dict[str, Any]]) -> list[int]:
    """The bytes to reserve for each shard, and then any smaller size that would do."""
    options = per_shard[-1]  # the largest
    if checkpoint is None:
        return [bytes_when_full(options)]
    files = [shard_file(checkpoint, number) for number in range(len(per_shard))]
    full = bytes_when_full(options_of_checkpoint(files[-1], options))
    # A save opens wherever its steps fit, even if its capacity doesn't.
    sizes = (sum(part.stat().st_size for part in (file, *file.glob("*"))) for file in files)
    return [full, min(full, max(sizes))]


def _find(name: str) -> Cluster:
    try:
        directory = ray.get_actor(name)
    except ValueError:
        raise ValueError(
            f"no buffer is named {name!r} in Ray's namespace "
            f"{ray.get_runtime_context().namespace!r}. It may be closed, or in another namespace"
        ) from None
    if not hasattr(directory, "published"):
        raise ValueError(f"the actor named {name!r} is not a RemoteBuffer")
    key, settings = Cluster(directory, [], 0, None).call_directory("published")
    if settings is None:
        raise ValueError(f"the buffer {name!r} is still starting")
    shards = [ray.get_actor(shard_name(key, number)) for number in range(len(settings))]
    capacity = sum(own["capacity"] for own in settings)
    return Cluster(directory, shards, capacity, settings[0]["sampler"])


def _require_ray() -> None:
    if not ray.is_initialized():
        raise RuntimeError(
            "call ray.init() first: a RemoteBuffer uses your cluster, and starts none"
        )


def _needs_one_shard(reason: str) -> ValueError:
    return ValueError(f"{reason}, so it needs shards=1")
