import copy
import json
import os
import shutil

import numpy as np
import pytest

import relive
from relive._checkpoint.folder import saving
from relive.cli import main
from support.helpers import (
    add_run,
    assert_same,
    filled,
    folder_history,
    run_python,
    use_small_pieces,
    varied_buffer,
)
from support.paths import DATA
from support.systems import needs_fork

MANIFEST = "relive-manifest.json"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def everything(buffer):
    return dict(buffer.get(buffer.ids(), n_step=3, gamma=0.5))


def sizes(folder):
    return {path.name: path.stat().st_size for path in folder.iterdir()} if folder.exists() else {}


def save(buffer, folder):
    """Returns the bytes that it wrote, after making sure that the folder holds the buffer."""
    before = sizes(folder).keys() - {MANIFEST}
    assert buffer.save(folder, incremental=True) is None
    assert_same(everything(relive.Buffer.load(folder)), everything(buffer))
    return sum(size for name, size in sizes(folder).items() if name not in before)


def add_rows(buffer, count, envs=4):
    for _ in range(count // envs):
        rows = buffer.stats().added + np.arange(envs)
        obs = np.repeat(np.float32(rows)[:, None], 60, axis=1)
        buffer.add_batch(obs, rows, rows % 5, obs + envs, rows % 97 == 0, rows < 0, cost=rows)


def wide(capacity=20_000, **options):
    buffer = relive.Buffer(capacity, seed=0, **options)
    add_rows(buffer, capacity + 40, envs=40)
    return buffer


@pytest.mark.parametrize("sampler", [relive.Uniform(), relive.Prioritized()])
def test_a_hundredth_of_new_steps_writes_under_three_hundredths(folder, sampler):
    buffer = wide(sampler=sampler)
    whole = save(buffer, folder)
    for _ in range(3):
        add_rows(buffer, 200)
        buffer.update(buffer.ids()[::400], cost=np.full(50, -1))
        assert save(buffer, folder) < 0.03 * whole
        buffer = relive.Buffer.load(folder)  # which goes on adding to it


@pytest.mark.slow
@pytest.mark.parametrize("steps", [4, 28, 400])
def test_the_folder_stays_small_over_a_thousand_saves(folder, steps, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    buffer, rng = wide(4000), np.random.default_rng(0)
    whole = save(buffer, folder)
    for _ in range(1000):
        add_rows(buffer, steps)
        buffer.update(rng.choice(buffer.ids(), 20), cost=rng.integers(9, size=20))
        buffer.save(folder, incremental=True)
        assert len(now := sizes(folder)) < 150
        assert sum(now.values()) < 1.7 * whole  # a segment may be half of so small a buffer
    save(buffer, folder)


def test_another_buffers_folder_is_replaced(folder):
    one, other = filled(50), filled(50)
    other.update(3, reward=-1)
    for buffer in (one, other, one):
        save(buffer, folder)
        assert len(sizes(folder)) == 3


@pytest.mark.parametrize("part", [copy.deepcopy, lambda buffer: None], ids=["copied", "loaded"])
def test_two_futures_of_one_buffer_never_mix(folder, part):
    save(one := filled(50, 99), folder)
    other = part(one) or relive.Buffer.load(folder)
    for reward, buffer in enumerate([one, other, one, other]):
        add_run(buffer, [reward] * 5)
        buffer.update(reward, reward=-1)
        save(buffer, folder)


def test_a_folder_put_back_from_a_backup_is_brought_up_to_date(folder, tmp_path):
    whole = save(buffer := wide(), folder)
    shutil.copytree(folder, tmp_path / "backup")
    for id in (700, 800):
        add_rows(buffer, 8)
        buffer.update(id, cost=-1)
        save(buffer, folder)
    assert save(buffer, tmp_path / "backup") < whole / 50


@pytest.mark.parametrize(
    "overrides",
    [
        {"capacity": 11},
        {"capacity": 99},
        {"compress": True},
        {"frame_stack": None},
        {"sampler": relive.Uniform()},
        {"check_continuity": False},
        {"device": "cpu"},
    ],
    ids=str,
)
def test_a_buffer_loaded_with_overrides_saves_itself_and_not_its_source(folder, overrides):
    varied_buffer().save(folder, incremental=True)
    buffer = relive.Buffer.load(folder, **overrides)
    buffer.save(folder, incremental=True)
    again = relive.Buffer.load(folder, device=overrides.get("device"))
    assert_same(everything(again), everything(buffer))
    assert again.episodes().first_id.tolist() == buffer.episodes().first_id.tolist()


@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("pattern", ["*steps", "*state", "*patch", "*.json"])
def test_a_save_mends_a_folder_that_has_lost_a_file(folder, pattern, spoil):
    save(buffer := filled(50), folder)
    buffer.update(3, reward=-1)
    save(buffer, folder)
    spoil(next(folder.glob(pattern)))
    with pytest.raises((relive.CheckpointError, FileNotFoundError), match=r"missing|short|no save"):
        relive.Buffer.load(folder)
    save(buffer, folder)
    assert len(sizes(folder)) == 3


def test_no_file_of_anyone_else_is_touched(folder):
    folder.mkdir()
    theirs = ["manifest.json", "agent.pt", "a-1.relive-steps", f"{'0' * 16}-1.relive-steps.bak"]
    for name in theirs:
        (folder / name).write_text(name)
    for buffer in (filled(5), filled(6)):
        save(buffer, folder)
    assert [(folder / name).read_text() for name in theirs] == theirs


def test_odd_targets_are_refused(folder, tmp_path):
    filled(1).save(tmp_path / "file")
    with pytest.raises(NotADirectoryError, match="an incremental save needs a folder"):
        filled(2).save(tmp_path / "file", incremental=True)
    with pytest.raises(FileNotFoundError, match="no save has been completed"):
        relive.Buffer.load(tmp_path)
    save(filled(3), folder)
    with pytest.raises(OSError, match="unless it is saved with incremental=True"):
        filled(2).save(folder)
    newer = json.loads((folder / MANIFEST).read_text()) | {"version": 3}
    (folder / MANIFEST).write_text(json.dumps(newer))
    before = sizes(folder)
    for call in (relive.Buffer.load, lambda path: filled(2).save(path, incremental=True)):
        with pytest.raises(
            relive.CheckpointError, match="version 3, and this relive reads up to 2"
        ):
            call(folder)
    assert sizes(folder) == before


def test_of_two_saves_at_once_the_later_counts(folder, monkeypatch):
    save(one := filled(50, 99), folder)
    add_run(one, [1])
    write_parts = saving.write_parts

    def overtaken(*call):
        monkeypatch.undo()
        listing = write_parts(*call)
        filled(7).save(folder, incremental=True)
        return listing

    monkeypatch.setattr(saving, "write_parts", overtaken)
    with pytest.raises(relive.CheckpointError, match="another save began there before this one"):
        one.save(folder, incremental=True)
    assert (len(relive.Buffer.load(folder)), len(sizes(folder))) == (7, 3)


@pytest.mark.parametrize("ragged", [False, True])
def test_the_command_line_and_read_take_a_folder(folder, tmp_path, capsys, monkeypatch, ragged):
    use_small_pieces(monkeypatch, 3000)
    folder_history(folder, ragged).save(tmp_path / "file")
    reports = []
    for path in (folder, tmp_path / "file"):
        assert main(["verify", str(path)]) == 0
        assert "sound" in capsys.readouterr().out
        assert main(["inspect", str(path), "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out) | {"file_bytes": None})
    assert reports[0] == reports[1]
    assert relive.io.read(folder)[1].layout == "checkpoint"


@pytest.mark.parametrize("ragged", [False, True])
def test_version_1_folders_open_whole_and_can_be_added_to(folder, tmp_path, ragged):
    """The first release that had folders wrote these, which must never be rewritten."""
    shutil.copytree(DATA / f"folder-1-{'ragged' if ragged else 'frames'}", folder)
    loaded, expected = relive.Buffer.load(folder), folder_history(tmp_path / "twin", ragged)
    assert_same(everything(loaded), everything(expected))
    assert loaded.sample_sequences(9, 4) == expected.sample_sequences(9, 4)
    save(loaded, folder)  # afresh, in today's version
    segments = set(folder.glob("*steps"))
    save(loaded, folder)
    assert segments == set(folder.glob("*steps"))


# Round r adds steps and rewrites the reward of some older ones, so a save shows which it ended.
ROUNDS = """
    import errno, json, os, random, signal, sys, time, numpy as np, relive
    from relive._checkpoint.folder import plan
    plan.LARGE_ENOUGH_BYTES, plan.FEW_SEGMENTS, plan.MERGED_SHARE = 1, 4, 0.2
    folder, SIZE, STEPS = sys.argv[1], 300, 20

    def play_a_round(buffer):
        ids = buffer.stats().added + np.arange(STEPS)
        obs = np.repeat(ids[:, None], 300, axis=1)
        buffer.extend(obs, ids, 0 * ids, obs + 1, ids % 30 == 29, ids < 0, priority=ids)
        some = buffer.ids()[buffer.ids() % 7 == 0]
        buffer.update(some, reward=np.full(len(some), ids[-1] + 1))

    def check():
        buffer = relive.Buffer.load(folder)
        added, rows = buffer.stats().added, buffer.get(buffer.ids())
        assert added % STEPS == 0 and len(buffer) == min(added, SIZE)
        assert (rows.obs == rows.id[:, None]).all() and (rows.next_obs == rows.obs + 1).all()
        assert (rows.reward == np.where(rows.id % 7 == 0, added, 0)).all()
        assert np.allclose(buffer.priorities(rows.id), rows.id, atol=1e-3)
        return buffer

    def leftovers():
        listing = json.load(open(f"{folder}/relive-manifest.json"))
        return len(os.listdir(folder)) - len(listing["segments"]) - len(listing["patches"]) - 2

    buffer = relive.Buffer(SIZE, sampler=relive.Prioritized())
    play_a_round(buffer)
    buffer.save(folder, incremental=True)
"""


@pytest.mark.slow
@needs_fork
def test_200_kills_and_full_disks_never_cost_a_completed_save(folder):
    code = """
    import resource, select
    rng, untidy, full = random.Random(0), 0, 0
    for kill in range(2000):
        if kill >= 200 and buffer.stats().added > 600:  # a busy disk completes fewer saves
            break
        (reader, writer), delay = os.pipe(), rng.uniform(0, 0.03)
        if not (child := os.fork()):
            buffer.adopt()
            if kill % 5 == 0:
                resource.setrlimit(resource.RLIMIT_FSIZE, (rng.randrange(60_000),) * 2)
            while True:
                play_a_round(buffer)
                try:
                    future = buffer.save(folder, wait=bool(kill % 2), incremental=True)
                    future and future.result()
                    os.write(writer, b"%d " % buffer.stats().added)
                except OSError as error:
                    os.write(writer, b"full " if error.errno == errno.EFBIG else b"other ")
        if kill % 5 == 0:  # however busy the machine is, these get as far as a result
            select.select([reader], [], [], 60)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL), os.close(writer)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        said = os.read(reader, 1 << 16).decode().split()
        os.close(reader)
        full, untidy, buffer = full + ("full" in said), untidy + bool(leftovers()), check()
        assert buffer.stats().added >= max((int(w) for w in said if w != "full"), default=0)
        if kill % 3 == 0:
            buffer.save(folder, incremental=True)
            assert not leftovers()
    print(untidy, full, buffer.stats().added)
    """
    untidy, full, added = map(int, run_python(ROUNDS + code, folder, timeout=400).split())
    assert min(untidy, full) >= 5
    assert added > 600


@pytest.mark.parametrize("handler", ["save", "ctrl_c"])
def test_a_signal_at_any_point_of_a_save_leaves_a_whole_folder(folder, handler):
    code = f"""
    os.fsync = lambda descriptor: None
    def save():
        buffer.save(folder, wait=False, incremental=True).result()
    def ctrl_c():
        raise KeyboardInterrupt
    def trace(frame, event, argument):
        global left
        if not frame.f_globals["__name__"].startswith("relive._checkpoint.folder"):
            return None
        left -= event == "line"
        if left == 0:
            left = -1
            {handler}()
        return trace
    for line in range(1, 10_000, 11):
        play_a_round(buffer)
        left = line
        sys.settrace(trace)
        try:
            buffer.save(folder, incremental=True)
        except KeyboardInterrupt:
            check()
            buffer.save(folder, incremental=True)
        sys.settrace(None)
        assert check().stats().added == buffer.stats().added and not leftovers()
        if left > 0:
            break
    print(line)
    """
    assert 200 < int(run_python(ROUNDS + code, folder)) < 9000
