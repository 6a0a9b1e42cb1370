"""The batches that `batches` has asked the shards for, many to a call."""

import time
from collections.abc import Callable

from relive.integrations.ray.cluster import Cluster, new_call_id
from relive.integrations.ray.draws import SHARDABLE, Draw, Request, ShardedSampler
from relive.views.base import Values, View

# A call costs as much as dozens of draws. It fetches what the consumer takes in this time.
SECONDS_PER_CALL = 0.05
MAX_BATCHES, MAX_BYTES = 32, 8 << 20
MAX_AGE = 0.5  # seconds, past which batches are dropped: the consumer has paused, or slowed down


class Stock:
    """It hands out the batches of one call while the next is in flight. For one thread."""

    def __init__(self, cluster: Cluster, seed: int, flush: Callable[[], None]) -> None:
        self._sampler, self._flush = ShardedSampler(cluster, seed), flush
        self._last_call: tuple[View, int] | None = None
        self._draws: list[tuple[Draw, float]] = []  # each with the time when it was asked for
        self._size_before = 1  # of the call before the last
        # This clock runs only between calls of `take`, to measure the consumer's pace. If it ran
        # while waiting for a slow shard, the consumer would seem slow, and get too few batches.
        self._clock, self._left_at = 0.0, time.perf_counter()

    def take(self, view: View, count: int, beta: float) -> Values | None:
        """None if the batch must be drawn by itself. `beta` alone may differ from the last's."""
        last, self._last_call = self._last_call, (view, count)
        can_split = (
            isinstance(self._sampler.cluster.sampler, SHARDABLE) and not view.why_unsplittable
        )
        if last != self._last_call or not can_split:
            self._draws = []
            return None
        self._clock += time.perf_counter() - self._left_at
        draws = self._draws
        if draws and not draws[0][0].left:
            del draws[0]
        if any(draw.size > 1 and self._clock - asked > MAX_AGE for draw, asked in draws):
            draws.clear()
        if not draws:
            self._ask(self._sampler.request(view, count), 1)
        current, asked = draws[0]
        batch = current.next_batch(beta)
        if len(draws) == 1:
            request = self._sampler.request(view, count)
            # Since this call was made, the consumer has used up the one before.
            rate = self._size_before / max(self._clock - asked, 1e-6)
            most = min(2 * current.size, MAX_BATCHES, MAX_BYTES // request.nbytes)
            # A call made just now says nothing of the consumer's pace.
            wanted = int(rate * SECONDS_PER_CALL) if self._clock > asked else 1
            self._ask(request, max(min(wanted, most), 1))
        self._left_at = time.perf_counter()
        return batch

    def _ask(self, request: Request, batches: int) -> None:
        self._flush()
        self._size_before = self._draws[-1][0].size if self._draws else 1
        self._draws.append((Draw(self._sampler, new_call_id(), request, batches), self._clock))
