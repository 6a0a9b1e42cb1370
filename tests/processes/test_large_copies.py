"""Batches above 1 MB, which several threads copy."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relive
from support.helpers import assert_same, run_python

CORES = len(os.sched_getaffinity(0))


@pytest.fixture(autouse=True)
def no_thread_limit(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def wrapped(shape, **options):
    """Three streams of short episodes. Along its first axis, an observation is a true stack."""
    rng, buffer = np.random.default_rng(0), relive.Buffer(500, seed=0, **options)
    frames = rng.integers(256, size=(3, 300 + shape[0], *shape[1:]), dtype=np.uint8)
    for t in range(300):
        obs, next_obs = frames[:, t : t + shape[0]], frames[:, t + 1 : t + 1 + shape[0]]
        buffer.add_batch(obs, rng.random(3), rng.random(3), next_obs, *(rng.random((2, 3)) < 0.05))
    return buffer


@pytest.mark.parametrize(
    ("shape", "options", "rows"),
    [((100,), {}, 20_000), ((5000,), {}, 500), ((4, 3000), {"frame_stack": 4}, 300)],
)
@pytest.mark.parametrize(
    "draw",
    [
        lambda buffer, rows: buffer.sample(rows),
        lambda buffer, rows: buffer.sample(rows, n_step=3, gamma=0.9),
        lambda buffer, rows: buffer.sample_sequences(rows // 5, 4, burn_in=1, gamma=0.9),
    ],
    ids=["steps", "windows", "sequences"],
)
def test_the_result_is_that_of_one_thread(draw, shape, options, rows, monkeypatch):
    shared = draw(wrapped(shape, **options), rows)
    assert shared.obs.nbytes > 2**20
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_same(shared, draw(wrapped(shape, **options), rows))


def test_several_callers_at_once_each_get_their_own_rows():
    def draws(buffer):
        return [buffer.sample(10_000, n_step=2, gamma=0.5) for _ in range(10)]

    expected = draws(wrapped((100,)))
    with ThreadPoolExecutor() as pool:
        for batches in pool.map(draws, [wrapped((100,)) for _ in range(3)]):
            assert batches == expected


COUNTING_THREADS = """
    import os, numpy as np, relive
    buffer, row = relive.Buffer(8), np.ones(100_000, np.float32)
    buffer.add(row, 0, 1, row, False, False)
    def threads_started_by(rows):
        before = len(os.listdir("/proc/self/task"))
        assert buffer.sample(rows).obs.all()
        return len(os.listdir("/proc/self/task")) - before
"""


@pytest.mark.parametrize(
    ("setting", "rows", "threads"),
    [
        ("pass", 16, min(CORES, 4)),
        ("pass", 1, 1),
        ("os.environ['OMP_NUM_THREADS'] = '1'", 16, 1),
        ("os.environ['OMP_NUM_THREADS'] = '2,1'", 16, min(CORES, 2)),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", 16, 1),
    ],
)
def test_threads_start_only_for_large_batches_and_within_the_users_limit(setting, rows, threads):
    code = f"""
    {setting}
    print(1 + threads_started_by({rows}))
    """
    assert int(run_python(COUNTING_THREADS + code)) == threads


def test_both_sides_of_a_fork_start_their_threads_again():
    code = """
    threads_started_by(16)
    if (child := os.fork()) == 0:
        os._exit(threads_started_by(16))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), threads_started_by(16))
    """
    assert run_python(COUNTING_THREADS + code).split() == [str(min(CORES, 4) - 1)] * 2
