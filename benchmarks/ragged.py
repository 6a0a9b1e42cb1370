"""Point clouds of varying size, against a Python list of steps."""

from typing import Any

import numpy as np

import relive
from benchmarks.timing import at_most, lead_over, race, show

SIZE, BATCH = 100_000, 256


def compare(most_points: int) -> None:
    rng = np.random.default_rng(0)
    sizes = rng.integers(most_points // 8, most_points, SIZE + 1)
    clouds = [rng.random((size, 3), np.float32) for size in sizes]
    action = np.zeros(6, np.float32)
    steps = [(clouds[t], action.copy(), 1.0, clouds[t + 1], False, False) for t in range(SIZE)]
    buffer = relive.Buffer(SIZE, ragged=["obs"], seed=0)
    for step in steps:
        buffer.add(*step)

    def joined(arrays: Any) -> Any:
        return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    def from_the_list() -> Any:
        drawn = [steps[row] for row in rng.integers(SIZE, size=BATCH).tolist()]
        obs, actions, rewards, next_obs, *flags = zip(*drawn, strict=True)
        return joined(obs), joined(next_obs), *map(np.array, (actions, rewards, *flags))

    times = race({"relive": lambda: buffer.sample(BATCH), "a list": from_the_list})
    show(f"a draw of {BATCH} steps with clouds of {sizes.min()} to {sizes.max()} points", times)
    lead_over(times, ["a list"], 5)

    fixed = relive.Buffer(SIZE)
    fixed.extend(
        *(np.zeros((SIZE, *shape), np.float32) for shape in [(0,), (6,), (), (0,), (), ()])
    )
    items = sum(cloud.nbytes for cloud in clouds)
    at_most("bytes against the items' own", (buffer.nbytes - fixed.nbytes) / items, 1.2)
    turns = iter(steps * 100)
    show("an add", race({"relive": lambda: buffer.add(*next(turns))}))


if __name__ == "__main__":
    compare(64)
    compare(512)
