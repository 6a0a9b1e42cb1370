import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import relive
from relive._checkpoint import reading
from relive.cli import main
from support.d4rl_files import flat, write
from support.helpers import add_run, filled, varied_buffer
from support.paths import DATA
from support.systems import needs_posix


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        out, errors = capsys.readouterr()
        assert len(errors.splitlines()) == (status != 0), errors
        return errors if status else out

    return run


def contents_of(path):
    """All of a checkpoint but its lineage, which tells any two buffers apart."""
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    return members | {"manifest.json": json.loads(members["manifest.json"]) | {"lineage": None}}


def test_record_then_inspect(run):
    assert "500 steps" in run("record CartPole-v1 --steps 500 --output a --seed 0")
    run("record CartPole-v1 --steps 500 --output b --seed 0")
    assert contents_of("a") == contents_of("b")
    assert "sound" in run("verify a")
    assert "float32[4]" in run("inspect a --plot a.png")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    facts = json.loads(run("inspect a --json"))
    assert facts["terminations"] == facts["whole_episodes"] > 10
    assert facts["warnings"] == []
    run("record ALE/Pong-v5 --steps 50 --output pong --compress")
    assert os.path.getsize("pong") < 300_000


@pytest.mark.parametrize("chunk_bytes", [300, 1 << 22])
def test_inspect_agrees_with_the_buffer(run, monkeypatch, chunk_bytes):
    monkeypatch.setattr(reading, "CHUNK_BYTES", chunk_bytes)
    (buffer := varied_buffer(compress=True)).save("file")
    facts, batch = json.loads(run("inspect file --json")), buffer.get(buffer.ids())
    episodes = buffer.episodes()
    for name, values in [
        ("returns", episodes.total_reward.sum(1)),
        ("lengths", episodes.length),
        ("priorities", buffer.priorities(buffer.ids())),
    ]:
        assert list(facts[name].values()) == pytest.approx(
            [min(values), values.mean(), max(values)]
        )
    assert (facts["terminations"], facts["truncations"]) == (
        batch.terminated.sum(),
        batch.truncated.sum(),
    )
    assert (facts["breaks"], facts["streams"]) == (buffer.stats().breaks, 3)


def test_collection_bugs_are_flagged_and_names_stay_text(run):
    buffer = relive.Buffer(200, sampler=relive.Prioritized())
    for t in range(200):
        obs = np.full(300, np.nan if t == 5 else t, np.float32)
        buffer.add(
            obs, 0, 0, obs + 0.5, False, False, priority=1 + 1e9 * (t == 7), **{"\x1b[2J": np.nan}
        )
    buffer.save("$a_b_c$")
    kinds = [warning["kind"] for warning in json.loads(run(r"inspect $a_b_c$ --json"))["warnings"]]
    assert kinds == ["mostly_breaks", "no_episode_ends", "nan", "nan", "concentrated_priorities"]
    assert r"warning: \x1b[2J has 200 NaN" in run(r"inspect $a_b_c$ --plot plot.png")


def test_inspecting_next_to_nothing(run):
    relive.Buffer(5).save("empty")
    assert "none yet" in run("inspect empty --plot plot.png")
    add_run(
        buffer := relive.Buffer(5, sampler=relive.Prioritized(eps=0)),
        [1],
        end="truncated",
        priority=0,
    )
    buffer.save("one")
    assert "1 whole" in run("inspect one --plot plot.png")


def test_convert_goes_through_every_format(run):
    write(Path("flat.hdf5"), flat(timeouts=None, next_observations=None))
    refusal = run("convert flat.hdf5 first", status=2)
    assert "neither timeouts nor next_observations" in refusal
    assert "max_episode_steps" in refusal
    assert "dropped 1: timeout rows" in run("convert flat.hdf5 first --max-episode-steps 3")
    assert "5 steps in 3 episodes" in run("convert first minari:test/flat-v0")
    run("convert minari:test/flat-v0 second")
    run("convert minari/test/flat-v0 third")
    first, *others = (
        relive.Buffer.load(name).get(range(5)) for name in ("first", "second", "third")
    )
    assert others == [first, first]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("verify cut", 1, "cut: the file is cut short"),
        ("verify altered", 1, "has been altered"),
        ("verify text", 1, "not a relive checkpoint"),
        ("inspect text", 2, "neither an HDF5 nor an .npz"),
        ("convert cut out", 1, "cut short"),
        ("verify missing", 2, "No such file"),
        ("convert text out", 2, "neither an HDF5 nor an .npz"),
        ("convert good out.hdf5", 2, "only read"),
        ("convert good good", 2, "would be lost"),
        ("convert minari:none-v0 out", 2, "not found"),
        ("record Nothing-v0 --steps 5 --output out", 2, "`Nothing` doesn't exist"),
        ("record CartPole-v1 --steps 0 --output out", 2, "--steps must be at least 1"),
        (
            "record CartPole-v1 --steps 999999999 --output no/folder",
            2,
            "No such file or directory: 'no/folder'",
        ),
    ],
)
def test_a_failure_is_one_clear_line(run, command, status, message):
    filled(3000).save("good")
    good = Path("good").read_bytes()
    files = {"cut": good[:-99], "altered": good[:-9000] + b"?" + good[-8999:], "text": b"hello"}
    for name, data in files.items():
        Path(name).write_bytes(data)
    assert message in run(command, status)
    assert {name for name in os.listdir() if name != "minari"} == {"good", *files}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("record CartPole-v1 --steps 999999999 --output data.npz", "isn't a relive checkpoint"),
        ("convert missing data.npz", "isn't a relive checkpoint"),
        ("convert missing no/folder", "'no/folder'"),
        ("convert missing minari:test/taken-v0", "already exists"),
        ("inspect missing --plot data.png", "isn't a picture"),
        ("inspect missing --plot data", "isn't a picture"),
    ],
)
def test_a_bad_output_is_refused_before_the_work_begins(run, command, message):
    np.savez("data.npz", **flat())
    filled(3).save("data.png")
    run("convert data.npz minari:test/taken-v0")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert message in run(command, 2)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("picture", ["a.png", "a.svg", "a.pdf", "a.jpg"])
def test_a_command_replaces_its_own_output(run, picture):
    for steps in (5, 6):
        run(f"record CartPole-v1 --steps {steps} --output a")
        run("convert a b")
        assert f"{steps} of {steps}" in run(f"inspect b --plot {picture}")


@needs_posix
def test_a_progress_bar_shows_in_a_terminal_only():
    script = Path(sys.executable).with_name("relive")
    command = [script, "record", "CartPole-v1", "--steps", "150000", "--output", "file"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = os.openpty()
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.set_blocking(screen, False)
    assert b"recording [#" in os.read(screen, 9999)
    os.close(screen), os.close(terminal)


def test_a_reader_that_has_seen_enough_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    file = DATA / "version-1.relive"
    command = [sys.executable, "-m", "relive", "inspect", file]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_path_from_the_home_folder(run, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    np.savez("a.npz", obs=[0, 1], action=[0, 0], terminated=[0, 1], truncated=[0, 0])
    assert "2 steps in 1 episodes" in run("inspect ~/a.npz")
    assert "the target is the source" in run("convert ~/a.npz ~/a.npz", 2)


def test_a_name_that_the_output_cannot_encode(monkeypatch):
    relive.Buffer(5).save("模型")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert rb"\u6a21" in subprocess.check_output([sys.executable, "-m", "relive", "verify", "模型"])
