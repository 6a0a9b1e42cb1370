"""Draws from several shards, as one buffer that held all their steps would."""

from typing import Any

import numpy as np

from relive import Batch, NotEnoughData, PerEpisode, Uniform
from relive.casting import Array
from relive.integrations.ray.actors import Offer
from relive.integrations.ray.cluster import Cluster
from relive.nests import map_leaves


class Draws:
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
        offers, counts, total = self._collect(method, size // group, group, distinct, options)

        # The rows wanted are the first of each offer, since a shard's are in random order.
        starts = np.cumsum([0, *map(_length, offers[:-1])])
        groups = np.concatenate([at + np.arange(n) for at, n in zip(starts, counts, strict=True)])
        rows = self._rng.permutation(groups.reshape(-1, group)).ravel()
        values = map_leaves(
            lambda *parts: np.concatenate(parts).take(rows, 0), *(o.drawn for o in offers)
        )
        if offers[0].masses is not None:
            masses = np.concatenate([np.asarray(offer.masses) for offer in offers])[rows]
            by_buffer = sampler.normalize == "buffer"
            least = min(masses.min(), *(offer.least if by_buffer else np.inf for offer in offers))
            values["probability"] = (masses / total).astype(np.float32)
            values["weight"] = ((least / masses) ** beta).astype(np.float32)
        return Batch(values)

    def episodes(self, count: int, options: dict[str, Any]) -> list[Batch]:
        offers, counts, _ = self._collect(
            "sample_episodes", count, 1, not options["replace"], options
        )
        drawn = [one for offer, n in zip(offers, counts, strict=True) for one in offer.drawn[:n]]
        return [Batch(drawn[index]) for index in self._rng.permutation(count)]

    def _collect(
        self, method: str, units: int, group: int, distinct: bool, options: dict[str, Any]
    ) -> tuple[list[Offer], list[int], float]:
        """The offers of the shards that have any mass, how much to take of each, and the total."""
        cluster = self._cluster
        shift = self._rng.uniform(1e-6, 1 - 1e-6)  # clear of rounding errors
        offers = [Offer(0)] * len(cluster.shards)
        wanted = dict(enumerate(self._shares * units))
        while wanted:
            pending = {
                shard: cluster.send(
                    shard, "offer", method, int(1.05 * n + 2) * group, distinct, options
                )
                for shard, n in wanted.items()
            }
            for shard, answer in pending.items():
                cluster.unused[shard] += _steps_after(0, offers[shard])
                offers[shard] = cluster.answer(shard, answer)
            totals = np.cumsum([0, *(offer.total for offer in offers)])
            if not totals[-1] or (distinct and units > totals[-1]):
                for shard, offer in enumerate(offers):
                    cluster.unused[shard] += _steps_after(0, offer)
                too_few = f"can't draw {units} distinct ones: the buffer holds {totals[-1]}"
                raise NotEnoughData(too_few if totals[-1] else offers[0].drawn)
            # One shift of all the boundaries gives every shard its exact share on average.
            counts: Array = np.diff(np.floor(units * (totals / totals[-1]) + shift))
            wanted = {s: n for s, n in enumerate(counts) if n * group > _length(offers[s])}
        self._shares = np.diff(totals) / totals[-1]
        taken = [int(count) * group for count in counts]
        for shard, offer in enumerate(offers):
            cluster.unused[shard] += _steps_after(taken[shard], offer)
        kept = [shard for shard, offer in enumerate(offers) if offer.total]
        return [offers[shard] for shard in kept], [taken[shard] for shard in kept], totals[-1]


def _length(offer: Offer) -> int:
    if not offer.total:
        return 0
    return len(offer.drawn if isinstance(offer.drawn, list) else offer.drawn["weight"])


def _steps_after(count: int, offer: Offer) -> int:
    if not offer.total:
        return 0
    if isinstance(offer.drawn, list):
        return sum(len(episode["id"]) for episode in offer.drawn[count:])
    return int(np.count_nonzero(offer.drawn["id"][count:] >= 0))
