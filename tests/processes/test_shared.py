"""shared=True, with real processes."""

import copy
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import relive
from relive import _kernel
from support.helpers import add_run, assert_frequencies, filled, run_python
from support.paths import ROOT

fork = multiprocessing.get_context("fork")
SCHEMA = relive.Schema.from_example(obs=0.0, action=0)


@contextmanager
def child(work, *arguments, context=fork, exitcode=0):
    process = context.Process(target=work, args=arguments)
    process.start()
    try:
        yield process
        process.join(60)
    finally:
        process.kill()
        process.join()
    assert process.exitcode == exitcode


def in_child(work):
    mine, theirs = fork.Pipe()
    with child(lambda: theirs.send(work())):
        assert mine.poll(60)
        return mine.recv()


# These processes import nothing heavy, and so start quickly under every method.
ALL_FEATURES = """
import multiprocessing, sys, numpy as np, relive

def obs(t):
    frames = np.arange(t, t + 4, dtype=np.uint8)[:, None].repeat(2000, axis=1)
    return {"pixels": frames, "achieved_goal": np.float32([t]), "desired_goal": np.float32([-1])}

def act(buffer, start):
    buffer = buffer if isinstance(buffer, relive.Buffer) else buffer.get()
    for t in range(start, start + 30):
        last = buffer.add(obs(t), t, 1, obs(t + 1), False, False)
    buffer.update_priorities([last], [1000])
    buffer.end_episode()

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    options = {"frame_stack": {"pixels": 4}, "compress": True, "scratch_dir": sys.argv[2] or None}
    schema = relive.Schema.from_example(obs(0), 0)
    buffer = relive.Buffer(80, sampler=relive.Prioritized(), schema=schema, shared=True, **options)
    for t in range(200, 250):
        buffer.add(obs(t), t, 1, obs(t + 1), False, False)
    queue = context.Queue()
    actors = [context.Process(target=act, args=pair) for pair in ((buffer, 0), (queue, 100))]
    for actor in actors:
        actor.start()
    queue.put(buffer)
    for actor in actors:
        actor.join()
        assert actor.exitcode == 0
    buffer.add(obs(250), 250, 1, obs(251), False, False)
    buffer.save(sys.argv[3])
    hindsight = relive.Hindsight(lambda a, d, info: (a == d)[:, 0], strategy="final", ratio=1)
    for one in (buffer, relive.Buffer.load(sys.argv[3], shared=True)):
        batch = one.get(one.ids(), n_step=3, gamma=1, hindsight=hindsight)
        assert sorted(batch.action) == [*range(30), *range(100, 130), *range(231, 251)]
        final = np.select([batch.action < 100, batch.action < 200], [30, 130], 251)
        assert (batch.obs["desired_goal"][:, 0] == final).all()
        assert (batch.steps == np.minimum(final - batch.action, 3)).all()
        assert (batch.reward == (final - batch.action <= 3)).all()
        pixels = [obs(t)["pixels"] for t in batch.action + batch.steps]
        assert (batch.next_obs["pixels"] == pixels).all()
        assert (one.priorities(batch.id[np.isin(batch.action, [29, 129])]) > 999).all()
        print(one.episodes().length.tolist())
"""


@pytest.mark.parametrize(
    ("method", "on_disk"), [("fork", True), ("spawn", True), ("forkserver", False)]
)
def test_processes_share_every_feature(method, on_disk, tmp_path):
    (script := tmp_path / "script.py").write_text(ALL_FEATURES)
    command = [sys.executable, script, method, tmp_path if on_disk else "", tmp_path / "saved"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (done.stdout, done.stderr) == ("[30, 30]\n" * 2, "")


def test_k19_two_writers_leave_exactly_their_rows():
    buffer = relive.Buffer(5000, schema=SCHEMA, shared=True)
    with child(add_run, buffer, [1] * 1000), child(add_run, buffer, [2] * 1000):
        pass
    assert len(buffer) == 2000
    returns = buffer.get(buffer.ids(), n_step=2000, gamma=1).reward
    assert sorted(returns) == sorted([*range(1, 1001), *range(2, 2001, 2)])
    assert (buffer.stats().episodes, buffer.num_episodes) == (2, 0)  # the processes' ends cut them


def test_k19_no_row_is_torn():
    buffer, row = relive.Buffer(4, shared=True), np.ones(20_000, np.float32)
    buffer.add(row, row, 1, row, False, False)

    def write():
        for k in range(2, 5000):
            buffer.add(row * k, row * k, k, row * k, False, False)

    with child(write) as writer:
        while writer.is_alive():
            batch = buffer.sample(4)
            assert (batch.reward == np.hstack([batch.obs, batch.action, batch.next_obs]).T).all()
    assert buffer.stats().added == 4999


def test_each_process_has_its_own_random_sequence_and_the_same_distribution():
    def draws():
        buffer = filled(30, 20, shared=True, sampler=relive.Prioritized(alpha=1, eps=0))
        in_child(lambda: buffer.update_priorities(np.arange(10, 30), np.arange(10, 30)))

        def draw():
            return [buffer.sample(1).id.item() for _ in range(1000)]

        return [in_child(draw), in_child(draw), draw()], buffer.stats().sampled

    (first, second, third), sampled = result = draws()
    assert first != second != third != first
    assert sampled == 3000
    assert draws() == result
    assert_frequencies(first + second + third, {id: id for id in range(10, 30)})


def test_learners_share_one_shuffled_pass():
    buffer = filled(40, 30, shared=True, sampler=relive.Shuffled())
    drawn = [*buffer.sample(10).id, *in_child(lambda: buffer.sample(10).id), *buffer.sample(10).id]
    assert sorted(drawn) == list(range(10, 40))


def test_ranks_follow_another_process():
    buffer = filled(2, shared=True, sampler=relive.RankPrioritized(alpha=1))
    buffer.update_priorities([0, 1], [2, 1])
    ids = buffer.sample(9).id
    in_child(lambda: buffer.update_priorities([0, 1], [1, 2]))
    assert buffer.get(ids).probability == pytest.approx((ids + 1) / 3)


def test_a_child_does_not_continue_or_end_its_parents_episodes():
    buffer = relive.Buffer(100, shared=True)
    writer = buffer.writer()
    for target in (buffer, writer):
        add_run(target, [1, 1])
    in_child(lambda: (add_run(buffer, [10], start=2), writer.close(), buffer.close()))
    for target in (buffer, writer):
        add_run(target, [1], start=2, end="terminated")
    assert buffer.episodes().total_reward.tolist() == [3, 3]
    assert buffer.get_episode(4).reward.tolist() == [10]


def test_a_dead_process_s_episode_ends_though_its_own_child_lives_on():
    buffer, (mine, theirs) = relive.Buffer(9, schema=SCHEMA, shared=True), fork.Pipe()

    def work():
        add_run(buffer, [1, 2])
        if os.fork() == 0:
            theirs.send(os.getpid())
            time.sleep(60)
            os._exit(0)
        time.sleep(60)

    with child(work, exitcode=-9) as process:
        grandchild = mine.recv()
        try:
            assert buffer.num_episodes == 0
            process.kill()
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            time.sleep(0.3)  # a draw looks for the dead only now and then
            assert buffer.sample_sequences(1, 2, pad=False).is_last.tolist() == [[False, True]]
        finally:
            os.kill(grandchild, signal.SIGKILL)


def test_the_streams_of_the_dead_are_reclaimed():
    buffer, rows = relive.Buffer(100, schema=SCHEMA, shared=True), np.zeros(1000)
    sizes = []
    for _ in range(6):
        in_child(lambda: buffer.add_batch(*[rows] * 6))
        sizes.append(buffer.nbytes)
    assert sizes[-1] == sizes[1]
    assert buffer.stats().episodes == 6000


def test_kills_leave_no_hang_and_no_torn_row():
    command = [sys.executable, ROOT / "tests/support/kills.py", "300"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout.split()[2]) > 0, "no kill came while the lock was held"


def traces():
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return "".join([*links, Path("/proc/self/maps").read_text()]).count("memfd:relive")


def test_nothing_is_left_after_close_or_a_drop():
    gc.collect()
    before, names = traces(), set(os.listdir("/dev/shm"))
    buffer = filled(10, shared=True)
    assert traces() > before
    assert set(os.listdir("/dev/shm")) == names  # with no name, nothing can outlive the processes
    buffer.close()
    assert traces() == before
    filled(10, shared=True).sample(1)
    assert traces() == before


def test_it_outlives_its_creator_s_close():
    buffer, closed = filled(10, shared=True), fork.Event()

    def read():
        closed.wait()
        assert buffer.get([3]).reward == 3
        assert buffer.stats().episodes == 1

    with child(read):
        buffer.close()
        closed.set()


def test_a_full_dev_shm_does_no_harm():
    code = """
import numpy as np, relive
try:
    with open("/dev/shm/filler", "wb") as file:
        file.write(bytes(2 << 20))
except OSError as error:
    print(error.strerror)
buffer, row = relive.Buffer(100, shared=True), np.ones(50_000)
for _ in range(150):
    buffer.add(row, row, 1, row, False, False)
print(buffer.sample(100).action.all())
"""
    shell = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$0" -c "$1"'
    command = ["unshare", "-rm", "sh", "-c", shell, sys.executable, code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (done.stdout, done.stderr) == ("No space left on device\nTrue\n", "")


def test_shared_memory_that_is_refused_is_an_exception():
    code = """
    import os, resource, numpy as np, relive
    buffer = relive.Buffer(1000, shared=True)
    for limit in (64 << 20, resource.RLIM_INFINITY):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            print(buffer.add(0, np.ones(50_000), 1, 0, False, False))
        except OSError as error:
            print(error.errno, os.strerror(error.errno) in str(error), buffer.schema)
    """
    assert run_python(code) == "27 True None\n0\n"


def test_ctrl_c_ends_a_wait_for_a_stopped_holder_of_the_lock():
    code = """
    import os, signal, time, numpy as np, relive
    buffer, rows = relive.Buffer(10**6, shared=True), np.zeros(10**6, np.float32)
    buffer.extend(*[rows] * 6)
    dropped, closed = buffer.writer(), buffer.writer()
    dropped.add(*rows[:6]), closed.add(*rows[:6])
    if (holder := os.fork()) == 0:
        while True:
            buffer.extend(*[rows] * 6)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while True:
            time.sleep(0.02)
            os.kill(holder, signal.SIGSTOP)
            signal.setitimer(signal.ITIMER_REAL, 1)
            len(buffer)
            signal.setitimer(signal.ITIMER_REAL, 0)
            os.kill(holder, signal.SIGCONT)
    except KeyboardInterrupt:
        del dropped  # gives up by itself
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            closed.close()
        except KeyboardInterrupt:
            os.kill(holder, signal.SIGKILL)
        print(buffer.sample(3).size, buffer.stats().repairs)
    """
    assert run_python(code) == "3 1\n"


def test_pickle_and_copy_still_take_snapshots():
    buffer = filled(5, 10, shared=True)
    copies = [copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    mine, theirs = fork.Pipe()
    theirs.send(filled(5))  # a private buffer, though shared ones have been seen
    add_run(buffer, [1])
    assert [len(one) for one in (*copies, mine.recv())] == [5, 5, 5]


def test_what_cannot_be_shared_is_refused(monkeypatch):
    buffer = relive.Buffer(10, shared=True)
    with pytest.raises(ValueError, match="needs its schema"):
        fork.Pipe()[0].send(buffer)

    def use():
        for call in (lambda: add_run(buffer, [1]), lambda: buffer.sample(1)):
            with pytest.raises(ValueError, match="needs its schema"):
                call()

    in_child(use)
    with pytest.raises(ValueError, match=r"shared .* can't go with device"):
        relive.Buffer(10, shared=True, device="cpu")
    monkeypatch.setattr(_kernel, "CAN_SHARE", False)
    with pytest.raises(ValueError, match="needs Linux"):
        relive.Buffer(10, shared=True)
