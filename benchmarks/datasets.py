"""Reading datasets: against loading their arrays, by the number of episodes, and in memory."""

import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.data import make_steps
from benchmarks.timing import at_most, race, resident_bytes, show
from relive.io import read

NAMES = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"


def load_hdf5(path: Path) -> Any:
    with h5py.File(path) as file:
        return {name: file[name][:] for name in file}


def flat(folder: Path) -> None:
    arrays = dict(zip(NAMES, make_steps(1_000_000), strict=True))
    np.savez(folder / "flat.npz", **arrays)
    with h5py.File(folder / "flat.hdf5", "w") as file:
        file.update(arrays)
    with h5py.File(folder / "gzip.hdf5", "w") as file:  # as D4RL's own are
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
    loaders = {
        "flat.npz": lambda path: dict(np.load(path)),
        "flat.hdf5": load_hdf5,
        "gzip.hdf5": load_hdf5,
    }
    for name, load in loaders.items():
        path = folder / name
        times = race({"relive": partial(read, path), "its arrays": partial(load, path)}, rounds=3)
        show(f"a million steps from {name}", times)
        at_most("time against loading the arrays", times["relive"] / times["its arrays"], 2)


def many_episodes() -> None:
    def reading(episodes: int) -> Any:
        rows = np.zeros((4 * episodes, 3), np.float32)
        data = {"obs": np.zeros((5 * episodes, 3)), "acts": rows, "terminal": np.zeros(episodes)}
        return partial(read, data | {"indices": 4 * np.arange(1, episodes)})

    times = {}
    for episodes in (10_000, 100_000):
        work, start = reading(episodes), time.perf_counter()
        work()
        times[f"{episodes:,} episodes"] = time.perf_counter() - start
    show("imitation's layout, an episode at a time", times, "s")
    at_most("ten times the episodes", max(times.values()) / min(times.values()), 12)


def images(folder: Path, steps: int = 142_000) -> None:
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 4, (1003, 84, 84), np.uint8)
    stacks = np.stack([frames[k : 1000 + k] for k in range(4)], 1)
    with h5py.File(path := folder / "images.hdf5", "w") as file:
        obs = file.create_dataset("observations", (steps, 4, 84, 84), np.uint8)
        for start in range(0, steps, 1000):
            obs[start : start + 1000] = stacks
        file.update(actions=np.zeros(steps, int), timeouts=np.arange(steps) % 1000 == 999)
    before, peaks, done = resident_bytes(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peaks.append(resident_bytes())

    threading.Thread(target=watch).start()
    buffer, _ = read(path, frame_stack=4)
    done.set()
    print(f"\n{path.stat().st_size / 1e9:.1f} GB of frame stacks")
    at_most("MB beyond the buffer", (max(peaks) - before - buffer.nbytes) / 1e6, 300)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        images(Path(scratch))
        flat(Path(scratch))
    many_episodes()
