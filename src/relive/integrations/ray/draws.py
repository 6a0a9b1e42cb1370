"""Draws from several shards, as one buffer that held all their steps would."""

from typing import Any

import numpy as np

from relive import Batch, NotEnoughData, PerEpisode, Uniform
from relive.integrations._internal import map_leaves, split_by_shares
from relive.integrations.ray.actors import ShardDraw
from relive.integrations.ray.cluster import Cluster


class ShardedSampler:
    """A shard's share of a batch is its share of the total mass, rounded at random.

    Asking for the masses first would take a second round trip. So each shard sends its mass with a
    few more rows than its last share, and is asked again only if those turn out too few.
    """

    def __init__(self, cluster: Cluster, seed: int | None) -> None:
        self._cluster, self._rng = cluster, np.random.default_rng(seed)
        self._shares = np.full(len(cluster.shards), 1 / len(cluster.shards))

    def steps(self, method: str, size: int, beta: float, options: dict[str, Any]) -> Batch:
        sampler = self._cluster.sampler
        group = sampler.steps if isinstance(sampler, PerEpisode) else 1
        if size % group:
            raise ValueError(
                f"batch_size must be a multiple of PerEpisode's steps, {group}, got {size}"
            )
        distinct = sampler == Uniform(replace=False)
        parts, counts, total = self._collect(method, size // group, group, distinct, options)

        # The rows wanted are the first of each part, since a shard's are in random order.
        starts = np.cumsum([0, *map(_length, parts[:-1])])
        groups = np.concatenate([at + np.arange(n) for at, n in zip(starts, counts, strict=True)])
        rows = self._rng.permutation(groups.reshape(-1, group)).ravel()
        values = map_leaves(
            lambda *arrays: np.concatenate(arrays).take(rows, 0), *(part.drawn for part in parts)
        )
        if parts[0].masses is not None:
            masses = np.concatenate([np.asarray(part.masses) for part in parts])[rows]
            by_buffer = sampler.normalize == "buffer"
            least = min(masses.min(), *(part.least if by_buffer else np.inf for part in parts))
            values["probability"] = (masses / total).astype(np.float32)
            values["weight"] = ((least / masses) ** beta).astype(np.float32)
        return Batch(values)

    def episodes(self, count: int, options: dict[str, Any]) -> list[Batch]:
        parts, counts, _ = self._collect(
            "sample_episodes", count, 1, not options["replace"], options
        )
        drawn = [one for part, n in zip(parts, counts, strict=True) for one in part.drawn[:n]]
        return [Batch(drawn[index]) for index in self._rng.permutation(count)]

    def _collect(
        self, method: str, units: int, group: int, distinct: bool, options: dict[str, Any]
    ) -> tuple[list[ShardDraw], list[int], float]:
        """The parts of the shards that have any mass, how much to take of each, and the total."""
        cluster = self._cluster
        fraction = self._rng.random()
        parts = [ShardDraw(0)] * len(cluster.shards)
        wanted = dict(enumerate(self._shares * units))
        while wanted:
            pending = {
                shard: cluster.send(
                    shard, "draw_part", method, int(1.05 * n + 2) * group, distinct, options
                )
                for shard, n in wanted.items()
            }
            for shard, call in pending.items():
                cluster.unused[shard] += _steps_after(0, parts[shard])
                parts[shard] = cluster.result(shard, call)
            totals = np.cumsum([0, *(part.total for part in parts)])
            if not totals[-1] or (distinct and units > totals[-1]):
                for shard, part in enumerate(parts):
                    cluster.unused[shard] += _steps_after(0, part)
                too_few = f"can't draw {units} distinct ones: the buffer holds {totals[-1]}"
                raise NotEnoughData(too_few if totals[-1] else parts[0].drawn)
            counts = split_by_shares(units, (totals / totals[-1]).tolist(), fraction)
            wanted = {s: n for s, n in enumerate(counts) if n * group > _length(parts[s])}
        self._shares = np.diff(totals) / totals[-1]
        taken = [count * group for count in counts]
        for shard, part in enumerate(parts):
            cluster.unused[shard] += _steps_after(taken[shard], part)
        kept = [shard for shard, part in enumerate(parts) if part.total]
        return [parts[shard] for shard in kept], [taken[shard] for shard in kept], totals[-1]


def _length(part: ShardDraw) -> int:
    if not part.total:
        return 0
    return len(part.drawn if isinstance(part.drawn, list) else part.drawn["weight"])


def _steps_after(count: int, part: ShardDraw) -> int:
    if not part.total:
        return 0
    if isinstance(part.drawn, list):
        return sum(len(episode["id"]) for episode in part.drawn[count:])
    return int(np.count_nonzero(part.drawn["id"][count:] >= 0))
