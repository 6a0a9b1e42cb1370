"""Saving and loading, against NumPy on the same bytes. The files go to the working folder."""

import os
import resource
import tempfile
from pathlib import Path

import numpy as np

import relive
from benchmarks.data import make_steps
from benchmarks.timing import at_most, race, resident_bytes, show

STEP_BYTES = 172  # in the file


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def filled(nbytes: float) -> relive.Buffer:
    buffer, data = relive.Buffer(int(nbytes / STEP_BYTES)), make_steps(1000, 16)
    while len(buffer) < buffer.capacity:
        for t in range(1000):
            buffer.add_batch(*data.at(t))
    return buffer


def extra_memory(folder: Path) -> None:
    buffer = filled(1e9)
    full = resident_bytes()
    buffer.save(folder / "ours")
    at_most("a save of 1 GB: extra MB", (peak_bytes() - full) / 1e6, 128)
    buffer.close()
    relive.Buffer.load(folder / "ours")
    at_most("a save, then a load: extra MB", (peak_bytes() - full) / 1e6, 128)


def times_for(nbytes: float, folder: Path) -> tuple[float, float]:
    buffer, ours, theirs = filled(nbytes), folder / "ours", folder / "theirs.npz"
    buffer.save(ours)
    with np.load(ours) as file:
        arrays = {name: file[name] for name in file if name != "manifest.json"}

    # Both write a new file, so that neither gains from the cache pages of the one it replaces.
    def save() -> None:
        ours.unlink()
        buffer.save(ours)

    def savez() -> None:
        theirs.unlink(missing_ok=True)
        with theirs.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())

    # A virtual machine may hand freed pages back to its host, and whoever next needs a gigabyte
    # then waits seconds for them. That would swamp a median.
    saves = race({"relive": save, "numpy.savez and a sync": savez}, rounds=3, best=True)
    loads = race(
        {"relive": lambda: relive.Buffer.load(ours), "numpy.load": lambda: dict(np.load(theirs))},
        rounds=3,
        best=True,
    )
    for verb, times in (("save", saves), ("load", loads)):
        show(f"{verb} {nbytes / 1e6:,.0f} MB", {name: t / 1e3 for name, t in times.items()}, "ms")
        relive_time, numpy_time = times.values()
        at_most("time against NumPy", relive_time / numpy_time, 2)
    return saves["relive"], loads["relive"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as name:
        print()
        extra_memory(Path(name))
        small, large = times_for(1e8, Path(name)), times_for(1e9, Path(name))
    saving, loading = np.divide(large, small)
    print(f"\nTen times the bytes take {saving:.1f}x as long to save, and {loading:.1f}x to load.")
