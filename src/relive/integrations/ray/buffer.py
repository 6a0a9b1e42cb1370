"""The handle that users hold."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, TypeVar

import ray
from ray.exceptions import ActorAlreadyExistsError

from relive import (
    Batch,
    Hindsight,
    Schema,
    SchemaError,
    Stats,
)
from relive.integrations._internal import (
    Array,
    Batches,
    RewardTransform,
    arguments,
    bytes_when_full,
    convert_step,
    draw_ahead,
    field_names,
    in_background,
    leaves,
    map_leaves,
    options_of_checkpoint,
    resolve_beta,
    to_flags,
    to_floats,
    to_ids,
)
from relive.integrations.ray import saves
from relive.integrations.ray.cluster import Cluster
from relive.integrations.ray.directory import Directory, shard_name
from relive.integrations.ray.draws import SHARDABLE, ShardedSampler
from relive.integrations.ray.padding import pad_episodes
from relive.integrations.ray.placement import start_actor
from relive.integrations.ray.shard import Shard, shard_file
from relive.integrations.ray.stock import Stock
from relive.integrations.ray.writer import RemoteWriter, RemoteWriting

T = TypeVar("T")

MAX_SHARDS = 1024
_REFUSED = {
    "shared": "each shard has a single process",
    "device": "batches travel as NumPy arrays. Use batches(device=...)",
    "limit": "a shard that waited would block the calls that it waits for",
}


@dataclass(frozen=True)
class RemoteStats(Stats):
    """The sums of the shards' `Stats`, and how often shards have died and come back."""

    restarts: int = 0


class RemoteBuffer(RemoteWriting):
    """One buffer, spread over actors of the Ray cluster that this process has joined.

    Pass it to tasks and actors, or `find` it by name. Each copy is a writer of its own. Adds are
    sent in chunks: at a later add, once a chunk is full or has waited 0.25 s for each shard, and
    at `flush`, which every draw and report of the same copy does first. Ids are opaque.

    Args:
        capacity: The steps kept, divided evenly among the shards. Each shard evicts its own oldest.
        shards: How many actors hold steps. Each stream stays on one.
        name: For `find`, within Ray's namespace.
        **buffer_options: Those of `Buffer`, except `shared`, `device` and `limit`.

    Raises:
        MemoryError: With a `schema`, the nodes have no room for the shards when those are full.
    """

    def __init__(
        self, capacity: int, *, shards: int = 1, name: str | None = None, **buffer_options: Any
    ) -> None:
        shards = arguments.integer("shards", shards, most=MAX_SHARDS)
        self._create(shards, name, None, {"capacity": capacity, **buffer_options})

    def _create(
        self, shards: int, name: str | None, checkpoint: str | None, options: dict[str, Any]
    ) -> None:
        per_shard = _options_of_shards(shards, options)
        _require_ray()
        sizes = _sizes_of_a_shard(checkpoint, per_shard)
        key = uuid.uuid4().hex
        name = f"relive-{key}" if name is None else name
        # The buffer ends with its creator anyway, so the directory is safest on the same node.
        here = ray.get_runtime_context().get_node_id()
        try:
            directory = start_actor(Directory, name, here, 0, name, key, shards, checkpoint)
        except ActorAlreadyExistsError:
            raise ActorAlreadyExistsError(
                f"the name {name!r} is already taken: choose another or, if a buffer has it, "
                f"call RemoteBuffer.find({name!r})"
            ) from None
        cluster = Cluster(directory, [], 0, None)
        try:
            nodes, memory = cluster.call_directory("place", here, sizes)
            actors = [
                start_actor(Shard, shard_name(key, n), nodes[n], memory, name, key, n, shards, own)
                for n, own in enumerate(per_shard)
            ]
            cluster = Cluster(directory, actors, 0, None)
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
        RemoteWriting.__init__(self, cluster)
        self._sharded_sampler, self._is_creator = ShardedSampler(cluster, seed), is_creator
        self._thread = threading.local()  # `stock` is set within a draw of `batches`

    def __getstate__(self) -> Cluster:
        return self._cluster

    def __setstate__(self, cluster: Cluster) -> None:
        self._connect(cluster)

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
        self._require_open()
        return RemoteWriter(self._cluster)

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
        """As `Buffer.sample`, with the chances and weights that one buffer would give."""
        options: dict[str, Any] = {"n_step": n_step, "gamma": gamma, "hindsight": hindsight}
        options |= {"reward_transform": reward_transform, "fields": field_names(fields)}
        return self._draw("sample", batch_size, beta, options)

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
        """As `Buffer.sample_sequences`."""
        options = {
            "length": arguments.integer("length", length),
            "burn_in": arguments.integer("burn_in", burn_in, least=0),
            "cross_episodes": cross_episodes,
            "pad": arguments.boolean("pad", pad),
            "align": align,
            "n_step": n_step,
            "gamma": gamma,
            "reward_transform": reward_transform,
            "fields": field_names(fields),
        }
        return self._draw("sample_sequences", batch_size, beta, options)

    def sample_episodes(self, count: int, *, replace: bool = False, **options: Any) -> list[Batch]:
        """As `Buffer.sample_episodes`."""
        return self._draw_episodes(count, replace, options, lambda drawn: list(map(Batch, drawn)))

    def sample_padded_episodes(
        self, count: int, *, length: int | None = None, replace: bool = False, **options: Any
    ) -> Batch:
        """As `Buffer.sample_padded_episodes`. The padding is added here, and doesn't travel."""
        length = length if length is None else arguments.integer("length", length)
        return self._draw_episodes(count, replace, options, partial(pad_episodes, length=length))

    def _draw_episodes(
        self, count: int, replace: bool, options: dict[str, Any], finish: Callable[[Any], T]
    ) -> T:
        count = arguments.integer("count", count)
        options |= {"replace": arguments.boolean("replace", replace)}
        options["fields"] = field_names(options.get("fields"))
        self._prepare_draw(options)
        return self._sharded_sampler.episodes(count, options, finish)

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        device: Any = None,
        transform: Callable[[Batch], Any] | None = None,
        **options: Any,
    ) -> Batches[Any]:
        """As `Buffer.batches`. For a fast consumer, each call to the shards fetches many."""
        if prefetch == 0:
            return draw_ahead(self, batch_size, prefetch, device, transform, options)
        stock = Stock(self._cluster, int(self._sharded_sampler.rng.integers(2**63)), self.flush)

        def from_stock(method: Callable[..., Batch]) -> Callable[..., Batch]:
            @wraps(method)
            def draw(*arguments: Any, **options: Any) -> Batch:
                self._thread.stock = stock
                try:
                    return method(*arguments, **options)
                finally:
                    self._thread.stock = None

            return draw

        source = SimpleNamespace(
            sample=from_stock(self.sample), sample_sequences=from_stock(self.sample_sequences)
        )
        return draw_ahead(source, batch_size, prefetch, device, transform, options)

    def _draw(self, method: str, size: int, beta: float | None, options: dict[str, Any]) -> Batch:
        size, exponent = arguments.integer("batch_size", size), resolve_beta(self.sampler, beta)
        self._require_open()
        stock: Stock | None = getattr(self._thread, "stock", None)
        if stock and (batch := stock.take(method, size, exponent, options)) is not None:
            return batch
        if self._prepare_draw(options):
            return self._sharded_sampler.steps(method, size, exponent, options)
        return Batch(self._sharded_sampler.from_one_shard(method, size, options | {"beta": beta}))

    def _prepare_draw(self, options: dict[str, Any]) -> bool:
        """Returns whether there are several shards."""
        self.flush()
        several = len(self._cluster.shards) > 1
        if several and not options.get("pad", True):
            raise _needs_one_shard("under pad=False a shard's share of a batch is unknown")
        if several and getattr(options.get("hindsight"), "strategy", None) == "random":
            raise _needs_one_shard('the strategy "random" takes goals from all the steps')
        return several

    def update(self, ids: Any, **values: Any) -> int:
        """As `Buffer.update`. Ids from before a shard's restart are skipped as stale."""
        self._require_open()
        ids, schema = to_ids(ids), self._cluster.schema()
        # Cast here, as a buffer would: a shard may lack the values' classes, or their device.
        allowed = ("reward", *schema.extras) if schema else ()
        fields = {name: schema.fields[name] for name in values if schema and name in allowed}
        for field in (field for field in leaves(fields) if field.ragged):
            raise SchemaError(f"{field.name}: update can't rewrite a field of varying size")
        arrays = convert_step(fields, {name: values[name] for name in fields}, ids.shape)
        converted = map_leaves(arrays.get, fields)
        if "terminated" in values:
            flags = converted["terminated"] = to_flags(
                "terminated", values["terminated"], ids.shape
            )
            self.flush()  # steps that wait here may continue the episode
            self._cluster.call_shards("check_ends", ids, flags)  # before any shard has changed
        # The shards refuse any other name.
        return self._update("update", ids, dict.fromkeys(values) | converted)

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """As `Buffer.update_priorities`. Ids from before a shard's restart are skipped as stale."""
        return self._update(
            "update_priorities", to_ids(ids), {"errors": to_floats("errors", errors)}
        )

    def _update(self, method: str, ids: Array, values: dict[str, Any]) -> int:
        self._require_open()
        self._cluster.require_issued(ids)
        return self._cluster.update(method, ids, values)

    def save(
        self, path: str | os.PathLike[str], *, wait: bool = True, incremental: bool = False
    ) -> Future[None] | None:
        """Saves every shard into a folder that all nodes share. It holds the old save or the new.

        The shards go on serving meanwhile. From then on, one that dies comes back from there. The
        options are those of `Buffer.save`.
        """
        save = partial(
            saves.save, self._cluster, path, arguments.boolean("incremental", incremental)
        )
        self.flush()
        if not arguments.boolean("wait", wait):
            return in_background(save, f"the save to {path}", saves.turn)
        save()
        return None

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, name: str | None = None, **overrides: Any
    ) -> RemoteBuffer:
        """A new buffer from what `save` wrote, with as many shards. See `Buffer.load`."""
        checkpoint, shards = saves.newest(path)
        buffer = cls.__new__(cls)
        buffer._create(shards, name, checkpoint, overrides)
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
                self._finish()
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
    def sampler(self) -> Any:
        """The rule by which steps are drawn."""
        return self._cluster.sampler

    @property
    def schema(self) -> Schema | None:
        """The fields of a step, or None until the first add."""
        return self._cluster.schema()

    def __len__(self) -> int:
        return self.stats().size

    def __enter__(self) -> RemoteBuffer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shards = len(self._cluster.shards)
        return f"<RemoteBuffer of {self.capacity:,} steps in {shards} shard(s), {self.sampler}>"


def _options_of_shards(shards: int, options: dict[str, Any]) -> list[dict[str, Any]]:
    for name, reason in _REFUSED.items():
        if options.get(name) is not None and options[name] is not False:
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
    """The bytes to reserve for each, and what would do if the cluster hasn't that much."""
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
