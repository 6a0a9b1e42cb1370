"""Reading datasets: against loading their arrays, by the number of episodes, and in memory."""

import os
import tempfile
import threading
import time
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow
import zarr
from pyarrow import parquet

from benchmarks.data import make_steps
from benchmarks.timing import at_most, race, resident_bytes, show
from relive.io import Layout, read, to_minari

NAMES = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
EPISODIC: tuple[Layout, ...] = (
    "d4rl",
    "imitation",
    "episodes",
    "drq",
    "lerobot",
    "robomimic",
    "maniskill",
    "d3rlpy-2",
    "zarr",
    "aloha",
    "minari",
)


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


def write_episodes(layout: str, count: int, folder: Path) -> Any:
    """Returns a source with `count` episodes of 4 steps."""
    folder.mkdir()
    steps, episode = np.arange(4.0), np.arange(count).repeat(4)
    rows = {"observations": np.arange(4.0 * count), "actions": episode, "rewards": episode}
    if layout == "imitation":
        data = {"obs": np.zeros((5 * count, 3)), "acts": episode, "terminal": np.zeros(count)}
        return data | {"indices": 4 * np.arange(1, count)}
    if layout == "d4rl":
        return rows | {"episode": episode}
    if layout == "episodes":
        return [{"obs": steps, "action": steps}] * count
    if layout == "drq":
        for number in range(count):
            np.savez(folder / f"{number}.npz", observation=steps, action=steps, discount=steps + 1)
        return folder
    if layout == "zarr":
        group = zarr.open_group(folder)
        group["data/state"], group["data/action"] = rows["observations"], episode
        group["meta/episode_ends"] = 4 * np.arange(1, count + 1)
        return folder
    if layout == "aloha":
        for number in range(count):
            with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
                file.update({"observations/qpos": steps, "action": steps})
        return folder
    if layout == "minari":
        os.environ["MINARI_DATASETS_PATH"] = str(folder)
        to_minari(read(write_episodes("episodes", count, folder / "list"))[0], "episodes-v0")
        return folder / "episodes-v0"
    if layout == "lerobot":
        (folder / "meta").mkdir()
        (folder / "data").mkdir()
        (folder / "meta/info.json").write_text("{}")
        for number in range(count):
            table = {"observation.state": steps, "action": steps, "episode_index": [number] * 4}
            parquet.write_table(pyarrow.table(table), folder / f"data/{number}.parquet")
        return folder
    names = {
        "robomimic": ("data/demo_{}/obs", "data/demo_{}/actions"),
        "maniskill": ("traj_{}/obs", "traj_{}/actions"),
        "d3rlpy-2": ("observations_{}", "actions_{}", "rewards_{}", "terminated_{}"),
    }[layout]
    with h5py.File(path := folder / "episodes.hdf5", "w") as file:
        file.update(columns=[0], num_episodes=count)
        for number, name in product(range(count), names):
            file[name.format(number)] = np.zeros(5 if name == "traj_{}/obs" else 4)
    return path


def many_episodes(folder: Path, few: int = 1000) -> None:
    for layout in EPISODIC:
        times = {}
        for count in (few, 10 * few):
            source = write_episodes(layout, count, folder / f"{layout}-{count}")
            start = time.process_time()
            read(source, layout=layout)
            times[f"{count:,} episodes"] = time.process_time() - start
        show(f"CPU time for the layout {layout}", times, "s")
        short, long = times.values()
        at_most("ten times the episodes", long / short, 12)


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
        many_episodes(Path(scratch))
