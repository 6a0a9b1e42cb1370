"""Draws from several shards, as one buffer that held all their steps would."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from relive import Batch, NotEnoughData, PerEpisode, Prioritized, Uniform
from relive.integrations._internal import (
    Array,
    check_batch_size,
    concatenate,
    leaves,
    map_leaves,
    split_by_shares,
    take_rows,
)
from relive.integrations.ray.cluster import Cluster, new_call_id
from relive.integrations.ray.messages import ShardDraw, count_steps

T = TypeVar("T")

SHARDABLE = Uniform, Prioritized, PerEpisode  # any other sampler orders all the steps


class Request(NamedTuple):
    """One batch. A unit is what the sampler picks: a step, an episode, or PerEpisode's group."""

    method: str
    units: int
    group: int
    distinct: bool
    options: dict[str, Any]
    nbytes: int


class ShardedSampler:
    """A copy's random state, and what it last heard of the shards' shares."""

    def __init__(self, cluster: Cluster, seed: int | None) -> None:
        self.cluster, self.rng = cluster, np.random.default_rng(seed)
        self.shares = np.full(len(cluster.shards), 1 / len(cluster.shards))

    def from_one_shard(self, method: str, size: int, options: dict[str, Any]) -> Any:
        with self._drawing() as id:
            return self.cluster.call_shards("draw", id, method, size, options)[0]

    def steps(self, method: str, size: int, beta: float, options: dict[str, Any]) -> Batch:
        request = self.request(method, size, options)
        with self._drawing() as id:
            return Draw(self, id, request).next_batch(beta)

    def episodes(self, count: int, options: dict[str, Any], finish: Callable[[Any], T]) -> T:
        """`finish` gets each episode's values. If it fails, the draw is taken back."""
        nbytes = self._checked_bytes(count, options)  # each has a step at least
        with self._drawing() as id:
            if len(self.cluster.shards) == 1:
                call = "draw", id, "sample_episodes", count, options
                return finish(self.cluster.call_shards(*call)[0])
            request = Request("sample_episodes", count, 1, not options["replace"], options, nbytes)
            return finish(Draw(self, id, request).episodes())

    def request(self, method: str, size: int, options: dict[str, Any]) -> Request:
        sampler = self.cluster.sampler
        group = sampler.steps if isinstance(sampler, PerEpisode) else 1
        if size % group:
            raise ValueError(
                f"batch_size must be a multiple of PerEpisode's steps, {group}, got {size}"
            )
        distinct, nbytes = sampler == Uniform(replace=False), self._checked_bytes(size, options)
        return Request(method, size // group, group, distinct, options, nbytes)

    @contextmanager
    def _drawing(self) -> Iterator[int]:
        """Gives a draw its id, and takes the draw back if it fails."""
        id, before = new_call_id(), (self.rng.bit_generator.state, self.shares)
        try:
            yield id
        except BaseException:
            self.rng.bit_generator.state, self.shares = before
            self.cluster.take_back(id)
            raise

    def _checked_bytes(self, size: int, options: dict[str, Any]) -> int:
        """Each shard's part might be within the limit, and together they would fill the memory."""
        schema, names = self.cluster.schema(), options.get("fields")
        fields = schema.fields if schema else {}
        wanted = {key: fields[key] for key in fields if names is None or key in names}
        step_bytes: int = sum(field.nbytes for field in leaves(wanted))
        steps: int = size * (options.get("length", 1) + options.get("burn_in", 0))
        return check_batch_size(steps, step_bytes)


class Draw:
    """One call to each shard, for a batch that is wanted now or for `ahead` batches to come.

    A shard's share of a batch is its share of the total mass, rounded at random. Asking for the
    masses first would take a second round trip. So each shard sends its mass with a few more rows
    than its last share, and is asked again only if those turn out too few.
    """

    def __init__(self, sampler: ShardedSampler, id: int, request: Request, ahead: int = 0) -> None:
        self._sampler, self._id, self._request, self._ahead = sampler, id, request, ahead
        self.size = self.left = ahead or 1  # in batches
        self._fractions = sampler.rng.random(self.size).tolist()
        self._parts: dict[int, ShardDraw] = {}  # of the shards that have any mass
        self._counts: list[list[int]] = []  # the units of each batch from each shard
        self._used = [0] * len(sampler.shares)
        self._total = 0.0
        self._values: dict[str, Any] = {}  # the parts, end to end
        self._masses: Array | None = None
        self._pending = self._ask(dict(enumerate(sampler.shares * request.units)))

    def next_batch(self, beta: float) -> Batch:
        if not self._values:
            self._collect()
            self._join()
        # The rows wanted are the first of each part, since a shard's are in random order.
        runs, start = [], 0
        for part, rows in self._take():
            runs.append(np.arange(start + rows.start, start + rows.stop))
            start += _length(part)
        groups = np.concatenate(runs).reshape(-1, self._request.group)
        order = groups[self._sampler.rng.permutation(len(groups))].ravel()
        values = map_leaves(lambda leaf: take_rows(leaf, order), self._values)
        if self._masses is not None:
            masses = self._masses[order]
            least = masses.min()
            if self._sampler.cluster.sampler.normalize == "buffer":
                least = min(least, *(part.least for part in self._parts.values()))
            values["probability"] = (masses / self._total).astype(np.float32)
            values["weight"] = ((least / masses) ** beta).astype(np.float32)
        return Batch(values)

    def episodes(self) -> list[Any]:
        self._collect()
        drawn = [episode for part, rows in self._take() for episode in part.drawn[rows]]
        return [drawn[index] for index in self._sampler.rng.permutation(len(drawn))]

    def _ask(self, units: dict[int, Any]) -> dict[int, Any]:
        cluster, request = self._sampler.cluster, self._request
        pending = {}
        for shard, share in units.items():
            size = request.group * int(1.05 * share + 2 if len(cluster.shards) > 1 else share)
            call = self._id, request.method, size, request.distinct, request.options, self._ahead
            pending[shard] = cluster.send(shard, "draw_part", *call)
        return pending

    def _collect(self) -> None:
        cluster, (method, units, group, distinct, *_) = self._sampler.cluster, self._request
        parts = [ShardDraw(0)] * len(cluster.shards)
        while self._pending:
            for shard, part in zip(self._pending, cluster.results(self._pending), strict=True):
                parts[shard] = part
            totals = np.cumsum([0, *(part.total for part in parts)])
            if not totals[-1]:
                raise NotEnoughData(parts[0].drawn)
            if distinct and units > totals[-1]:
                raise _too_few(method, units, totals[-1])
            bounds = (totals / totals[-1]).tolist()
            self._counts = [split_by_shares(units, bounds, one) for one in self._fractions]
            most = enumerate(map(max, zip(*self._counts, strict=True)))
            self._pending = self._ask(
                {shard: n for shard, n in most if n * group * self.size > _length(parts[shard])}
            )
        self._sampler.shares, self._total = np.diff(totals) / totals[-1], totals[-1]
        self._parts = {shard: part for shard, part in enumerate(parts) if part.total}

    def _join(self) -> None:
        parts = self._parts.values()
        self._values = map_leaves(concatenate, *(p.drawn for p in parts))
        if masses := [part.masses for part in parts if part.masses is not None]:
            self._masses = np.concatenate(masses)

    def _take(self) -> list[tuple[ShardDraw, slice]]:
        """The next batch's rows of each part, which from now on count as sampled."""
        index, self.left = self.size - self.left, self.left - 1
        taken = []
        for shard, part in self._parts.items():
            start = index * _length(part) // self.size
            rows = slice(start, start + self._counts[index][shard] * self._request.group)
            self._used[shard] += count_steps(part.drawn, rows)
            self._sampler.cluster.note_use(shard, self._id, self._used[shard])
            taken.append((part, rows))
        return taken


def _length(part: ShardDraw) -> int:
    if not part.total:
        return 0
    return len(part.drawn if isinstance(part.drawn, list) else part.drawn["weight"])


def _too_few(method: str, wanted: int, held: int) -> NotEnoughData:
    noun, kind = ("episodes", " whole ones") if method == "sample_episodes" else ("steps", "")
    return NotEnoughData(f"can't draw {wanted} distinct {noun}: the buffer holds {held}{kind}")
