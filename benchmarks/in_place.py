"""Opening a checkpoint of frames in place, against loading it. It writes to the working folder."""

import argparse
import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import relive
from benchmarks.timing import at_most, race, show

FRAME, EPISODE = (96, 96, 3), 200


def write(path: Path, gigabytes: float) -> None:
    frames = np.random.default_rng(0).integers(0, 255, (EPISODE, *FRAME), np.uint8)
    actions, is_last = np.zeros((EPISODE, 7), np.float32), np.arange(EPISODE) == EPISODE - 1
    episodes = int(gigabytes * 1e9 / frames.nbytes)
    with relive.Buffer(episodes * EPISODE) as buffer:
        for _ in range(episodes):
            buffer.extend(frames, actions, actions[:, 0], None, np.zeros(EPISODE, bool), is_last)
        buffer.save(path)


def own_bytes_after_an_epoch(path: Path) -> int:
    before = psutil.Process().memory_full_info().uss
    buffer = relive.Buffer.load(path, in_place=True)
    all(buffer.epoch(64, seed=0))
    return int(psutil.Process().memory_full_info().uss - before)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    gigabytes = parser.parse_args().gigabytes
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write(path := Path(folder, "frames.relive"), gigabytes)
        loads = {
            name: partial(relive.Buffer.load, path, in_place=name == "in place")
            for name in ("loaded", "in place")
        }
        times = race(loads, rounds=3)
        show(f"opening {gigabytes:g} GB", {name: t / 1e6 for name, t in times.items()}, "s")
        at_most("time against a load", times["in place"] / times["loaded"], 0.05)

        with multiprocessing.Pool(4) as pool:
            own = sum(pool.map(own_bytes_after_an_epoch, [path] * 4))
        at_most(
            "four processes' own memory, as a share of the file", own / path.stat().st_size, 0.1
        )

        offsets = {"obs": [-1, 0], "action": range(16)}
        draws = {name: partial(load().sample, 64, offsets=offsets) for name, load in loads.items()}
        show("64 rows with 2 frames and 16 actions", race(draws))
