import copy
import io
import json

import numpy as np
import pytest

import relive
from relive._checkpoint.saving import write_to
from relive.cli import main
from support.helpers import use_small_pieces, varied_buffer, varying_buffer
from support.paths import DATA
from support.systems import shared

GOLDEN = DATA / "version-2-ragged.relive"


def version_of(buffer):
    write_to(buffer._core, file := io.BytesIO())
    return json.loads(np.load(io.BytesIO(file.getvalue()))["manifest.json"])["version"]


def test_the_first_file_with_ragged_fields_opens():
    loaded, twin = relive.Buffer.load(GOLDEN), varying_buffer()
    assert loaded.schema == twin.schema
    assert loaded.sample_sequences(30, 3, align="arrival") == twin.sample_sequences(
        30, 3, align="arrival"
    )
    assert loaded.get(18).next_obs["mission"].tolist() == ["go to \0éé"]


def test_every_file_has_the_newest_version_and_an_empty_one_keeps_its_ragged_leaves():
    empty = relive.Buffer(9, ragged="obs")
    assert list(map(version_of, (varied_buffer(), varying_buffer(), empty))) == [3, 3, 3]
    loaded = copy.copy(empty)
    loaded.add([1], 0, 0, [1, 2], False, False)
    assert loaded.get(0).next_obs.lengths.tolist() == [2]


@pytest.mark.parametrize("options", [{}, {"capacity": 5}, shared({"shared": True})])
def test_items_cross_the_borders_of_chunks(options, tmp_path, monkeypatch):
    use_small_pieces(monkeypatch, 96)
    (buffer := varying_buffer()).save(tmp_path / "file")
    loaded = relive.Buffer.load(tmp_path / "file", **options)
    ids = buffer.ids()[-loaded.capacity :]
    assert loaded.get(ids, n_step=3, gamma=1) == buffer.get(ids, n_step=3, gamma=1)


def test_a_load_cannot_make_a_field_ragged():
    with pytest.raises(relive.SchemaError, match="ragged: the checkpoint has Schema"):
        relive.Buffer.load(DATA / "version-1.relive", ragged=["state"])


def test_inspect_prints_stored_text_as_text(capsys):
    assert main(["inspect", str(GOLDEN)]) == 0
    printed = capsys.readouterr().out
    assert "float32[*, 2]" in printed
    assert r"text  '\x1b[2J'  ''" in printed
    assert all(line.isprintable() for line in printed.split("\n"))
    main(["inspect", str(GOLDEN), "--json"])
    assert json.loads(capsys.readouterr().out)["schema"]["note"]["examples"] == ["\x1b[2J", ""]
