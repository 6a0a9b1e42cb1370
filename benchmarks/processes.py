"""Shared memory, with the core suite's shapes: alone, and with a writer and a learner at once."""

import multiprocessing
import statistics
import time
from typing import Any

import cpprb

from benchmarks.data import ACTION, OBS, Steps, make_steps
from benchmarks.peers import ALPHA, Contender, Cpprb, Relive
from benchmarks.timing import Work, at_least, at_most, race, show

SIZE, ROUNDS, SECONDS = 1_000_000, 7, 1.0


class CpprbAcrossProcesses(Cpprb):
    def __init__(self, data: Steps) -> None:
        Contender.__init__(self, data, None)
        fields = {"obs": {"shape": OBS}, "act": {"shape": ACTION}, "next_obs": {"shape": OBS}}
        fields |= {"rew": {}, "done": {}}
        self.buffer = cpprb.MPPrioritizedReplayBuffer(SIZE, fields, alpha=ALPHA)
        self.buffer.add(**self.prepare(data))


def calls_per_second(work: Work, start: Any) -> float:
    start.wait()
    calls, begin = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - begin) < SECONDS:
        for _ in range(10):
            work()
        calls += 10
    return calls / elapsed


def together(buffer: Any) -> tuple[float, float]:
    """Adds and prioritized draws a second, each from a process that does nothing else."""
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(2, timeout=60), context.SimpleQueue()
    writer = context.Process(target=lambda: results.put(calls_per_second(buffer.adding(), start)))
    writer.start()
    draws = calls_per_second(buffer.prioritizing(), start)
    writer.join()
    return results.get(), draws


def main() -> None:
    data = make_steps(SIZE)
    for prioritized, title, verb in [
        (False, "add one step", Relive.adding),
        (False, "sample", Relive.sampling),
        (True, "prioritized sample + update", Relive.prioritizing),
    ]:
        private, shared = (Relive(data, None, prioritized, shared=s) for s in (False, True))
        times = race({"private": verb(private), "shared": verb(shared)})
        show(f"{title}, with no other process", times)
        at_most("time against a private buffer", times["shared"] / times["private"], 1.5)

    buffers = {"relive": shared, "cpprb": CpprbAcrossProcesses(data)}
    # cpprb's users collect steps in a local buffer, and add them in blocks.
    for block in (None, 200):
        for buffer in buffers.values():
            buffer.envs = block
        rounds = [{name: together(one) for name, one in buffers.items()} for _ in range(ROUNDS)]
        for side, title in enumerate(("calls of add", "prioritized sample + update")):
            rates = {name: statistics.median(one[name][side] for one in rounds) for name in buffers}
            show(f"a learner, and a writer of {block or 1} step(s) a call: {title}", rates, "a s")
            at_least("speed against cpprb", rates["relive"] / rates["cpprb"], 3)


if __name__ == "__main__":
    main()
