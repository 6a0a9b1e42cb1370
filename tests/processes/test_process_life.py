"""Forks, signals, exits and stopped peers: nothing hangs, and nothing is lost."""

import itertools
import json
import multiprocessing
import os
import textwrap
import threading

import numpy as np
import pytest

import relive
from relive._util.read_ahead import read_ahead
from support.helpers import filled, run_python

PRELUDE = """
import atexit, json, os, signal, sys, threading, time
import numpy as np
import relive

os.chdir(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)

def fill(buffer, steps, width=4):
    obs = np.arange(steps + 1, dtype=np.float32)[:, None].repeat(width, 1)
    buffer.extend(obs[:-1], obs[:-1, 0], obs[:-1, 0], obs[1:], obs[1:, 0] < 0, obs[1:, 0] < 0)
    return buffer

def report(value):
    print(json.dumps(value), flush=True)

def at_line(number, action, call):
    '''Runs `call`, with `action` before its line of this number. Returns whether it had one.'''
    left = number
    def trace(frame, event, argument):
        nonlocal left
        left -= event == "line"
        if left == 0:
            left = -1
            sys.settrace(None)
            action()
        return trace if left > 0 else None
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return left < 0
"""


def run(code, folder):
    return json.loads(run_python(PRELUDE + textwrap.dedent(code), folder, timeout=100))


def send_a_draw(buffer, pipe):
    pipe.send(buffer.sample(40).id.tolist())


def draws_of_children(buffer, method, count, send=send_a_draw):
    context, draws = multiprocessing.get_context(method), []
    for _ in range(count):
        mine, theirs = context.Pipe()
        child = context.Process(target=send, args=(buffer, theirs))
        child.start()
        draws.append(tuple(mine.recv()))
        child.join()
    return draws


@pytest.mark.parametrize("sampler", [relive.Uniform(), relive.Prioritized(), relive.Shuffled()])
def test_each_forked_copy_draws_its_own_batches_and_a_seed_repeats_them(sampler):
    def draws():
        buffer = filled(200, 150, sampler=sampler)
        buffer.sample(10)  # a pass has begun
        return [*draws_of_children(buffer, "fork", 3), tuple(buffer.sample(40).id.tolist())]

    first = draws()
    assert len(set(first)) == 4
    assert draws() == first
    undisturbed = filled(200, 150, sampler=sampler)
    undisturbed.sample(10)
    assert first[-1] == tuple(undisturbed.sample(40).id.tolist())


def test_so_does_each_spawned_copy():
    buffer = filled(200, sampler=relive.Shuffled())
    buffer.sample(10)
    assert len({*draws_of_children(buffer, "spawn", 2), tuple(buffer.sample(40).id.tolist())}) == 3


def test_a_child_that_was_forked_to_save_writes_its_parents_random_state(tmp_path):
    buffer = filled(99)
    child = multiprocessing.get_context("fork").Process(target=buffer.save, args=[tmp_path / "a"])
    child.start()
    child.join()
    assert relive.Buffer.load(tmp_path / "a").sample(40) == buffer.sample(40)


def test_a_fork_beside_a_drawing_thread_leaves_a_device_buffer_usable(tmp_path):
    code = """
        import torch
        torch.set_num_threads(1)
        buffer = fill(relive.Buffer(1000, device="cpu"), 1000, width=200)
        def draw():
            while True:
                buffer.sample(2048)
        threading.Thread(target=draw, daemon=True).start()
        statuses = []
        for _ in range(8):
            time.sleep(0.01)
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(buffer.sample(8).size)
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        report(statuses)
        os._exit(0)
    """
    assert run(code, tmp_path) == [8] * 8


@pytest.mark.parametrize("when", ["atexit.register(work)", "threading.Thread(target=late).start()"])
def test_everything_works_after_the_main_thread_has_ended(when, tmp_path):
    code = f"""
        buffer = fill(relive.Buffer(100), 100)
        def work():
            buffer.save("a")
            with relive.Buffer.load("a").batches(8) as batches:
                report(next(batches).size)
        def late():
            threading.main_thread().join()
            work()
        {when}
    """
    assert run(code, tmp_path) == 8


def test_a_handler_may_save_at_any_point_of_a_save(tmp_path):
    code = """
        buffer, line, sizes = fill(relive.Buffer(100), 130), 1, set()
        while at_line(line, lambda: buffer.save("last"), lambda: buffer.save("periodic")):
            sizes |= {len(relive.Buffer.load(name)) for name in ("last", "periodic")}
            fill(buffer, 1)
            line += 97
        report([list(sizes), line > 1000, sorted(os.listdir())])
    """
    assert run(code, tmp_path) == [[100], True, ["last", "periodic"]]


def test_a_handler_that_saves_in_an_add_on_a_device_gets_whole_rows(tmp_path):
    code = """
        buffer, line, torn = fill(relive.Buffer(3, device="cpu"), 3), 1, 0
        def add():
            buffer.add([line] * 4, line, line, [line + 1] * 4, False, False)
        while at_line(line, lambda: buffer.save("a"), add):
            for one in (relive.Buffer.load("a"), buffer):
                rows = one.get(one.ids())
                torn += rows.obs[:, 0].tolist() != rows.reward.tolist()
            line += 7
        report([torn, line > 100])
    """
    assert run(code, tmp_path) == [0, True]


def test_ctrl_c_at_any_moment_of_a_save_is_clean(tmp_path):
    code = """
        buffer, mishaps = fill(relive.Buffer(100), 100), []
        start = time.perf_counter()
        for _ in range(10):
            buffer.save("a")
        duration = min((time.perf_counter() - start) / 10, 0.004)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in np.linspace(1e-6, duration, 400):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                buffer.save("a")
                time.sleep(2 * duration)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                fill(buffer, 1)
                mishaps += set(os.listdir()) - {"a"}
        report([mishaps, len(relive.Buffer.load("a"))])
    """
    assert run(code, tmp_path) == [[], 100]


def test_ctrl_c_at_any_point_of_next_leaves_the_batches_coming(tmp_path):
    code = """
        signal.alarm(60)
        def ctrl_c():
            raise KeyboardInterrupt
        with fill(relive.Buffer(100), 100).batches(8, prefetch=1) as batches:
            next(batches)
            interrupted = 0
            for line in list(range(1, 20)) * 3:
                try:
                    at_line(line, ctrl_c, lambda: batches._thread.take())
                except KeyboardInterrupt:
                    interrupted += 1
            report([interrupted > 20, next(batches).size])
    """
    assert run(code, tmp_path) == [True, 8]


@pytest.mark.parametrize("call", ["with buffer.batches(8) as b: next(b)", "buffer.save('a')"])
def test_ctrl_c_ends_a_wait_for_a_stopped_process(call, tmp_path):
    code = f"""
        buffer = fill(relive.Buffer(20_000, shared=True), 1000)
        if not (actor := os.fork()):
            signal.alarm(60)
            while True:
                fill(buffer, 20_000)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            while True:  # until the actor is caught inside a call
                os.kill(actor, signal.SIGCONT)
                time.sleep(0.01)
                os.kill(actor, signal.SIGSTOP)
                os.waitpid(actor, os.WUNTRACED)
                signal.setitimer(signal.ITIMER_REAL, 0.5)
                {call}
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            os.kill(actor, signal.SIGKILL)
            report(len(fill(buffer, 1)) > 0)
    """
    assert run(code, tmp_path) is True


def test_a_save_asks_for_a_full_flush_where_the_system_has_one(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(
        "fcntl.fcntl", lambda file, command: asked.append((os.fstat(file), command))
    )
    filled(3).save(tmp_path / "a")
    inodes = [os.stat(path).st_ino for path in (tmp_path / "a", tmp_path)]
    assert [(status.st_ino, command) for status, command in asked] == [(i, 51) for i in inodes]


@pytest.mark.parametrize("options", ["", "compress=True", "device='cpu'"])
def test_a_draw_that_runs_out_of_memory_changes_nothing(options, tmp_path):
    code = f"""
        import psutil, resource
        buffer, twin = (
            fill(relive.Buffer(400, sampler=relive.Shuffled(), seed=0, {options}), 400, 25_000)
            for _ in range(2)
        )
        buffer.sample(40), twin.sample(40)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        in_use = psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 10**7, limits[1]))
        try:
            buffer.sample(2000)
        except (MemoryError, RuntimeError):
            resource.setrlimit(resource.RLIMIT_AS, limits)
            sampled = buffer.stats().sampled
            report([sampled, buffer.sample(900, fields=[]) == twin.sample(900, fields=[])])
    """
    assert run(code, tmp_path) == [40, True]


def test_streams_and_frames_that_one_process_adds_are_seen_by_another():
    """Both lie in segments that a process maps only when it comes to need them."""
    obs = np.random.default_rng(0).integers(0, 256, (3001, 2000), np.uint8)
    buffer = relive.Buffer(3000, schema=relive.Schema.from_example(obs[0], 0), shared=True)
    zeros = np.zeros(3000, int)
    child = multiprocessing.get_context("fork").Process(
        target=buffer.add_batch, args=(obs[:-1], zeros, zeros, obs[1:], zeros, zeros)
    )
    child.start()
    child.join()
    assert (buffer.get(buffer.ids()).next_obs == obs[1:]).all()
    assert (buffer.stats().episodes, buffer.num_episodes) == (3000, 0)  # its end cut them


def send_a_grandchilds_draw(buffer, pipe):
    pipe.send(draws_of_children(buffer, "spawn", 1)[0])


def send_sources(mixture, pipe):
    pipe.send(mixture.sample(40).source.tolist())


def test_copies_that_two_children_hand_on_differ_too():
    buffer = filled(1000)
    assert len(set(draws_of_children(buffer, "fork", 2, send_a_grandchilds_draw))) == 2


@pytest.mark.parametrize("shared", [False, True])
def test_each_copy_of_a_mixture_has_its_own_order_and_a_seed_repeats_it(shared):
    def orders():
        members = {n: (filled(9, shared=shared), 1) for n in "ab"}
        return draws_of_children(relive.Mixture(members, seed=0), "fork", 3, send_sources)

    assert len(set(orders())) == 3
    assert orders() == orders()


def test_ctrl_c_in_an_update_on_a_device_changes_all_fields_or_none(tmp_path):
    code = """
        buffer, line, torn = relive.Buffer(3, device="cpu"), 0, 0
        buffer.add(0.0, 0, 0, 1.0, False, False, value=0.0)
        def interrupt():
            raise KeyboardInterrupt
        def update():
            buffer.update([0], reward=[line], value=[line])
        while line := line + 1:
            try:
                if not at_line(line, interrupt, update):
                    break
            except KeyboardInterrupt:
                row = buffer.get([0])
                torn += row.reward.item() != row.value.item()
        report([torn, line > 100])
    """
    assert run(code, tmp_path) == [0, True]


def test_a_load_loses_no_step_if_a_thread_can_be_started_only_later(monkeypatch):
    starts, start = itertools.count(), threading.Thread.start

    def fail_once(thread):
        if not next(starts):
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", fail_once)
    assert list(read_ahead(iter(range(9)))) == list(range(9))
