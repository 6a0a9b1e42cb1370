"""Time offsets and goals at a distance, against what robot libraries and researchers write."""

from functools import partial

import numpy as np

import relive
from benchmarks.timing import at_least, at_most, race, show

STEPS, EPISODE, STATE, ACTION = 500_000, 250, 14, 7
OFFSETS = {"obs": np.array([-1, 0]), "action": np.arange(16)}
rng = np.random.default_rng(0)


class ByHand:
    """Arrays with each step's episode bounds, which are right for one stream only."""

    def __init__(self) -> None:
        self.obs = rng.random((STEPS, STATE), np.float32)
        self.action = rng.random((STEPS, ACTION), np.float32)
        self.first = np.arange(STEPS) // EPISODE * EPISODE
        self.last = self.first + EPISODE - 1

    def windows(self, count: int) -> dict[str, np.ndarray]:
        rows = rng.integers(STEPS, size=count)
        first, last, batch = self.first.take(rows)[:, None], self.last.take(rows)[:, None], {}
        for name, offsets in OFFSETS.items():
            wanted = rows[:, None] + offsets
            clamped = np.minimum(np.maximum(wanted, first), last)
            batch[name] = getattr(self, name).take(clamped, 0)
            batch[f"{name}_is_pad"] = clamped != wanted
        return batch

    def one_window(self, row: int) -> dict[str, np.ndarray]:
        """As a dataset's `__getitem__` builds it."""
        first, last, sample = int(self.first[row]), int(self.last[row]), {}
        for name, offsets in OFFSETS.items():
            wanted = [row + offset for offset in offsets.tolist()]
            sample[name] = getattr(self, name)[[min(max(at, first), last) for at in wanted]]
            sample[f"{name}_is_pad"] = np.array([at < first or at > last for at in wanted])
        return sample

    def stacked_windows(self, count: int) -> dict[str, np.ndarray]:
        samples = [self.one_window(row) for row in rng.integers(STEPS, size=count).tolist()]
        return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}

    def with_goals(self, count: int) -> tuple[np.ndarray, ...]:
        rows = rng.integers(STEPS, size=count)
        last = self.last.take(rows)
        goals = np.minimum(rows + rng.geometric(0.01, count), last)
        following = self.obs.take(np.minimum(rows + 1, last), 0)
        return self.obs.take(rows, 0), self.action.take(rows, 0), following, self.obs.take(goals, 0)


def with_goals(buffer: relive.Buffer, count: int) -> tuple[relive.Batch, relive.Batch]:
    batch = buffer.sample(count)
    goal_ids, _ = buffer.shift(batch.id, rng.geometric(0.01, count))
    return batch, buffer.get(goal_ids, fields=("obs",))


def interleaved(streams: int, length: int) -> relive.Buffer:
    """One long episode in each stream. The streams take turns at random."""
    buffer, count = relive.Buffer(streams * length, check_collection=False), streams * length
    zeros, never = np.zeros(count, np.float32), np.zeros(count, bool)
    turns = rng.permutation(np.arange(count) % streams)
    buffer.add_batch(zeros, zeros, zeros, zeros, never, never, streams=turns)
    return buffer


if __name__ == "__main__":
    arrays, buffer = ByHand(), relive.Buffer(STEPS, seed=0)
    ends = np.arange(STEPS) == arrays.last
    buffer.extend(arrays.obs, arrays.action, np.zeros(STEPS), None, np.zeros(STEPS, bool), ends)

    offsets = {"obs": [-1, 0], "action": range(16)}
    times = race(
        {
            "relive": partial(buffer.sample, 256, offsets=offsets),
            "NumPy by hand": partial(arrays.windows, 256),
            "each sample on its own": partial(arrays.stacked_windows, 256),
        }
    )
    show("256 rows with 2 observations and 16 actions", times)
    at_least("speed against NumPy", times["NumPy by hand"] / times["relive"], 1.5)
    at_least("speed against a loader", times["each sample on its own"] / times["relive"], 50)

    times = race(
        {
            "relive": partial(with_goals, buffer, 1024),
            "NumPy by hand": partial(arrays.with_goals, 1024),
        }
    )
    show("1,024 transitions, each with a goal at a geometric distance", times)
    at_least("speed against NumPy", times["NumPy by hand"] / times["relive"], 1)

    buffer = interleaved(64, 15_000)
    starts = rng.integers(64 * 4000, size=(64, 1024))

    def shift_by(distance: int) -> None:
        for ids in starts:
            buffer.shift(ids, distance)

    times = race({f"by {distance:,}": partial(shift_by, distance) for distance in (10, 10_000)})
    show("shift of 1,024 ids in 64 streams", {name: t / len(starts) for name, t in times.items()})
    at_most("time of the far shift", times["by 10,000"] / times["by 10"], 2)
