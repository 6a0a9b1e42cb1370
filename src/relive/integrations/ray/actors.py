"""What runs in the cluster: the shards, and a directory of what must outlast a shard."""

import pickle
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from relive import Batch, Buffer, NotEnoughData, PerEpisode, Prioritized, Schema, Stats, Writer
from relive.integrations._internal import Array, options_of

# An id is the shard's restarts, and in the bits below, its own id * shards + its number.
ID_BITS = 48


def shard_file(folder: str | Path, number: int) -> Path:
    return Path(folder, f"shard-{number}.relive")


def split_ids(ids: Array, shards: int) -> tuple[Array, Array, Array]:
    """Each id's shard, that shard's restarts at the time, and its own id."""
    local, shard = np.divmod(ids % (1 << ID_BITS), shards)
    return shard, ids >> ID_BITS, local


class Directory:
    """It holds no steps, and takes no part in a draw."""

    def __init__(self, shards: int, checkpoint: str | None) -> None:
        self._checkpoint = checkpoint
        self._schema: Schema | None = None
        self._starts = [count() for _ in range(shards)]
        self._writer_ids, self._published = count(), None
        self._settings: list[dict[str, Any]] = [{}] * shards

    def register_start(self, number: int) -> tuple[int, str | None, dict[str, Any]]:
        """How often this shard has started before, its checkpoint, and how to start without one."""
        return next(self._starts[number]), self._checkpoint, self._settings[number]

    def register_writer(self, schema: Schema) -> tuple[int, Schema]:
        """A new writer's id, and the schema: that of the first writer, if there was none."""
        self._schema = self._schema or schema
        return next(self._writer_ids), self._schema

    def schema(self) -> Schema | None:
        return self._schema

    def saved(self, checkpoint: str) -> None:
        self._checkpoint = checkpoint

    def publish(self, handles: Any, schema: Schema | None, settings: list[dict[str, Any]]) -> None:
        self._published, self._schema, self._settings = handles, schema, settings

    def published(self) -> Any:
        return self._published


class Chunk(NamedTuple):
    """Steps of one writer for one shard."""

    writer_id: int
    number: int  # counts up, so that a chunk that Ray delivers twice is added once
    columns: dict[str, Any]
    streams: Array
    priorities: Array  # NaN where none was given
    ends: dict[int, list[int | None]]  # the streams whose episodes end before each row
    is_last: bool


class ShardStatus(NamedTuple):
    """It comes with every reply, so that any caller learns of a loss."""

    restarts: int
    added: int
    restored: int  # how many of those came from the checkpoint
    origin: str


class ShardDraw(NamedTuple):
    """A shard's part of a draw. A step's chance is its mass over the total of all the shards."""

    total: float
    drawn: Any = None  # a batch's values or a list of them, or else the reason why there is none
    masses: Array | None = None  # of the rows, under priorities
    least: float = 0.0  # in the shard, under normalize="buffer"


class Shard:
    """Ray builds it again, with the same arguments, whenever its process dies."""

    def __init__(self, name: str, number: int, shards: int, options: dict[str, Any]) -> None:
        self._number, self._shards = number, shards
        self._writers: dict[int, Writer] = {}
        self._last_chunks: dict[int, int] = {}
        self._unused = self._stale = 0
        # A handle kept here would keep the directory alive, and that keeps the shards alive.
        self._restarts, checkpoint, settings = ray.get(
            ray.get_actor(name).register_start.remote(number)
        )
        self._failure: Exception | None = None
        try:
            if checkpoint:
                self._buffer = Buffer.load(shard_file(checkpoint, number), **options)
            else:
                self._buffer = Buffer(**options)
            self._origin = f"from {checkpoint}" if checkpoint else "empty, for want of a save"
        except Exception as error:
            if not settings:  # its creator gets the error as it is, not as the death of an actor
                self._failure = error
                return
            self._buffer = Buffer(**settings)
            self._origin = f"empty, since its load failed: {error}"
        self._restored = self._buffer.stats().added

    def call(self, method: str, unused: int, arguments: tuple[Any, ...]) -> bytes:
        """`unused` counts steps that the caller drew earlier, and didn't need after all."""
        if self._failure:
            raise self._failure
        self._unused += unused
        result = getattr(self, method)(*arguments)
        status = ShardStatus(
            self._restarts, self._buffer.stats().added, self._restored, self._origin
        )
        # Ray handles one string faster than many arrays, and would make those read-only.
        return pickle.dumps((status, result), protocol=5)

    def describe(self) -> tuple[Any, ...]:
        return options_of(self._buffer), self._buffer.schema

    def stats(self) -> tuple[Stats, int]:
        stats = self._buffer.stats()
        sampled, stale = max(stats.sampled - self._unused, 0), stats.stale_updates + self._stale
        return replace(stats, sampled=sampled, stale_updates=stale), self._restarts

    def save(self, folder: str) -> None:
        self._buffer.save(shard_file(folder, self._number))

    def receive(self, chunk: Chunk) -> None:
        if chunk.number <= self._last_chunks.get(chunk.writer_id, -1):
            return
        self._last_chunks[chunk.writer_id] = chunk.number
        writer = self._writers.get(chunk.writer_id) or self._buffer.writer()
        self._writers[chunk.writer_id] = writer
        given, size = ~np.isnan(chunk.priorities), len(chunk.streams)
        cuts = {0, size, size + 1, *chunk.ends, *(np.flatnonzero(np.diff(given)) + 1).tolist()}
        try:
            for start, end in pairwise(sorted(cuts)):
                for stream in chunk.ends.get(start, ()):
                    writer.end_episode(stream)
                if start < size:
                    rows = slice(start, end)
                    writer.add_batch(
                        **Batch(chunk.columns)[rows],
                        streams=chunk.streams[rows],
                        priority=chunk.priorities[rows] if given[start] else None,
                    )
        except Exception:
            writer.end_episode()  # no window may bridge the lost steps
            raise
        finally:
            if chunk.is_last:
                self._writers.pop(chunk.writer_id).close()

    def draw(self, method: str, size: int, options: dict[str, Any]) -> Any:
        return self._with_global_ids(getattr(self._buffer, method)(size, **options))

    def draw_part(
        self, method: str, size: int, distinct: bool, options: dict[str, Any]
    ) -> ShardDraw:
        buffer, sampler = self._buffer, self._buffer.sampler
        by_episode = method == "sample_episodes" or isinstance(sampler, PerEpisode)
        total = buffer.num_episodes if by_episode else len(buffer)
        weighted = isinstance(sampler, Prioritized) and not by_episode
        try:
            # With beta = 1, weight * probability is the least probability.
            options = options | {"beta": 1.0} if weighted else options
            drawn = getattr(buffer, method)(min(size, total or 1) if distinct else size, **options)
        except NotEnoughData as error:
            return ShardDraw(0, str(error))
        if not (weighted and isinstance(sampler, Prioritized)):
            return ShardDraw(total, self._with_global_ids(drawn))
        masses = buffer.priorities(drawn.get("anchor_id", drawn.id)) ** sampler.alpha
        top = masses.argmax()
        whole, least = masses[top] / float(drawn.probability[top]), masses[top] * drawn.weight[top]
        return ShardDraw(whole, self._with_global_ids(drawn), masses, least)

    def update(self, method: str, ids: Array, values: dict[str, Any]) -> int:
        """Every shard gets all the entries, so a bad value makes all of them refuse."""
        number, restarts, local = split_ids(ids, self._shards)
        own = (number == self._number) & (ids >= 0)
        current = own & (restarts == self._restarts)
        applied: int = getattr(self._buffer, method)(np.where(current, local, -1), **values)
        self._stale += int((own & ~current).sum())
        return applied

    def _with_global_ids(self, drawn: Batch | list[Batch]) -> Any:
        if isinstance(drawn, list):
            return [self._with_global_ids(episode) for episode in drawn]
        values, offset = dict(drawn), (self._restarts << ID_BITS) + self._number
        for key in values.keys() & {"id", "anchor_id"} if offset or self._shards > 1 else ():
            values[key] = np.where(values[key] < 0, -1, values[key] * self._shards + offset)
        return values
