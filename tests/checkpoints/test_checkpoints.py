import copy
import errno
import json
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relive
from relive.cli import main
from support.helpers import (
    add_run,
    assert_same,
    blank_then_patterned,
    filled,
    run_python,
    use_small_pieces,
    varied_buffer,
)
from support.paths import DATA
from support.systems import PEAK, needs_limits, needs_posix


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.relive"


def reloaded(buffer, path, **overrides):
    buffer.save(path)
    return relive.Buffer.load(path, **overrides)


def rewards(buffer):
    return buffer.get(buffer.ids()).reward.tolist()


def everything(buffer):
    return dict(buffer.get(buffer.ids(), n_step=3, gamma=0.5))


def test_the_write_position_survives(path):
    buffer = relive.Buffer(4)
    add_run(buffer, range(1, 7))
    buffer.save(path)
    for _ in range(2):
        loaded = relive.Buffer.load(path)
        assert add_run(loaded, [7], start=6) == [6]
        assert rewards(loaded) == [4, 5, 6, 7]
    assert rewards(relive.Buffer.load(path, capacity=2)) == [5, 6]
    assert rewards(relive.Buffer.load(path, capacity=8)) == [3, 4, 5, 6]


@pytest.mark.parametrize("check_continuity", [True, False])
def test_a_reset_after_the_restart_is_not_joined_to_the_open_episode(path, check_continuity):
    buffer = relive.Buffer(9, check_continuity=check_continuity)
    add_run(buffer, [1, 2])
    loaded = reloaded(buffer, path)
    zeros = np.zeros(3)
    loaded.add_batch(zeros + 50, zeros, zeros + 100, zeros, zeros, zeros)  # and with more envs
    row = loaded.get(0, n_step=3, gamma=0.5)[0]
    assert (row.reward, row.discount) == (2, 0.25)


SAMPLERS = [
    relive.Uniform(),
    relive.Uniform(False),
    relive.Prioritized(),
    relive.PerEpisode(2),
    relive.RankPrioritized(),
    relive.Recent(9),
    relive.Shuffled(),
    relive.Oldest(),
]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("resized_before", [False, True])
def test_a_resumed_run_equals_one_that_never_stopped(path, sampler, resized_before):
    def train(buffer, start):
        batches = []
        for t in range(start, start + 150):
            buffer.add(t, 0, t, t + 1, t % 7 == 0, False)
            if t >= 8:
                batches.append(batch := buffer.sample(4, n_step=3, gamma=0.9))
                if "probability" in batch:
                    buffer.update_priorities(batch.id, batch.reward % 5)
        return batches

    buffer = relive.Buffer(70, sampler=sampler, seed=1)
    train(buffer, 0)
    if resized_before:
        buffer = reloaded(buffer, path, capacity=61)
    copies = [reloaded(buffer, path), copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    expected = train(buffer, 150)
    for other in copies:
        assert train(other, 150) == expected
        assert other.stats().replay_ratio == buffer.stats().replay_ratio


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "overrides",
    [{}, {"capacity": 17}, {"compress": True}, {"compress": False}, {"frame_stack": None}],
)
def test_frames_survive_any_change_of_storage(path, monkeypatch, compress, overrides):
    use_small_pieces(monkeypatch, 3000)
    buffer = varied_buffer(compress=compress)
    loaded = reloaded(buffer, path, **overrides, scratch_dir=path.parent)
    assert loaded.ids().tolist() == buffer.ids()[-loaded.capacity :].tolist()
    expected = dict(buffer.get(loaded.ids(), n_step=3, gamma=0.5))
    actual = everything(loaded)
    if "capacity" in overrides:
        del expected["probability"], actual["probability"]
    assert_same(actual, expected)


def test_loading_into_another_sampler(path):
    loaded = reloaded(filled(3), path, sampler=relive.Prioritized(eps=0))
    loaded.update_priorities([0, 1], [0.5, 4])
    assert loaded.priorities([0, 1, 2]).tolist() == [0.5, 4, 1]
    assert reloaded(loaded, path, sampler=relive.Prioritized(floor=1)).priorities(0) == 1
    assert "probability" not in reloaded(loaded, path, sampler=relive.Uniform()).sample(1)
    assert reloaded(loaded, path, seed=1).sample(50) != reloaded(loaded, path, seed=2).sample(50)
    with pytest.raises(relive.SchemaError, match="the checkpoint has"):
        reloaded(loaded, path, schema=relive.Schema.from_example(obs=0, action=0))


def test_empty_buffers(path):
    loaded = reloaded(relive.Buffer(5, frame_stack={0: 2}, seed=3), path)
    assert (loaded.schema, loaded.capacity) == (None, 5)
    buffer = varied_buffer(compress=True)
    buffer.clear()
    assert reloaded(buffer, path).stats().added == buffer.stats().added
    schema = relive.Schema.from_example(obs=np.zeros(999), action=0)
    assert reloaded(relive.Buffer(5, schema=schema, compress=True), path).schema == schema


def test_any_key_survives(path):
    obs = {"a/b": 1, "..": {7: (2.0,), "7": ()}, "": np.zeros(0), "größe\n": 3}
    buffer = relive.Buffer(3)
    buffer.add(obs, 0, 0, obs, False, False, **{"writer": 1, "frames/obs": 2})
    assert_same(everything(reloaded(buffer, path)), everything(buffer))


def test_the_file_follows_what_is_stored_and_numpy_opens_it(path):
    buffer, zeros = relive.Buffer(1_000_000), np.zeros(2000)
    buffer.extend(zeros, np.ones((2000, 980), np.uint8), zeros, zeros, zeros, zeros)
    buffer.save(path)
    assert 2_000_000 < path.stat().st_size < 2_030_000

    buffer = varied_buffer()
    buffer.save(path)
    with np.load(path, allow_pickle=False) as file:
        frames, references = (file[f"frames/obs/pixels/{name}"] for name in ("data", "references"))
        assert_same(file["extras/state"], everything(buffer)["state"])
    assert len(np.unique(frames, axis=0)) == len(frames)
    assert_same(frames[references[:, 0]], everything(buffer)["obs"]["pixels"])
    varied_buffer(compress=True).save(path)
    with np.load(path) as file:
        assert file["frames/obs/pixels/data"].size < frames.size / 5


@pytest.mark.parametrize("compress", [False, True])
def test_version_1_files_open_whole(compress):
    """These files were written by the first release, and must never be rewritten."""
    name = "version-1-compressed.relive" if compress else "version-1.relive"
    loaded, expected = relive.Buffer.load(DATA / name), varied_buffer()
    assert_same(everything(loaded), everything(expected))
    assert_same(loaded.priorities(loaded.ids()), expected.priorities(expected.ids()))
    assert loaded.sample_sequences(9, 4) == expected.sample_sequences(9, 4)
    assert loaded.stats().breaks == expected.stats().breaks > 0


def test_a_save_is_one_moment_while_other_threads_write(path):
    buffer, stop = filled(100_000), threading.Event()

    def write():
        while not stop.is_set():
            t = float(buffer.stats().added)
            buffer.add(t, 0, t, t + 1, False, False)

    with ThreadPoolExecutor() as pool:
        writing_thread = pool.submit(write)
        try:
            batches = [everything(reloaded(buffer, path)) for _ in range(3)]
        finally:
            stop.set()
        writing_thread.result()
    for batch in batches:
        assert (batch["obs"] == batch["id"]).all()
        assert (batch["next_obs"] == batch["id"] + batch["steps"]).all()
    assert batches[0]["id"][0] < batches[-1]["id"][0]


SAVER = """
import sys, numpy as np, relive
buffer = relive.Buffer(1000)
for reward in range(1, 1000):
    buffer.add(0.0, np.full(1_000_000, reward), reward, 0.0, False, False)
    if reward >= 3:
        buffer.save(sys.argv[1])
        print(flush=True)
"""


def test_a_killed_save_leaves_a_whole_file_and_no_pile_of_leftovers(path):
    rng, interrupted = random.Random(0), 0
    for _ in range(8):
        with subprocess.Popen([sys.executable, "-c", SAVER, path], stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(rng.uniform(0.01, 0.08))
            saver.kill()
        batch = everything(relive.Buffer.load(path))
        assert batch["action"][:, -1].tolist() == list(range(1, max(len(batch["id"]), 3) + 1))
        leftovers = len(os.listdir(path.parent)) - 1
        assert leftovers <= 1
        interrupted += leftovers
    assert interrupted
    filled(1).save(path.with_name("another"))
    assert sorted(os.listdir(path.parent)) == ["another", path.name]


@needs_limits
def test_a_full_disk_leaves_the_old_file_and_a_usable_buffer(path):
    filled(3).save(path)
    code = """
        import resource, sys, numpy as np, relive
        buffer = relive.Buffer(9)
        buffer.add(0.0, np.zeros(500_000), 0, 0.0, False, False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        try:
            buffer.save(sys.argv[1])
        except OSError as error:
            print(error.errno, buffer.add(0.0, np.zeros(500_000), 0, 0.0, False, False), error)
    """
    number, id, message = run_python(code, path).split(maxsplit=2)
    assert (number, id) == (str(errno.EFBIG), "1")
    assert os.strerror(errno.EFBIG) in message
    assert rewards(relive.Buffer.load(path)) == [0, 1, 2]
    assert os.listdir(path.parent) == [path.name]


@needs_posix
def test_a_save_keeps_links_and_permissions(path, tmp_path):
    filled(1).save(path)
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    filled(2).save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert len(relive.Buffer.load(path)) == 2


def test_a_save_refuses_odd_targets(tmp_path):
    with pytest.raises(OSError, match="can replace only a regular file"):
        filled(1).save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"No such file or directory: .*missing\W+file"):
        filled(1).save(tmp_path / "missing" / "file")


@pytest.mark.slow
def test_a_file_past_4_gib_needs_little_memory(path):
    """The frames are one member, so its size and the later offsets both need 64 bits."""
    code = f"""
        import sys, numpy as np, relive
        peak = lambda: {PEAK}
        obs = lambda t: dict(large=np.full(125_000, t, np.int64), last=np.full(200, t))
        with relive.Buffer(4400) as buffer:
            for t in range(4400):
                buffer.add(obs(t), 0, t, obs(t + 1), False, False)
            before = peak()
            buffer.save(sys.argv[1])
        last = relive.Buffer.load(sys.argv[1]).get(4399).next_obs
        print(peak() - before, last["large"][0, -1], last["last"][0, -1])
    """
    try:
        extra, *last = map(int, run_python(code, path, timeout=400).split())
        assert path.stat().st_size > 2**32
        assert last == [4400, 4400]
        assert extra < 128e6
        limited = """
            import sys
            from relive.cli import main
            if sys.platform == "linux":
                import resource
                resource.setrlimit(resource.RLIMIT_DATA, (400_000_000, 400_000_000))
            sys.exit(main(["verify", sys.argv[1]]) or main(["inspect", sys.argv[1]]))
        """
        assert "4,400 of 4,400" in run_python(limited, path, timeout=400)
    finally:
        path.unlink(missing_ok=True)


def test_episodes_that_a_resume_cuts_short_are_not_whole(path, capsys):
    buffer = relive.Buffer(99, sampler=relive.PerEpisode(1))
    add_run(buffer, [1, 1], end="terminated")
    add_run(recorder := buffer.writer(), [2, 2])
    for stream in range(3):
        add_run(buffer, [3 + stream], stream=stream)
    loaded = reloaded(buffer, path)
    recorder.close()
    add_run(loaded, [3], start=1, end="terminated")  # it goes on
    add_run(loaded, [9], start=50, stream=1)  # its env has been reset
    loaded.end_episode(2)
    for one in (loaded, reloaded(loaded, path)):
        assert one.episodes().total_reward.tolist() == [2, 6]
        assert set(one.sample(99).reward) == {1, 3}
        assert one.get_episode(2).reward.tolist() == [2, 2]
    assert main(["inspect", str(path)]) == 0
    assert "episodes    2 whole" in capsys.readouterr().out


def test_a_version_2_file_opens_whole(path):
    """Its dictionary has two frames."""
    buffer = blank_then_patterned()
    assert_same(everything(relive.Buffer.load(DATA / "version-2.relive")), everything(buffer))
    for one in (buffer, varied_buffer(compress=True)):
        assert_same(everything(reloaded(one, path)), everything(one))
        assert json.loads(np.load(path)["manifest.json"])["version"] == 3
