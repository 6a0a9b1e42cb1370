"""Draws from several shards, as one buffer that held all their steps would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from relive import Batch, NotEnoughData, PerEpisode, Uniform
from relive.integrations._internal import MAX_BATCH_BYTES, leaves, map_leaves, split_by_shares
from relive.integrations.ray.cluster import Cluster, new_call_id
from relive.integrations.ray.messages import ShardDraw, count_steps

BYTES_BESIDE_FIELDS = 64  # of each step in a batch: its id, its weight and the like


class ShardedSampler:
    """A shard's share of a batch is its share of the total mass, rounded at random.

    Asking for the masses first would take a second round trip. So each shard sends its mass with a
    few more rows than its last share, and is asked again only if those turn out too few.
    """

    def __init__(self, cluster: Cluster, seed: int | None) -> None:
        self._cluster, self._rng = cluster, np.random.default_rng(seed)
        self._shares = np.full(len(cluster.shards), 1 / len(cluster.shards))

    def from_one_shard(self, method: str, size: int, options: dict[str, Any]) -> Any:
        with self._drawing() as draw:
            return self._cluster.call_shards("draw", draw, method, size, options)[0]

    def steps(self, method: str, size: int, beta: float, options: dict[str, Any]) -> Batch:
        sampler = self._cluster.sampler
        group = sampler.steps if isinstance(sampler, PerEpisode) else 1
        if size % group:
            raise ValueError(
                f"batch_size must be a multiple of PerEpisode's steps, {group}, got {size}"
            )
        self._require_within_limit(size, options)
        distinct = sampler == Uniform(replace=False)
        with self._drawing() as draw:
            parts, counts, total = self._collect(
                draw, method, size // group, group, distinct, options
            )

            # The rows wanted are the first of each part, since a shard's are in random order.
            starts = np.cumsum([0, *map(_length, parts[:-1])])
            runs = [at + np.arange(n) for at, n in zip(starts, counts, strict=True)]
            rows = self._rng.permutation(np.concatenate(runs).reshape(-1, group)).ravel()
            values = map_leaves(
                lambda *arrays: np.concatenate(arrays).take(rows, 0), *(p.drawn for p in parts)
            )
            if parts[0].masses is not None:
                masses = np.concatenate([np.asarray(part.masses) for part in parts])[rows]
                by_buffer = sampler.normalize == "buffer"
                least = min(masses.min(), *(part.least if by_buffer else np.inf for part in parts))
                values["probability"] = (masses / total).astype(np.float32)
                values["weight"] = ((least / masses) ** beta).astype(np.float32)
            return Batch(values)

    def episodes(self, count: int, options: dict[str, Any]) -> list[Batch]:
        self._require_within_limit(count, options)  # each has a step at least
        with self._drawing() as draw:
            distinct = not options["replace"]
            parts, counts, _ = self._collect(draw, "sample_episodes", count, 1, distinct, options)
            drawn = [one for part, n in zip(parts, counts, strict=True) for one in part.drawn[:n]]
            return [Batch(drawn[index]) for index in self._rng.permutation(count)]

    @contextmanager
    def _drawing(self) -> Iterator[int]:
        """Gives a draw its id, and takes the draw back if it fails."""
        draw, before = new_call_id(), (self._rng.bit_generator.state, self._shares)
        try:
            yield draw
        except BaseException:
            self._rng.bit_generator.state, self._shares = before
            self._cluster.take_back(draw)
            raise

    def _require_within_limit(self, size: int, options: dict[str, Any]) -> None:
        """Each shard's part might pass, and together they would fill the memory."""
        schema, names = self._cluster.schema(), options.get("fields")
        fields = schema.fields if schema else {}
        wanted = {key: fields[key] for key in fields if names is None or key in names}
        step_bytes = BYTES_BESIDE_FIELDS + sum(field.nbytes for field in leaves(wanted))
        steps = size * (options.get("length", 1) + options.get("burn_in", 0))
        if steps * step_bytes > MAX_BATCH_BYTES:
            raise ValueError(
                f"a batch of {steps:,} steps of {step_bytes:,} bytes is past the limit of "
                f"{MAX_BATCH_BYTES >> 30} GiB"
            )

    def _collect(
        self,
        draw: int,
        method: str,
        units: int,
        group: int,
        distinct: bool,
        options: dict[str, Any],
    ) -> tuple[list[ShardDraw], list[int], float]:
        """The parts of the shards that have any mass, how much to take of each, and the total."""
        cluster = self._cluster
        fraction = self._rng.random()
        parts = [ShardDraw(0)] * len(cluster.shards)
        wanted = dict(enumerate(self._shares * units))
        while wanted:
            pending = {
                shard: cluster.send(
                    shard, "draw_part", draw, method, int(1.05 * n + 2) * group, distinct, options
                )
                for shard, n in wanted.items()
            }
            for shard, part in zip(pending, cluster.results(pending), strict=True):
                parts[shard] = part
            totals = np.cumsum([0, *(part.total for part in parts)])
            if not totals[-1]:
                raise NotEnoughData(parts[0].drawn)
            if distinct and units > totals[-1]:
                noun, kind = (
                    ("episodes", " whole ones") if method == "sample_episodes" else ("steps", "")
                )
                raise NotEnoughData(
                    f"can't draw {units} distinct {noun}: the buffer holds {totals[-1]}{kind}"
                )
            counts = split_by_shares(units, (totals / totals[-1]).tolist(), fraction)
            wanted = {s: n for s, n in enumerate(counts) if n * group > _length(parts[s])}
        self._shares = np.diff(totals) / totals[-1]
        taken = [count * group for count in counts]
        kept = [shard for shard, part in enumerate(parts) if part.total]
        for shard in kept:
            cluster.note_use(shard, draw, count_steps(parts[shard].drawn, slice(taken[shard])))
        return [parts[shard] for shard in kept], [taken[shard] for shard in kept], totals[-1]


def _length(part: ShardDraw) -> int:
    if not part.total:
        return 0
    return len(part.drawn if isinstance(part.drawn, list) else part.drawn["weight"])
