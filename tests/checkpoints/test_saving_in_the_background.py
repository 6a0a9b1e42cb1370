import gc
import multiprocessing
import os
import pickle
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest

import relive
from relive import _kernel
from relive._checkpoint.export import Export
from support.helpers import add_run, assert_same, filled, run_python, use_small_pieces
from support.systems import PEAK, needs_fork, needs_limits, needs_sharing, shared

both_kinds = pytest.mark.parametrize("incremental", [False, True])


def everything(buffer):
    return dict(buffer.get(buffer.ids(), n_step=3, gamma=0.5))


@contextmanager
def stuck_save(buffer, path, monkeypatch, at_id=10, **options):
    """A save of ten steps a run, which has let go of those before `at_id` and gets no further."""
    use_small_pieces(monkeypatch, 1280)
    steps, is_stuck, go_on = Export.steps, threading.Event(), threading.Event()

    def slow_steps(export, first, *rest):
        if first >= at_id:
            is_stuck.set()
            assert go_on.wait(60)
        return steps(export, first, *rest)

    monkeypatch.setattr(Export, "steps", slow_steps)
    future = buffer.save(path, wait=False, **options)
    try:
        assert is_stuck.wait(60)
        yield future
    finally:
        go_on.set()
        wait([future])


def change_everything(buffer):
    ids = np.arange(320)
    add_run(buffer, [7] * 10, start=999)
    buffer.update(ids, reward=-ids)
    buffer.update_priorities(ids, ids + 2)
    buffer.update(319, terminated=True)
    buffer.sample(8)


@both_kinds
@pytest.mark.parametrize("elsewhere", ["thread", shared("process")])
def test_changes_go_on_and_stay_out_of_the_save(tmp_path, monkeypatch, incremental, elsewhere):
    buffer, twin = (
        filled(320, sampler=relive.Prioritized(), shared=elsewhere == "process") for _ in range(2)
    )
    kind = (
        threading.Thread if elsewhere == "thread" else multiprocessing.get_context("fork").Process
    )
    with stuck_save(buffer, tmp_path / "a", monkeypatch, incremental=incremental) as future:
        (other := kind(target=change_everything, args=[buffer])).start()
        other.join(60)
        assert (buffer.stats().sampled, buffer.get(319).reward.item()) == (8, -319)
        assert not future.done()
    loaded = relive.Buffer.load(tmp_path / "a")
    assert_same(everything(loaded), everything(twin))
    assert loaded.sample(50) == twin.sample(50)


@pytest.mark.parametrize(
    "change",
    [
        lambda buffer: add_run(buffer, [7] * 11),
        lambda buffer: buffer.drop_before(11),
        lambda buffer: buffer.clear(),
        lambda buffer: buffer.update_priorities(np.full(70_000, 50), np.zeros(70_000)),
        lambda buffer: buffer.update(np.full(200_000, 50), reward=np.zeros(200_000)),
        lambda buffer: buffer.close(),
    ],
)
def test_past_the_bound_a_change_waits(tmp_path, monkeypatch, change):
    buffer, twin = (filled(100, sampler=relive.Prioritized()) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        with stuck_save(buffer, tmp_path / "a", monkeypatch) as future:
            changing = pool.submit(change, buffer)
            assert wait([changing], timeout=0.1).not_done
        changing.result(), future.result()
    assert_same(everything(relive.Buffer.load(tmp_path / "a")), everything(twin))


def test_old_values_take_bounded_memory(tmp_path):
    """Each of 2,000 rows of 200 kB is rewritten, newest first, while the save crawls."""
    code = f"""
        import sys, time, numpy as np, relive
        from relive._checkpoint.export import Export
        peak = lambda: {PEAK}
        buffer, state = relive.Buffer(2000), np.ones(50_000, np.float32)
        for t in range(2000):
            buffer.add(t, 0, 0, t + 1, False, False, state=state)
        steps, before = Export.steps, peak()
        Export.steps = lambda *call: time.sleep(0.02) or steps(*call)
        future = buffer.save(sys.argv[1], wait=False)
        for id in reversed(range(2000)):
            buffer.update(id, state=2 * state)
        future.result()
        print(peak() - before, np.load(sys.argv[1])["extras/state"].max())
    """
    extra, largest = map(float, run_python(code, tmp_path / "a").split())
    assert extra < 200e6
    assert largest == 1


@both_kinds
def test_saves_end_in_the_order_of_their_calls(tmp_path, incremental):
    buffer, futures = filled(50_000), []
    for _ in range(3):
        add_run(buffer, [1])
        futures.append(buffer.save(tmp_path / "a", wait=False, incremental=incremental))
    assert [future.result() for future in futures] == [None] * 3
    assert relive.Buffer.load(tmp_path / "a").stats().added == 50_003


def test_a_relative_path_is_taken_at_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stuck_save(filled(100), "a", monkeypatch):
        monkeypatch.chdir(tmp_path.parent)
    assert len(relive.Buffer.load(tmp_path / "a")) == 100


@both_kinds
def test_what_can_be_seen_at_the_call_is_raised_there(tmp_path, incremental, caplog):
    with pytest.raises(FileNotFoundError, match="missing"):
        filled(1).save(tmp_path / "missing" / "a", wait=False, incremental=incremental)
    with pytest.raises(TypeError, match="wait must be True or False"):
        filled(1).save(tmp_path / "a", wait="no", incremental=incremental)
    gc.collect()
    assert not caplog.records


@pytest.mark.parametrize("options", [{}, {"device": "cpu"}])
@both_kinds
def test_a_buffer_with_no_schema_or_on_a_device_gives_a_future_too(tmp_path, incremental, options):
    buffer = relive.Buffer(5, **options)
    for size in range(2):
        assert buffer.save(tmp_path / "a", wait=False, incremental=incremental).result() is None
        assert len(relive.Buffer.load(tmp_path / "a")) == size
        add_run(buffer, [1])


FAILING = """
    import logging, resource, sys, threading, numpy as np, relive
    logging.basicConfig(stream=sys.stdout)
    buffer = relive.Buffer(9)
    buffer.add(0.0, np.zeros(500_000), 0, 0.0, False, False)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
"""


@pytest.mark.parametrize(
    ("then", "reports"),
    [
        ("future = buffer.save(sys.argv[1], wait=False)", 1),
        ("buffer.save(sys.argv[1], wait=False).exception()", 0),
        (
            "buffer.save(sys.argv[1], wait=False); "
            "[t.join() for t in threading.enumerate()[1:]]; logging.disable()",
            1,
        ),
        (
            "import multiprocessing; kept = []; "
            "save = lambda: kept.append(buffer.save(sys.argv[1], wait=False)); "
            "multiprocessing.get_context('fork').Process(target=save).start()",
            1,
        ),
    ],
    ids=["kept until the exit", "collected", "dropped", "kept in a forked child"],
)
@needs_limits
def test_an_error_that_nobody_collects_is_reported(tmp_path, then, reports):
    printed = run_python(f"{FAILING}    {then}", tmp_path / "a")
    assert printed.count(f"the save to {tmp_path / 'a'} failed") == reports
    assert printed.count("File too large") == reports
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "start",
    [
        "save()",
        "threading.Thread(target=save, daemon=True).start(); begun.wait()",
        "atexit.register(save)",
    ],
)
def test_an_exit_waits_for_the_save(tmp_path, start):
    code = f"""
        import atexit, os, sys, threading, time, relive
        buffer, begun, fsync = relive.Buffer(9), threading.Event(), os.fsync
        buffer.add(0.0, 0, 0, 0.0, False, False)
        os.fsync = lambda descriptor: time.sleep(0.2) or fsync(descriptor)
        def save():
            buffer.save(sys.argv[1], wait=False)
            begun.set()
        {start}
    """
    run_python(code, tmp_path / "a")
    assert len(relive.Buffer.load(tmp_path / "a")) == 1


@pytest.mark.parametrize("outer", ["save", "pickle"])
def test_a_handlers_save_is_not_undone_by_what_it_interrupted(tmp_path, monkeypatch, outer):
    def handler(export, *call):
        monkeypatch.undo()
        add_run(buffer, [7])
        buffer.save(tmp_path / "a", wait=False).result()
        return export.steps(*call)

    buffer = filled(5, 9)
    monkeypatch.setattr(Export, "steps", handler)
    buffer.save(tmp_path / "a") if outer == "save" else pickle.dumps(buffer)
    assert (len(relive.Buffer.load(tmp_path / "a")), os.listdir(tmp_path)) == (6, ["a"])


def turn_over_and_save(buffer, path):
    buffer.adopt()
    add_run(buffer, [7] * 100)
    buffer.save(path)


@needs_fork
def test_a_child_forked_during_a_save_is_not_held_by_it(tmp_path, monkeypatch):
    with stuck_save(buffer := filled(100), tmp_path / "a", monkeypatch):
        monkeypatch.undo()
        context = multiprocessing.get_context("fork")
        (child := context.Process(target=turn_over_and_save, args=[buffer, tmp_path / "b"])).start()
        child.join(60)
        child.kill()
    assert [relive.Buffer.load(tmp_path / name).ids()[0] for name in "ab"] == [0, 100]


def save_for_ever(buffer, path, begun):
    Export.steps = lambda *call: begun.set() or threading.Event().wait()
    buffer.save(path)


@needs_sharing
def test_a_killed_saver_holds_no_other_process_back(tmp_path):
    buffer, context = filled(100, shared=True), multiprocessing.get_context("fork")
    begun = context.Event()
    (saver := context.Process(target=save_for_ever, args=[buffer, tmp_path / "a", begun])).start()
    assert begun.wait(60)
    buffer.update(5, reward=-1)
    saver.kill(), saver.join()
    buffer.drop_before(3)
    buffer.save(tmp_path / "a")
    assert relive.Buffer.load(tmp_path / "a").get([3, 5]).reward.tolist() == [3, -1]


def test_the_kernels_checksum_is_zlibs():
    data = np.random.default_rng(0).integers(0, 256, 300_000, np.uint8)
    for size in (*range(200), 4097, len(data) - 3):
        piece = data[3 : 3 + size]
        assert _kernel.crc32(piece, size * 77) == zlib.crc32(piece.tobytes(), size * 77)
