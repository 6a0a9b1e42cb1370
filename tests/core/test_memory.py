import errno
import json
import os
import re

import numpy as np
import psutil
import pytest

import relive
from relive._core import memory
from support.helpers import run_python
from support.systems import needs_fork, needs_limits


@pytest.fixture
def sixteen_gigabytes(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 16 * 10**9)


def first_step(buffer, axis=0, nest=lambda stack: stack):
    frames = np.random.default_rng(0).integers(0, 256, (5, 96, 96), np.uint8)
    obs, next_obs = (nest(np.moveaxis(frames[t : t + 4], 0, axis)) for t in (0, 1))
    buffer.add(obs, 0, 0, next_obs, False, False)


@pytest.mark.usefixtures("sixteen_gigabytes")
class TestTheEarlyWarning:
    def test_it_gives_the_figures_and_the_cure(self):
        figures = r"about 18.5 GB \(500,000 steps .* 16 GB of memory.*pass frame_stack=4, since"
        with pytest.warns(relive.ReliveWarning, match=figures):
            first_step(relive.Buffer(500_000))
        first_step(relive.Buffer(500_000, frame_stack=4))  # a warning would fail the test

    def test_it_finds_the_axis_and_the_key(self):
        with pytest.warns(relive.ReliveWarning, match="frame_stack={'eye': 4}, stack_axis=-1"):
            first_step(relive.Buffer(500_000), -1, lambda stack: {"eye": stack})
        with pytest.warns(relive.ReliveWarning, match="share no frames.*stack_axis=-1"):
            first_step(relive.Buffer(50, frame_stack=4), axis=-1)

    def test_it_comes_as_soon_as_the_schema_is_known(self):
        schema = relive.Schema.from_example(obs=np.zeros((4, 96, 96), np.float32), action=0)
        with pytest.warns(relive.ReliveWarning, match="about 73.8 GB.*uint8.*scratch_dir"):
            relive.Buffer(500_000, schema=schema)

    def test_frames_that_do_not_compress_are_noticed_early(self):
        buffer = relive.Buffer(5_000_000, compress=True)
        frames = np.random.default_rng(0).integers(0, 256, (1001, 4000), np.uint8)
        zeros = np.zeros(1000)
        with pytest.warns(relive.ReliveWarning, match=r"about 20\.\d GB"):
            buffer.extend(frames[:-1], zeros, zeros, frames[1:], zeros, zeros)

    def test_on_disk_the_free_space_counts(self, tmp_path):
        with pytest.warns(relive.ReliveWarning, match=re.escape(f"free in {tmp_path}")):
            first_step(relive.Buffer(500_000_000, scratch_dir=tmp_path))


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/jobs/mine", {"jobs/memory.max": 1000, "jobs/mine/memory.max": "max"}),
        ("0::/", {"memory.max": 1000}),
        ("5:cpu:/other\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 1000}),
    ],
)
def test_a_containers_limit_counts(tmp_path, groups, files):
    contents = {"proc/self/cgroup": groups} | {
        f"sys/fs/cgroup/{name}": files[name] for name in files
    }
    assert memory.memory_limit(tmp_path) == psutil.virtual_memory().total
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.memory_limit(tmp_path) == 1000


GROWTH = """
    import json, sys, numpy as np, psutil, relive
    capacity, steps, width, options = json.loads(sys.argv[1])
    buffer = relive.Buffer(capacity, sampler=relive.Prioritized(), **options)
    frames = np.random.default_rng(0).integers(0, 4, (504, width), np.uint8)
    stacks = np.stack([frames[t : t + 4] for t in range(501)])
    zeros, ends = np.zeros(100), np.arange(100) == 99
    before = psutil.Process().memory_info().rss
    for start in range(0, steps, 100):
        t = start % 500
        obs, next_obs = stacks[t : t + 100], stacks[t + 1 : t + 101]
        buffer.extend(obs, zeros, zeros, next_obs, zeros, ends & (t == 400))
    print(buffer.nbytes, psutil.Process().memory_info().rss - before)
"""


@pytest.mark.parametrize(
    "case",
    [
        (500_000, 1_200_000, 20, {}),
        (2_000_000, 500_000, 20, {}),
        (10_000, 25_000, 9216, {"frame_stack": 4}),
        (30_000, 40_000, 9216, {"frame_stack": 4, "compress": True}),
    ],
)
def test_nbytes_agrees_with_the_growth_of_the_process(case):
    nbytes, growth = map(int, run_python(GROWTH, json.dumps(case)).split())
    assert nbytes == pytest.approx(growth, rel=0.15)
    if case[3] == {"frame_stack": 4}:  # each frame once, and four more where an episode starts
        assert 0 < nbytes / 10_000 - 9216 * (1 + 4 / 500) < 250


def open_files_in(folder):
    return [m for m in psutil.Process().memory_maps() if m.path.startswith(str(folder))]


def test_scratch_files_are_gone_after_close(tmp_path):
    with relive.Buffer(99, scratch_dir=tmp_path) as buffer:
        first_step(buffer)
        assert len(open_files_in(tmp_path)) == 2
    assert open_files_in(tmp_path) == list(tmp_path.iterdir()) == []


def test_an_unwritable_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "missing", tmp_path / "file", "/proc"):
        with pytest.raises(OSError, match="scratch_dir must be a writable folder"):
            relive.Buffer(9, scratch_dir=folder)


@pytest.mark.parametrize(("width", "compress"), [(500, False), (20_000, False), (20_000, True)])
@needs_limits
def test_a_full_disk_is_an_exception_and_loses_nothing(tmp_path, width, compress):
    code = """
        import resource, sys, numpy as np, relive
        buffer = relive.Buffer(20_000, scratch_dir=sys.argv[1], compress=sys.argv[3] == "True")
        obs = lambda t: np.random.default_rng(t).integers(0, 256, int(sys.argv[2]), np.uint8)
        add = lambda: buffer.add(obs(len(buffer)), 0, 1, obs(len(buffer) + 1), False, False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, resource.RLIM_INFINITY))
        try:
            while True:
                add()
        except OSError as error:
            print(error.errno, len(buffer), error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        add()
        assert (buffer.get_episode(0).next_obs == [obs(t + 1) for t in range(len(buffer))]).all()
    """
    number, stored, message = run_python(code, tmp_path, width, compress).split(maxsplit=2)
    assert int(number) == errno.EFBIG
    assert os.strerror(errno.EFBIG) in message
    assert int(stored) > 100


@needs_fork
def test_a_forked_child_cannot_spoil_scratch_files(tmp_path):
    code = """
        import os, sys, relive
        buffer = relive.Buffer(9, scratch_dir=sys.argv[1])
        buffer.add(0, 0, 1, 1, False, False)
        if os.fork() == 0:
            try:
                buffer.add(7, 7, 7, 7, False, False)
            except ValueError as error:
                print(error)
            sys.exit()
        os.wait()
        print(buffer.sample_sequences(1, 1).is_last.any())
    """
    assert run_python(code, tmp_path).endswith("after a fork, unless it has shared=True\nFalse\n")
