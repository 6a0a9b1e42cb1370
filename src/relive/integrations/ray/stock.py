"""The batches that `batches` has asked the shards for, many to a call."""

import time
from collections.abc import Callable
from numbers import Real
from typing import Any

from relive import Batch, Hindsight
from relive.integrations.ray.cluster import Cluster, new_call_id
from relive.integrations.ray.draws import SHARDABLE, Draw, Request, ShardedSampler

# A call costs as much as dozens of draws. It fetches what the consumer takes in this time.
SECONDS_PER_CALL = 0.05
MAX_BATCHES, MAX_BYTES = 32, 8 << 20
MAX_AGE = 0.5  # seconds, past which batches are dropped: the consumer has paused, or slowed down


class Stock:
    """It hands out the batches of one call while the next is in flight. For one thread."""

    def __init__(self, cluster: Cluster, seed: int, flush: Callable[[], None]) -> None:
        self._sampler, self._flush = ShardedSampler(cluster, seed), flush
        self._last_call: dict[str, Any] = {}
        self._draws: list[tuple[Draw, float]] = []  # each with the time when it was asked for
        self._size_before = 1  # of the call before the last
        # The consumer's time. It stands still in `take`, so slow calls don't make small ones.
        self._clock, self._left_at = 0.0, time.perf_counter()

    def take(self, method: str, size: int, beta: float, options: dict[str, Any]) -> Batch | None:
        """None if the batch must be drawn by itself. `beta` alone may differ from the last's."""
        last, self._last_call = self._last_call, {"method": method, "size": size, **options}
        if not (_same_options(last, self._last_call) and self._can_split(options)):
            self._draws = []
            return None
        self._clock += time.perf_counter() - self._left_at
        draws = self._draws
        if draws and not draws[0][0].left:
            del draws[0]
        if any(draw.size > 1 and self._clock - asked > MAX_AGE for draw, asked in draws):
            draws.clear()
        if not draws:
            self._ask(self._sampler.request(method, size, options), 1)
        current, asked = draws[0]
        batch = current.next_batch(beta)
        if len(draws) == 1:
            request = self._sampler.request(method, size, options)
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

    def _can_split(self, options: dict[str, Any]) -> bool:
        sampler = self._sampler.cluster.sampler
        return isinstance(sampler, SHARDABLE) and options.get("pad", True)


def _same_options(these: dict[str, Any], those: dict[str, Any]) -> bool:
    return these.keys() == those.keys() and all(_same(these[key], those[key]) for key in these)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Real | str | tuple | frozenset):
        return type(one) is type(other) and bool(one == other)
    # An array or a tensor may have been changed in place.
    return one is other and (one is None or isinstance(one, Hindsight) or callable(one))
