"""A save that fails in the background is raised by a later call, or else logged."""

import errno
import gc
import multiprocessing
import os
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import wait
from contextlib import contextmanager, suppress

import pytest

import relive
from relive._checkpoint.export import Export
from support.helpers import add_run, filled
from support.systems import needs_fork, needs_limits

pytestmark = needs_limits
both_kinds = pytest.mark.parametrize("incremental", [False, True])
FULL = "File too large"


@contextmanager
def full_disk():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failed_save(buffer, path, **options):
    """Returns the future of a save that has failed, and whose error nobody has asked for."""
    with full_disk():
        wait([future := buffer.save(path, wait=False, **options)])
    return future


@pytest.fixture
def buffer():
    return filled(50_000)


@both_kinds
@pytest.mark.parametrize("name", ["a", "b"])
def test_the_next_background_save_raises_it_once_and_does_not_begin(
    buffer, tmp_path, name, incremental
):
    failed_save(buffer, tmp_path / "a", incremental=incremental)
    with pytest.raises(OSError, match=FULL) as raised:
        buffer.save(tmp_path / name, wait=False, incremental=incremental)
    assert raised.value.errno == errno.EFBIG
    assert f"the save to {tmp_path / 'a'}, which ran in the background" in raised.value.__notes__[0]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    buffer.save(tmp_path / name, wait=False, incremental=incremental).result()
    buffer.close()


@both_kinds
def test_a_blocking_save_elsewhere_is_written_and_then_raises_it(buffer, tmp_path, incremental):
    failed_save(buffer, tmp_path / "a", incremental=incremental)
    with pytest.raises(OSError, match=FULL):
        buffer.save(tmp_path / "b", incremental=incremental)
    assert len(relive.Buffer.load(tmp_path / "b")) == 50_000
    buffer.close()


@both_kinds
def test_a_later_save_to_that_path_makes_it_good(
    buffer, tmp_path, monkeypatch, caplog, incremental
):
    future = failed_save(buffer, tmp_path / "a", incremental=incremental)
    monkeypatch.chdir(tmp_path)
    buffer.save("a", incremental=incremental)
    buffer.close()
    gc.collect(), caplog.clear()
    del future
    gc.collect()
    assert not caplog.records


def test_a_blocking_save_that_fails_too_does_not_make_it_good(buffer, tmp_path):
    failed_save(buffer, tmp_path / "a")
    with pytest.raises(FileNotFoundError, match="missing"):
        buffer.save(tmp_path / "missing" / "a")
    with pytest.raises(OSError, match=FULL):
        buffer.close()


def test_close_raises_it_once_and_closes_all_the_same(buffer, tmp_path):
    with full_disk():
        buffer.save(tmp_path / "a", wait=False)
        with pytest.raises(OSError, match=FULL):
            buffer.close()
    assert "closed" in repr(buffer)
    buffer.close()


@pytest.mark.parametrize("method", ["result", "exception"])
def test_a_collected_error_is_not_raised_again(buffer, tmp_path, method):
    with suppress(OSError):
        getattr(failed_save(buffer, tmp_path / "a"), method)()
    buffer.save(tmp_path / "b", wait=False).result()
    buffer.close()


@both_kinds
def test_the_old_save_stays_and_the_next_one_is_whole(buffer, tmp_path, incremental):
    buffer.save(path := tmp_path / "a", incremental=incremental)
    buffer.update(buffer.ids(), reward=-buffer.ids())
    add_run(buffer, [7])
    assert failed_save(buffer, path, incremental=incremental).exception()
    assert relive.Buffer.load(path).get(9).reward == 9
    buffer.save(path, incremental=incremental)
    assert relive.Buffer.load(path).get(buffer.ids()) == buffer.get(buffer.ids())


@both_kinds
def test_failed_saves_keep_no_thread_and_no_steps(buffer, tmp_path, monkeypatch, incremental):
    steps, arrays, before = Export.steps, [], set(threading.enumerate())

    def watched(*call):
        end, run = steps(*call)
        arrays.extend(map(weakref.ref, run.values()))
        return end, run

    monkeypatch.setattr(Export, "steps", watched)
    errors = [
        failed_save(buffer, tmp_path / "a", incremental=incremental).exception() for _ in range(5)
    ]
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
    gc.collect()
    assert all(errors)
    assert set(threading.enumerate()) <= before
    assert {array() is None for array in arrays} == {True}


@needs_fork
def test_a_forked_child_does_not_get_its_parents_error(buffer, tmp_path):
    failed_save(buffer, tmp_path / "a")
    (child := multiprocessing.get_context("fork").Process(target=buffer.close)).start()
    child.join()
    assert child.exitcode == 0
    with pytest.raises(OSError, match=FULL):
        buffer.close()


JOB = """
    import multiprocessing, resource, sys, numpy as np, relive

    def job(ending):
        buffer = relive.Buffer(9)
        buffer.add(0.0, np.zeros(500_000), 0, 0.0, False, False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        buffer.save("a", wait=False)
        exec(ending)

    if __name__ == "__main__":
        if sys.argv[1] == "main":
            sys.exit(job(sys.argv[2]))
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=job, args=sys.argv[2:])
        worker.start(), worker.join()
        sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("place", ["main", "fork", "spawn"])
@pytest.mark.parametrize(
    ("ending", "status"), [("with buffer: pass", 1), ("buffer.save('a', wait=False)", 1), ("", 0)]
)
def test_the_job_fails_at_its_next_call_or_else_logs_the_error(tmp_path, place, ending, status):
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB))
    command = [sys.executable, "job.py", place, ending]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, FULL in done.stderr) == (status, True)
    assert status or done.stderr.count(f"the save to {tmp_path / 'a'} failed") == 1
    assert os.listdir(tmp_path) == ["job.py"]
