"""What a save may replace: nothing, an empty file, or a checkpoint, however damaged."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest

import relive
from relive._checkpoint.destination import check_file
from relive._checkpoint.export import Export
from relive._checkpoint.folder.manifest import NAME, checksum_of
from support.helpers import add_run, filled
from support.paths import DATA

FOREIGN = "would destroy a file that isn't a relive checkpoint. Choose another path"


def zip_of(path, members, **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in members.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(data)


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def npz(path, save=np.savez):
    with path.open("wb") as file:
        save(file, stream=np.arange(5), obs=np.zeros(5))


def cut_npz(path):
    npz(path)
    path.write_bytes(path.read_bytes()[:100])


def torch_file(path):
    import torch

    torch.save({"buffer": filled(3), "weights": torch.ones(3)}, path)


FOREIGN_FILES = {
    "npz": npz,
    "compressed npz": lambda path: npz(path, np.savez_compressed),
    "npz cut short": cut_npz,
    "text": lambda path: path.write_text("obs,action\n"),
    "one byte": lambda path: path.write_text("1"),
    "zeros, as a new memmap": lambda path: path.write_bytes(bytes(5000)),
    "data after zeros": lambda path: path.write_bytes(bytes(5000) + b"data"),
    "another program's manifest": lambda path: zip_of(path, {"manifest.json": b'{\n"format": 1}'}),
    "a pickled buffer": lambda path: path.write_bytes(pickle.dumps(filled(3))),
    "a torch file with a buffer": torch_file,
    "a zip of a checkpoint": lambda path: zip_of(
        path, {"a": (DATA / "version-2.relive").read_bytes(), "notes": b"best run"}
    ),
}


def save_archive(path):
    add_run(buffer := relive.Buffer(9), [1], end="terminated")
    (archive := relive.Archive(9)).collect(buffer)
    archive.save(path)


SAVES = {
    "blocking": lambda path: filled(3).save(path),
    "background": lambda path: filled(3).save(path, wait=False).result(),
    "no schema": lambda path: relive.Buffer(3).save(path),
    "archive": save_archive,
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("write", FOREIGN_FILES.values(), ids=FOREIGN_FILES)
def test_a_foreign_file_is_refused_before_any_step_is_read(tmp_path, monkeypatch, save, write):
    write(tmp_path / "a")
    before = contents(tmp_path)
    monkeypatch.delattr(Export, "steps")
    with pytest.raises(FileExistsError, match=FOREIGN):
        save(tmp_path / "a")
    assert contents(tmp_path) == before


def test_a_file_that_comes_during_the_save_is_kept(tmp_path, monkeypatch):
    steps = Export.steps
    monkeypatch.setattr(Export, "steps", lambda *call: npz(tmp_path / "a") or steps(*call))
    with pytest.raises(FileExistsError, match=FOREIGN):
        filled(3).save(tmp_path / "a")
    assert (os.listdir(tmp_path), len(np.load(tmp_path / "a")["obs"])) == (["a"], 5)


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_an_empty_file_and_every_released_checkpoint_are_replaced(tmp_path, save):
    released = (path.read_bytes() for path in DATA.rglob("*.relive") if path.is_file())
    for old in (b"", *released):
        (tmp_path / "a").write_bytes(old)
        save(tmp_path / "a")
        assert (tmp_path / "a").read_bytes() != old


@pytest.mark.parametrize("origin", ["steps", "no schema", "version 1"])
def test_a_checkpoint_may_be_replaced_wherever_it_is_damaged(tmp_path, origin):
    (relive.Buffer(3) if origin == "no schema" else filled(3)).save(path := tmp_path / "a")
    sound = (DATA / "version-1.relive" if origin == "version 1" else path).read_bytes()
    for at in (*range(1, 150), *range(150, len(sound), 97), *range(len(sound) - 99, len(sound))):
        cut, zeroed = sound[:at], sound[: max(at, 4)].ljust(len(sound), b"\0")
        altered = sound[: at - 1] + bytes([sound[at - 1] ^ 4]) + sound[at:]
        for damaged in (cut, zeroed, altered):
            path.write_bytes(damaged)
            check_file(path)
    filled(2).save(path)
    assert len(relive.Buffer.load(path)) == 2


def test_a_checkpoint_with_a_zeroed_start_or_zipped_anew_is_replaced(tmp_path):
    filled(3).save(path := tmp_path / "a")
    path.write_bytes(bytes(512) + path.read_bytes()[512:])
    filled(3).save(path)
    zip_of(path, members_of(path), compression=zipfile.ZIP_DEFLATED)
    filled(2).save(path)
    assert len(relive.Buffer.load(path)) == 2


@pytest.mark.parametrize("size", [None, 500], ids=["whole", "half copied"])
def test_a_file_of_a_newer_format_is_kept(tmp_path, size):
    filled(3).save(path := tmp_path / "a")
    members = members_of(path)
    members["manifest.json"] = members["manifest.json"].replace(b'"version": 3', b'"version": 4')
    zip_of(path, members)
    path.write_bytes(newer := path.read_bytes()[:size])
    with pytest.raises(relive.CheckpointError, match=r"version 4.* or save to another path"):
        filled(2).save(path)
    assert contents(tmp_path) == {"a": newer}


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("text", ['{"format": "notes"}', "[1, 2]", "my notes"])
def test_a_folder_with_a_foreign_manifest_is_refused(tmp_path, text, wait):
    (tmp_path / NAME).write_text(text)
    with pytest.raises(FileExistsError, match=f"{FOREIGN}.*{NAME}"):
        filled(3).save(tmp_path, incremental=True, wait=wait)
    assert contents(tmp_path) == {NAME: text.encode()}


@pytest.mark.parametrize("part", ["folder", "buffer"])
def test_a_folder_of_a_newer_format_is_left_as_it_is(tmp_path, part):
    filled(3).save(tmp_path, incremental=True)
    listing = json.loads((tmp_path / NAME).read_text())
    del listing["checksum"]
    (listing if part == "folder" else listing["buffer"])["version"] = 9
    (tmp_path / NAME).write_text(json.dumps(listing | {"checksum": checksum_of(listing)}))
    (tmp_path / f"{'0' * 16}.relive-claim").touch()
    before = contents(tmp_path)
    with pytest.raises(relive.CheckpointError, match="version 9"):
        filled(2).save(tmp_path, incremental=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:7],
        lambda text: text[:-7],
        lambda text: bytes(len(text)),
        lambda text: text.replace(b"relive", b"Relive", 1),
        lambda text: text.replace(b"Uniform", b"uniform"),
    ],
)
def test_a_folder_with_a_damaged_manifest_is_replaced(tmp_path, steps, damage):
    (filled(steps) if steps else relive.Buffer(3)).save(tmp_path, incremental=True)
    (tmp_path / NAME).write_bytes(damage((tmp_path / NAME).read_bytes()))
    filled(2).save(tmp_path, incremental=True)
    assert len(relive.Buffer.load(tmp_path)) == 2
