"""Reads all the steps of a stock buffer or an adapter, oldest first, for `extend_from`."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common import buffers as stock

import relive
from relive._util.casting import Array
from relive._util.nests import map_leaves
from relive.integrations._internal import STEP_KEYS
from relive.integrations.sb3.arrays import StockArrays
from relive.integrations.sb3.shapes import as_bools


class Run(NamedTuple):
    """Consecutive steps, each with a stream."""

    values: dict[str, Any]
    streams: Array
    infos: Any
    ends_whole: bool  # whether the last step ends a whole episode, though it has no flag


def stock_runs(source: stock.ReplayBuffer, length: int) -> Iterator[Run]:
    def take(arrays: Any, rows: Array) -> Any:
        return map_leaves(lambda a: a[rows % source.buffer_size].reshape(-1, *a.shape[2:]), arrays)

    overlapping = source.optimize_memory_usage  # then `next_obs` is the following row's `obs`
    stored = np.arange(source.pos - source.size() + (overlapping and source.full), source.pos)
    next_observations = source.observations if overlapping else source.next_observations
    infos, length = getattr(source, "infos", None), max(length // source.n_envs, 1)
    for start in range(0, len(stored), length):
        rows = stored[start : start + length]
        timeouts = as_bools("timeouts", take(source.timeouts, rows))
        values = {
            "obs": take(source.observations, rows),
            "action": take(source.actions, rows),
            "reward": take(source.rewards, rows),
            "next_obs": take(next_observations, rows + overlapping),
            "terminated": as_bools("dones", take(source.dones, rows)) & ~timeouts,
            "truncated": timeouts,
        }
        streams = np.tile(np.arange(source.n_envs), len(rows))
        yield Run(values, streams, None if infos is None else take(infos, rows), False)


def adapter_runs(
    adapter: StockArrays, infos: Mapping[int, Any] | None, length: int
) -> Iterator[Run]:
    """Reads an adapter by its episodes, since its steps may come from any number of envs."""
    source = adapter.buffer
    ids = source.ids()
    streams, ends = _streams_and_ends(source, ids)
    bounds = {*range(0, len(ids), length), *(ends.nonzero()[0] + 1).tolist(), len(ids)}
    for start, end in pairwise(sorted(bounds)):
        steps = source.get(ids[start:end])
        kept = [infos[number] for number in steps.info_number.tolist()] if infos else None
        values = {key: steps[key] for key in STEP_KEYS}
        values["truncated"] = steps.truncated | np.isin(steps.id, adapter._cut_ids)
        yield Run(values, streams[start:end], kept, ends[end - 1])


def _streams_and_ends(source: relive.Buffer, ids: Array) -> tuple[Array, Array]:
    """Gives episodes that overlap in time different streams, and marks whole ends with no flag."""
    streams, ends = np.empty(len(ids), np.int64), np.zeros(len(ids), bool)
    whole = set(source.episodes().first_id.tolist())
    last_steps: list[tuple[int, int]] = []  # a heap, with each stream's last step so far
    for episode in _stored_episodes(source, ids):
        steps = episode.id - ids[0]
        is_free = last_steps and last_steps[0][0] < steps[0]
        stream = streams[steps] = heapq.heappop(last_steps)[1] if is_free else len(last_steps)
        has_flag = episode.terminated[-1] or episode.truncated[-1]
        ends[steps[-1]] = not has_flag and episode.id[0] in whole
        # An unfinished episode keeps its stream, so that the writer's close cuts it.
        heapq.heappush(last_steps, (steps[-1] if has_flag or ends[steps[-1]] else len(ids), stream))
    return streams, ends


def _stored_episodes(source: relive.Buffer, ids: Array) -> Iterator[relive.Batch]:
    """The ids and flags of each episode, whole or not, in the order of their first steps."""
    _, steps_before, _ = source.locate(ids)
    return (source.get_episode(first, fields=()) for first in ids[steps_before == 0])
