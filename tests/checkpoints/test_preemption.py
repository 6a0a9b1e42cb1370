"""The manual's job, stopped by real signals."""

import signal
import subprocess
import sys
import time

import pytest

import relive
from support.pages import program
from support.paths import ROOT
from support.systems import needs_posix

RECIPE = program(ROOT / "docs/checkpoints.md").split("\ntrain(")[0]


def start(folder, name):
    code = f"{RECIPE}\nprint(flush=True)\nprint(train(Path({name!r}), 9000).tolist())"
    job = subprocess.Popen([sys.executable, "-c", code], cwd=folder, stdout=subprocess.PIPE)
    job.stdout.readline()
    return job


def saved_steps(folder):
    try:
        return relive.Buffer.load(folder).stats().added
    except FileNotFoundError:
        return 0


@pytest.mark.slow
@needs_posix
def test_a_job_that_is_stopped_three_times_ends_as_an_unbroken_one(tmp_path):
    folder = tmp_path / "broken"
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        before = saved_steps(folder)
        with start(tmp_path, "broken") as job:
            while saved_steps(folder) == before:  # a load beside saves sees a whole one
                assert job.poll() is None
                time.sleep(0.01)
            job.send_signal(number)
            job.stdout.read()
        assert job.returncode == (0 if number == signal.SIGTERM else -number)
        assert before < saved_steps(folder) < 9000
    results = [start(tmp_path, name).communicate()[0] for name in ("broken", "unbroken")]
    assert results[0] == results[1]
    assert [path.name for path in folder.glob("agent-*")] == ["agent-9000"]
