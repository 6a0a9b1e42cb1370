"""The bare copy or call behind each piece of work, to race beside the libraries."""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Work


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/bare.so"
        flags = "-O3", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
        subprocess.run(["c++", *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)


def gathering(stored: int, row_bytes: int, count: int, run: int = 1) -> Work:
    """Copies `count` runs of `run` rows, each from a random place among `stored` rows."""
    rows = np.ones((stored + run) * row_bytes + 64, np.uint8)  # NumPy asks for huge pages
    rows, out = rows[-rows.ctypes.data % 64 :], np.ones(count * run * row_bytes, np.uint8)
    source, target = (array.ctypes.data_as(ctypes.c_void_p) for array in (rows, out))
    sizes = map(ctypes.c_size_t, (stored, row_bytes, run * row_bytes, count))
    return partial(_library().gather, source, *sizes, target)


class Nothing:
    """The least that an add can cost from Python: the call."""

    def add(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any, **extras: Any
    ) -> None:
        pass

    add_batch = add
