"""Draws from several shards, as one buffer that held all their steps would."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from relive import NotEnoughData, PerEpisode, Prioritized, Uniform
from relive._combine import bounds_of, split_by_shares
from relive._util.casting import Array
from relive.integrations.ray.cluster import Cluster, new_call_id
from relive.integrations.ray.messages import ShardDraw
from relive.views.base import Values, View

SHARDABLE = Uniform, Prioritized, PerEpisode  # any other sampler orders all the steps
REMEMBERED_DRAWS = 16  # a mixture may have one buffer as several of its members


class Request(NamedTuple):
    """One batch. A unit is what the sampler picks: a step, an episode, or PerEpisode's group."""

    view: View
    units: int
    group: int
    distinct: bool
    nbytes: int


class _Made(NamedTuple):
    """A draw, and the sampler's state before it."""

    id: int
    random_state: Any
    shares: Array


class _LatestDraws(threading.local):
    def __init__(self) -> None:
        self.draws: deque[_Made] = deque(maxlen=REMEMBERED_DRAWS)


class ShardedSampler:
    """A copy's random state, and what it last heard of the shards' shares."""

    def __init__(self, cluster: Cluster, seed: int | None) -> None:
        self.cluster, self.rng = cluster, np.random.default_rng(seed)
        self.shares = np.full(len(cluster.shards), 1 / len(cluster.shards))
        self._latest = _LatestDraws()

    def draw(self, view: View, count: int, beta: float) -> Values:
        request, undo, id = self.request(view, count), self.mark(), new_call_id()
        try:
            self._latest.draws.append(_Made(id, self.rng.bit_generator.state, self.shares))
            if len(self.cluster.shards) > 1:
                return Draw(self, id, request).next_batch(beta)
            values: Values = self.cluster.call_shards("draw", id, view, count, beta)[0]
            return values
        except BaseException:
            undo()
            raise

    def mark(self) -> Callable[[], None]:
        """Returns a function that takes back the draws that this thread makes from now on."""
        draws = self._latest.draws
        last = draws[-1] if draws else None

        def undo() -> None:
            while draws and draws[-1] is not last:
                id, self.rng.bit_generator.state, self.shares = draws.pop()
                self.cluster.take_back(id)

        return undo

    def request(self, view: View, count: int) -> Request:
        sampler, schema = self.cluster.sampler, self.cluster.schema()
        # Each shard's part might be within the limit, and together they would fill the memory.
        nbytes = view.check_size(count, schema._field_bytes() if schema else {})
        if view.draws_episodes:
            return Request(view, count, 1, view.draws_distinct_episodes, nbytes)
        group = sampler.steps if isinstance(sampler, PerEpisode) else 1
        if count % group:
            raise ValueError(
                f"batch_size must be a multiple of PerEpisode's steps, {group}, got {count}"
            )
        return Request(view, count // group, group, sampler == Uniform(replace=False), nbytes)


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
        self._values: list[Values] = []  # of the parts
        self._masses: Array | None = None  # of the parts' rows, end to end
        self._pending = self._ask(dict(enumerate(sampler.shares * request.units)))

    def next_batch(self, beta: float) -> Values:
        if not self._values:
            self._collect()
        groups = self._take_rows().reshape(-1, self._request.group)
        order = groups[self._sampler.rng.permutation(len(groups))].ravel()
        values = self._request.view.join(self._values, order)
        if self._masses is not None:
            masses = self._masses[order]
            least = masses.min()
            if self._sampler.cluster.sampler.normalize == "buffer":
                least = min(least, *(part.least for part in self._parts.values()))
            values["probability"] = (masses / self._total).astype(np.float32)
            values["weight"] = ((least / masses) ** beta).astype(np.float32)
        return values

    def _ask(self, units: dict[int, Any]) -> dict[int, Any]:
        cluster, request = self._sampler.cluster, self._request
        pending = {}
        for shard, share in units.items():
            count = request.group * int(1.05 * share + 2 if len(cluster.shards) > 1 else share)
            call = self._id, request.view, count, request.distinct, self._ahead
            pending[shard] = cluster.send(shard, "draw_part", *call)
        return pending

    def _collect(self) -> None:
        cluster, (view, units, group, distinct, _) = self._sampler.cluster, self._request
        parts = [ShardDraw(0)] * len(cluster.shards)
        while self._pending:
            for shard, part in zip(self._pending, cluster.results(self._pending), strict=True):
                parts[shard] = part
            self._total = sum(part.total for part in parts)
            if not self._total:
                raise NotEnoughData(parts[0].values)
            if distinct and units > self._total:
                raise _too_few(view, units, self._total)
            bounds = bounds_of(part.total for part in parts)
            self._counts = [split_by_shares(units, bounds, one) for one in self._fractions]
            most = enumerate(map(max, zip(*self._counts, strict=True)))
            self._pending = self._ask(
                {shard: n for shard, n in most if n * group * self.size > len(parts[shard].steps)}
            )
        self._sampler.shares = np.diff(bounds)
        self._parts = {shard: part for shard, part in enumerate(parts) if part.total}
        parts = list(self._parts.values())
        self._values = [part.values for part in parts]
        if self.size > 1 and len(parts) > 1:  # or else each batch would join ragged fields anew
            rows = np.arange(sum(len(part.steps) for part in parts))
            self._values = [view.join(self._values, rows)]
        if masses := [part.masses for part in parts if part.masses is not None]:
            self._masses = np.concatenate(masses)

    def _take_rows(self) -> Array:
        """The next batch's rows, counted through all the parts. From now on they count as sampled.

        They are the first that each shard drew for this batch, since a shard's are in random order.
        """
        index, self.left = self.size - self.left, self.left - 1
        runs, rows_before = [], 0
        for shard, part in self._parts.items():
            start = index * len(part.steps) // self.size
            end = start + self._counts[index][shard] * self._request.group
            self._used[shard] += int(part.steps[start:end].sum())
            self._sampler.cluster.note_use(shard, self._id, self._used[shard])
            runs.append(np.arange(rows_before + start, rows_before + end))
            rows_before += len(part.steps)
        return np.concatenate(runs)


def _too_few(view: View, wanted: int, held: float) -> NotEnoughData:
    noun, kind = ("episodes", " whole ones") if view.draws_episodes else ("steps", "")
    return NotEnoughData(f"can't draw {wanted} distinct {noun}: the buffer holds {held}{kind}")
