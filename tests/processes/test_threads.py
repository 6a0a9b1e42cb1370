import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relive
from support.helpers import add_run, filled, run_python


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


# Rows of 100,000 floats are copied without the GIL.
@pytest.mark.parametrize(("width", "count"), [(8, 20_000), (100_000, 400)])
def test_a_reader_never_sees_half_a_row(width, count):
    buffer = relive.Buffer(4, sampler=relive.Prioritized())

    def write(first, last):
        for k in range(first, last):
            obs = np.full(width, k, np.float32)
            buffer.add(obs, obs, k, obs + 1, False, False)

    write(0, 1)
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write, 1, count)
        while not writing.done():
            batch = buffer.sample(4, n_step=2, gamma=0)
            assert (batch.obs == batch.id[:, None]).all()
            assert (batch.action == batch.reward[:, None]).all()
            assert (batch.next_obs == (batch.id + batch.steps)[:, None]).all()
            buffer.update_priorities(batch.id, batch.reward)
        writing.result()


@pytest.mark.parametrize("own_writers", [True, False])
def test_threads_that_race_for_the_first_add_lose_nothing(own_writers):
    for _ in range(20):
        buffer, barrier = relive.Buffer(5000), threading.Barrier(2)

        def write(stream, buffer=buffer, barrier=barrier):
            barrier.wait()
            if own_writers:
                return add_run(buffer.writer(), [1] * 1000)[0]
            return add_run(buffer, [1] * 1000, stream=stream)[0]

        with ThreadPoolExecutor() as pool:
            firsts = list(pool.map(write, [0, 1]))
        assert len(buffer) == 2000
        assert buffer.get(firsts, n_step=5000, gamma=1).reward.tolist() == [1000, 1000]


BUSY_BUFFER = """
    import os, threading, numpy as np, relive
    buffer, row = relive.Buffer(8), np.ones(200_000, np.float32)
    buffer.add(row, row, 1, row, False, False)
    def work():
        while True:
            buffer.add(row, row, 1, row, False, False)
            buffer.sample(2)
"""


def test_a_fork_during_a_write_leaves_the_child_a_whole_buffer():
    code = """
    threading.Thread(target=work, daemon=True).start()
    for _ in range(40):
        if (child := os.fork()) == 0:
            buffer.adopt()
            buffer.add(row, row, 1, row, False, False)
            os._exit(0 if buffer.sample(8).obs.all() else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(BUSY_BUFFER + code).split() == ["0"] * 40


def test_the_interpreter_exits_cleanly_around_busy_daemon_threads():
    code = """
    for _ in range(3):
        threading.Thread(target=work, daemon=True).start()
    print(buffer.sample(8).size)
    """
    for _ in range(5):
        assert run_python(BUSY_BUFFER + code) == "8\n"


def test_so_it_does_around_threads_that_are_compressing():
    code = """
    import threading, time, numpy as np, relive
    buffer, rng = relive.Buffer(8, compress=True), np.random.default_rng(0)
    frames = rng.integers(0, 4, (3, 400_000), np.uint8)
    def work():
        while True:
            buffer.add(frames[0], 0, 1, frames[1], True, False)
    for _ in range(3):
        threading.Thread(target=work, daemon=True).start()
    while len(buffer) < 8:
        time.sleep(0.01)
    print(len(buffer))
    """
    for _ in range(8):
        assert run_python(code) == "8\n"


def test_closing_under_a_busy_thread_is_an_error_for_that_thread():
    buffer, row = relive.Buffer(8), np.ones(200_000, np.float32)
    started = threading.Event()

    def work():
        while True:
            buffer.add(row, row, 1, row, False, False)
            started.set()
            buffer.sample(2)

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        started.wait()
        buffer.close()
        with pytest.raises(ValueError, match="the buffer is closed"):
            working.result()


def test_a_failed_read_does_not_take_back_another_threads_draw():
    buffer, others = filled(1000), []

    def fail_after_another_draw(rewards):
        with ThreadPoolExecutor() as pool:
            others.append(pool.submit(buffer.sample, 9).result())
        raise ZeroDivisionError("in the transform")

    with pytest.raises(ZeroDivisionError, match="in the transform"):
        buffer.sample(9, reward_transform=fail_after_another_draw)
    assert others[0] not in [buffer.sample(9) for _ in range(3)]
