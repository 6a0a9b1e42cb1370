import os
import pickle

import numpy as np
import pytest

import relive
from relive.cli import main
from support.helpers import assert_same, filled, use_small_pieces, varied_buffer, varying_buffer
from support.paths import DATA
from support.systems import needs_fork

KINDS = {
    "stacks": varied_buffer,
    "compressed": lambda: varied_buffer(compress=True),
    "whole frames": lambda: varied_buffer(frame_stack=None),
    "no frames": varying_buffer,
}
replaces_open_files = pytest.mark.skipif(os.name == "nt", reason="Windows keeps an open file")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.relive"


def everything(buffer):
    ids = buffer.ids()
    return (
        buffer.get(ids, n_step=3, gamma=0.5, offsets={"obs": [-2, 0, 1]}),
        buffer.get_sequences(ids, 4, align="arrival"),
        buffer.sample(20),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("overrides", [{}, {"capacity": 7}])
def test_it_gives_what_a_load_gives(kind, overrides, path, monkeypatch):
    KINDS[kind]().save(path)
    use_small_pieces(monkeypatch, 900)
    with relive.Buffer.load(path, in_place=True, **overrides) as buffer:
        assert_same(everything(buffer), everything(relive.Buffer.load(path, **overrides)))


@pytest.mark.parametrize("name", ["version-1.relive", "version-1-compressed.relive"])
def test_released_files_open_in_place(name):
    buffer = relive.Buffer.load(DATA / name, in_place=True)
    assert_same(everything(buffer), everything(relive.Buffer.load(DATA / name)))


@pytest.mark.parametrize("kind", KINDS)
def test_its_saves_and_pickles_hold_the_frames_and_its_updates(kind, path, tmp_path, monkeypatch):
    KINDS[kind]().save(path)
    use_small_pieces(monkeypatch, 900)
    buffer = relive.Buffer.load(path, in_place=True)
    first = buffer.ids()[0]
    buffer.update(first, truncated=True)
    buffer.retire(first + 1)
    buffer.save(tmp_path / "file")
    buffer.save(tmp_path / "folder", incremental=True)
    copies = [relive.Buffer.load(tmp_path / name) for name in ("file", "folder")]
    copies.append(pickle.loads(pickle.dumps(buffer)))
    expected = everything(buffer)
    for copy in copies:
        assert_same(everything(copy), expected)


def test_frames_take_no_memory_and_adds_are_refused(path):
    frames, never = np.random.default_rng(0).integers(0, 255, (201, 100, 100), "u1"), [False] * 200
    original = relive.Buffer(200)
    original.extend(frames[:-1], [0] * 200, [0] * 200, frames[1:], never, never)
    original.save(path)
    buffer = relive.Buffer.load(path, in_place=True)
    assert buffer.nbytes < original.nbytes / 50
    for writer in (buffer, buffer.writer()):
        with pytest.raises(ValueError, match="in_place=True, and so takes no adds"):
            writer.add(frames[0], 0, 0, frames[1], False, False)
    assert (buffer.column("obs") == frames[:-1]).all()


@replaces_open_files
@pytest.mark.parametrize("by_itself", [False, True])
def test_a_save_over_its_path_leaves_it_whole(path, by_itself):
    varied_buffer().save(path)
    buffer, twin = relive.Buffer.load(path, in_place=True), relive.Buffer.load(path)
    (buffer if by_itself else filled(3)).save(path)
    assert_same(everything(buffer), everything(twin))


@replaces_open_files
@pytest.mark.parametrize("message", ["cut short", "altered"])
def test_a_file_that_changes_under_it_gives_an_error_and_counts_no_draw(path, message):
    varied_buffer().save(path)
    os.utime(path, (0, 0))  # so that the clock's grain can't hide the change
    buffer, data = relive.Buffer.load(path, in_place=True), path.read_bytes()
    path.write_bytes(data[:100] if message == "cut short" else bytes(len(data)))
    with pytest.raises(relive.CheckpointError, match=f"steps.relive: the file was {message}"):
        buffer.sample(9)
    assert buffer.stats().sampled == 0


@pytest.mark.parametrize("compress", [False, True])
def test_damage_is_found_at_the_load_or_in_the_frames_by_verify(path, compress):
    varied_buffer(compress=compress).save(path)
    sound, in_frames = path.read_bytes(), 0
    for at in range(0, len(sound), len(sound) // 60):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 64]) + sound[at + 1 :])
        try:
            with relive.Buffer.load(path, in_place=True) as buffer:
                is_same = buffer.get(buffer.ids()) == varied_buffer().get(buffer.ids())
        except relive.CheckpointError:
            continue
        in_frames += not is_same
        assert is_same or main(["verify", str(path)]) != 0
    assert in_frames or compress
    path.write_bytes(sound[:-500])
    with pytest.raises(relive.CheckpointError, match="cut short"):
        relive.Buffer.load(path, in_place=True)


@needs_fork
def test_a_fork_reads_the_same_file(path):
    varied_buffer().save(path)
    buffer, expected = relive.Buffer.load(path, in_place=True), varied_buffer().get(range(17, 47))
    child = os.fork()
    is_right = all(buffer.get(buffer.ids()) == expected for _ in range(50))
    if not child:
        os._exit(not is_right)
    assert is_right
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "option", [{"compress": True}, {"frame_stack": None}, {"device": "cpu"}, {"shared": True}]
)
def test_options_that_would_move_the_frames_are_refused(path, option):
    varied_buffer().save(path)
    with pytest.raises(ValueError, match=f"{next(iter(option))} can't go with in_place=True"):
        relive.Buffer.load(path, in_place=True, **option)


def test_a_folder_is_refused_with_the_way_in():
    with pytest.raises(ValueError, match="takes a file: load the folder, and save it as one"):
        relive.Buffer.load(DATA / "folder-1-frames", in_place=True)
