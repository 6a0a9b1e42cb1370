"""Through Ray, on this machine: writing, and drawing against a bare call of an actor."""

import time
from itertools import cycle
from typing import Any

import numpy as np

import relive
from benchmarks.data import make_steps
from benchmarks.timing import at_least, at_most, race, show
from examples.local_ray import start_local_ray

SIZE, BATCH, ENVS, CALLS = 200_000, 256, 16, 2000


class Bare:
    def __init__(self, payload: dict[str, Any]) -> None:
        self.payload = payload

    def fetch(self) -> dict[str, Any]:
        return self.payload


def batches_a_second(buffer: Any, update_every: int = 0) -> float:
    """Not a race: an iterator would draw ahead during the others' turns."""
    errors = np.random.default_rng(0).exponential(size=(update_every, BATCH))
    rates, ids = [], []
    with buffer.batches(BATCH, beta=lambda: 0.5) as batches:
        for _ in range(4):
            count, start = 0, time.perf_counter()
            while (taken := time.perf_counter() - start) < 0.5:
                batch, count = next(batches), count + 1
                if not update_every:
                    continue
                ids.append(batch.id)
                if len(ids) == update_every:
                    buffer.update_priorities(np.stack(ids), errors)
                    ids.clear()
            rates.append(count / taken)
    return float(np.median(rates[1:]))  # the first includes the start


def main() -> None:
    start_local_ray()
    import ray

    from relive.integrations.ray import RemoteBuffer

    options: dict[str, Any] = {"sampler": relive.Prioritized(), "seed": 0}
    buffers = {f"{n} shard(s)": RemoteBuffer(SIZE, shards=n, **options) for n in (1, 2, 4)}
    data = make_steps(CALLS, ENVS)
    steps = [tuple(data.at(t)) for t in range(CALLS)]

    def writing(buffer: RemoteBuffer) -> Any:
        def write() -> None:
            for step in steps:
                buffer.add_batch(*step)
            buffer.flush()

        return write

    times = race({name: writing(buffer) for name, buffer in buffers.items()})
    rates = {name: CALLS * ENVS / taken * 1e6 for name, taken in times.items()}
    show(f"steps written from {ENVS} envs, flush included", rates, "a s")
    at_least("steps a second", rates["1 shard(s)"], 100_000)

    bare = ray.remote(num_cpus=0)(Bare).remote(dict(buffers["1 shard(s)"].sample(BATCH)))
    draws = {name: lambda b=buffer: b.sample(BATCH) for name, buffer in buffers.items()}
    times = race({"bare actor call": lambda: ray.get(bare.fetch.remote()), **draws})
    show("prioritized sample", times)
    at_most("time against a bare call", times["1 shard(s)"] / times["bare actor call"], 1.5)

    errors = cycle(np.random.default_rng(0).exponential(size=(61, BATCH))).__next__
    times = race(
        {
            name: lambda b=buffer: b.update_priorities(b.sample(BATCH).id, errors())
            for name, buffer in buffers.items()
        }
    )
    show("prioritized sample + update", times)

    rates = {name: batches_a_second(buffer) for name, buffer in buffers.items()}
    show("prioritized batches()", rates, "a s")
    at_least("batches a second", rates["4 shard(s)"], 770)
    for every in (1, 32):
        rates = {name: batches_a_second(buffer, every) for name, buffer in buffers.items()}
        show(f"prioritized batches() + an update for every {every}", rates, "a s")


if __name__ == "__main__":
    main()
