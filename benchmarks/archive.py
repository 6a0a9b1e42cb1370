"""An archive's offers and draws, against its own smaller self and a plain buffer."""

from functools import partial

import numpy as np

import relive
from benchmarks.timing import at_most, race, show

rng = np.random.default_rng(0)


def episode(length: int) -> dict[str, np.ndarray]:
    obs, is_last = rng.random((length + 1, 17), np.float32), np.arange(length) == length - 1
    actions, rewards = rng.random((length, 6), np.float32), rng.random(length, np.float32)
    values = obs[:-1], actions, rewards, obs[1:], is_last, np.zeros(length, bool)
    return dict(zip(relive.schema.STEP_KEYS, values, strict=True))


class Rising:
    """Offers whose scores rise, with noise. So nearly all are kept, and evict scattered ones."""

    def __init__(self, capacity: int, length: int) -> None:
        self.archive, self.episode = relive.Archive(capacity, seed=0), episode(length)
        self.offers, self.spread = 0, 2 * capacity / length
        self.offer(5 * capacity // length)

    def offer(self, count: int = 1) -> None:
        for _ in range(count):
            self.offers += 1
            self.archive.offer(self.episode, self.offers + self.spread * rng.random())


if __name__ == "__main__":
    cases = {"100,000 steps": Rising(100_000, 100), "1,000,000 steps": Rising(1_000_000, 100)}
    cases["the same, and 1,000 in an episode"] = Rising(1_000_000, 1000)
    times = race({name: partial(case.offer, 1000) for name, case in cases.items()}, rounds=7)
    show("an offer of 100 steps, moves included", {name: t / 1000 for name, t in times.items()})
    small, large, _ = times.values()
    at_most("time at ten times the size", large / small, 2)

    case, plain = cases["1,000,000 steps"], relive.Buffer(1_000_000)
    while len(plain) < plain.capacity:
        plain.extend(**case.episode)
    while len(case.archive._shelf.ring) < 1.49 * len(case.archive):  # the most evicted steps
        case.offer()
    for options in ({}, {"n_step": 3, "gamma": 0.99}):
        sources = {"a buffer": plain, "an archive": case.archive}
        times = race({name: partial(one.sample, 256, **options) for name, one in sources.items()})
        show(f"sample 256 {options or ''}", times)
        at_most("time against a buffer", times["an archive"] / times["a buffer"], 2)
    at_most("memory against a buffer", case.archive.nbytes / plain.nbytes, 2.1)
