"""Saves beside a writer, and incremental saves. The files go to the working folder."""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import relive
from benchmarks.data import make_steps
from benchmarks.timing import at_least, at_most, race, resident_bytes, show

ENVS, STEP_BYTES = 16, 173
Add = Callable[[], object]


def vectors(nbytes: float, **options: Any) -> tuple[relive.Buffer, Add]:
    """A full buffer, and a function that adds a step of its envs."""
    buffer, data = relive.Buffer(int(nbytes / STEP_BYTES), **options), make_steps(1000, ENVS)
    rows = [data.at(t) for t in range(1000)]
    turns = iter(range(2**62))
    return _filled(buffer, lambda: buffer.add_batch(*rows[next(turns) % 1000]))


def frames(nbytes: float, **options: Any) -> tuple[relive.Buffer, Add]:
    buffer = relive.Buffer(int(nbytes / 84**2), frame_stack=4, **options)
    film = np.random.default_rng(0).integers(0, 256, (1004, 84, 84), np.uint8)
    turns = iter(range(2**62))

    def add() -> None:
        t = next(turns) % 1000
        buffer.add(film[t : t + 4], 0, 0.0, film[t + 1 : t + 5], t == 999, False)

    return _filled(buffer, add)


def _filled(buffer: relive.Buffer, add: Add) -> tuple[relive.Buffer, Add]:
    add_share(buffer, add, 1.01)
    return buffer, add


def add_share(buffer: relive.Buffer, add: Add, share: float) -> None:
    end = buffer.stats().added + share * buffer.capacity
    while buffer.stats().added < end:
        for _ in range(10):
            add()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def longest_add(add: Add, is_over: Callable[[], bool], pause: float) -> float:
    """Adds until it is over. In between it is busy, as a loop over envs in Python would be."""
    longest = 0.0
    while not is_over():
        longest = max(longest, seconds(add))
        end = time.perf_counter() + pause
        while time.perf_counter() < end:
            pass
    return longest


def stalls(name: str, buffer: relive.Buffer, add: Add, path: Path) -> None:
    alone = min(seconds(lambda: buffer.save(path)) for _ in range(2))
    for label, pause in (("an add every 100 us", 1e-4), ("adds with no pause", 0.0)):
        shares, times, extra, before = [], [], 0, resident_bytes()
        for _ in range(3):
            start = time.perf_counter()
            future = buffer.save(path, wait=False)
            longest = longest_add(add, future.done, pause)
            future.result()
            times.append(time.perf_counter() - start)
            shares.append(longest / times[-1])
            extra = max(extra, resident_bytes() - before)
        show(f"save {name}, {label}", {"alone": alone, "beside the writer": np.median(times)}, "s")
        at_most("longest add, in % of the save", 100 * np.median(shares), 2)
        print(f"  -> longest add: {1e3 * np.median(np.multiply(shares, times)):.0f} ms")


def stalls_of_another_process(path: Path) -> None:
    buffer, add = vectors(1e9, shared=True)
    shares = []
    for _ in range(3):
        saver = multiprocessing.get_context("fork").Process(target=buffer.save, args=[path])
        start = time.perf_counter()
        saver.start()
        longest = longest_add(add, lambda saver=saver: not saver.is_alive(), 1e-4)
        shares.append(longest / (time.perf_counter() - start))
    print("\nsave 1 GB of shared vectors in another process, an add every 100 us")
    at_most("longest add, in % of the save", 100 * np.median(shares), 2)


def sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir()}


def increments(name: str, buffer: relive.Buffer, add: Add, file: Path, saves: int) -> None:
    folder = file.with_name("folder")
    buffer.save(folder, incremental=True)
    whole, full, partial, written = sum(sizes(folder).values()), [], [], []
    for _ in range(3):
        add_share(buffer, add, 0.01)
        before = sizes(folder).keys() - {"relive-manifest.json"}
        partial.append(seconds(lambda: buffer.save(folder, incremental=True)))
        written.append(sum(size for n, size in sizes(folder).items() if n not in before))
        full.append(seconds(lambda: buffer.save(file)))
    show(f"save {name}, 1% of it new", {"incremental": min(partial), "full": min(full)}, "s")
    at_least("speed against a full save", min(full) / min(partial), 15)
    at_most("% of the bytes written", 100 * max(written) / whole, 3)

    for _ in range(saves):
        add_share(buffer, add, 0.002)
        buffer.update(buffer.ids()[-1] - np.arange(0, 100_000, 1000), reward=np.ones(100))
        buffer.save(folder, incremental=True)
    buffer.save(file)
    buffer.close()
    loads = {"file": lambda: relive.Buffer.load(file), "folder": lambda: relive.Buffer.load(folder)}
    times = race(loads, rounds=2, best=True)
    show(f"load it after {saves:,} more saves", {key: t / 1e6 for key, t in times.items()}, "s")
    at_most("time against the file", times["folder"] / times["file"], 1.5)
    now = sizes(folder)
    print(f"  -> {len(now)} files, with {sum(now.values()) / whole:.2f} times the bytes")
    shutil.rmtree(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as parent:
        target = Path(parent, "file")
        for kind in (vectors, frames):
            made = kind(1e9)
            stalls(f"1 GB of {kind.__name__}", *made, target)
            increments(f"1 GB of {kind.__name__}", *made, target, 1000)
        stalls_of_another_process(target)
        prioritized = vectors(1e8, sampler=relive.Prioritized())
        increments("100 MB of prioritized vectors", *prioritized, target, 1000)
