"""Saves and reads go in pieces, however large or uneven the steps are."""

import sys

import numpy as np
import pytest

import relive
from relive import _kernel
from relive.cli import main
from support.helpers import run_python, use_small_pieces

both_kinds = pytest.mark.parametrize("incremental", [False, True])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@both_kinds
@pytest.mark.parametrize(
    ("megabytes", "most"),
    [([25] * 12, 80), ([7, 30, 3, 15, 31, 9, 1, 17] * 3, 200), ([130] * 3, 150)],
    ids=["large", "uneven", "each past the read-ahead"],
)
def test_a_save_holds_few_large_steps(tmp_path, incremental, megabytes, most):
    code = f"""
        import re, shutil, sys, numpy as np, relive
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        buffer = relive.Buffer(99, ragged=["scan"], sampler=relive.Prioritized())
        for t, size in enumerate({megabytes}):
            buffer.add(t, 0, 0, t + 1, False, False, scan=np.full(size * 10**6, t, np.uint8))
        open("/proc/self/clear_refs", "w").write("5")  # the peak starts again from here
        before = peak()
        buffer.save(sys.argv[1] + "/a", incremental={incremental})
        print((peak() - before) / 1e6)
        shutil.rmtree(sys.argv[1])
    """
    assert float(run_python(code, tmp_path)) < most


def add_values(buffer, sizes, streams):
    """Each step's obs is the next_obs of its stream's step before, so steps share items."""
    newest = {}
    for t, (size, stream) in enumerate(zip(sizes, streams, strict=True)):
        obs, newest[stream] = newest.get(stream, np.uint8([])), np.full(size, t % 251, np.uint8)
        buffer.add(obs, 0, t, newest[stream], False, False, stream=stream)


LARGE = 5000
UNEVEN = {
    "late": ([0] * 3000 + [LARGE] * 60, [0] * 3060),
    "early": ([LARGE] * 60 + [0] * 3000, [0] * 3060),
    "used again much later": ([LARGE] * 60 + [0] * 3060, [*range(60), *[60] * 3000, *range(60)]),
    "between those used again": (
        [1, LARGE] * 60 + [0] * 3060,
        [*range(120), *[120] * 3000, *range(0, 120, 2)],
    ),
}


@pytest.fixture
def reads(monkeypatch):
    """The size of each run's items, and of each read from the disk."""
    use_small_pieces(monkeypatch, 2 * LARGE)
    sizes, empty_bytes = [], _kernel.empty_bytes
    monkeypatch.setattr(_kernel, "empty_bytes", lambda n: sizes.append(n) or empty_bytes(n))
    return sizes


@both_kinds
@pytest.mark.parametrize("steps", UNEVEN.values(), ids=UNEVEN)
def test_uneven_values_are_read_in_pieces(tmp_path, reads, steps, incremental):
    add_values(buffer := relive.Buffer(4000, ragged=["obs"], check_collection=False), *steps)
    buffer.save(path := tmp_path / "a", incremental=incremental)
    assert main(["verify", str(path)]) == main(["inspect", str(path)]) == 0
    loaded = relive.Buffer.load(path)
    assert LARGE <= max(reads) <= 7 * LARGE
    assert loaded.get(loaded.ids()) == buffer.get(buffer.ids())


def test_a_folders_evicted_values_are_skipped_in_pieces(tmp_path, reads):
    add_values(buffer := relive.Buffer(4000, ragged=["obs"]), *UNEVEN["early"])
    buffer.save(tmp_path, incremental=True)
    buffer.drop_before(100)
    buffer.save(tmp_path, incremental=True)
    loaded = relive.Buffer.load(tmp_path)
    assert LARGE <= max(reads) <= 7 * LARGE
    assert loaded.get(loaded.ids()) == buffer.get(buffer.ids())
