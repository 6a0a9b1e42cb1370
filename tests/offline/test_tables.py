"""CSV, parquet and data frames, as people save them."""

import gzip
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from relive.cli import main
from relive.io import from_d4rl, read
from support.datasets import OBS, steps_of

CSV = """episode,step,obs_0,obs_1,action,reward,terminated
0,0,0.5,1,0,1,False
1,0,7.5,1,3,4,False
0,1,1.5,1,1,2,False
1,1,8.5,1,4,5,False
0,2,2.5,1,2,3,True
"""
STEPS = "0.5 0 1 1.5, 1.5 1 2 2.5, 2.5 2 3 2.5 T, 7.5 3 4 8.5 X"
HEADER, *LINES = CSV.splitlines(keepends=True)
GERMAN = CSV.replace(",", ";").replace(".", ",")


def from_text(folder, text, name="a.csv", **options):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read(folder / name, **options)[0]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        *(CSV.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        CSV.replace("\n", "\r\n"),
        "\ufeff" + CSV.rstrip(),
        CSV.upper(),
        CSV.replace("True", "1").replace("False", "0.0"),
        CSV.replace("obs_0,obs_1", "Obs[0],Obs[1]"),
        "\n" + HEADER + "  \n" + "".join(LINES[:2]) + ",,,,,,\n" + "".join(LINES[2:]) + ",,,,,,\n",
        HEADER + "".join(reversed(LINES)),
        "," + HEADER + "".join(f"{number},{line}" for number, line in enumerate(LINES)),
        CSV.replace("\n0,", "\nrun 9,").replace("\n1,", "\nrun 10,"),
        "My robot's log\n" + CSV,
        "My robot's log,,,,,,\nSeed:,3,,,,,\n,,,,,,\n" + CSV,
        '# By A, B, C, D, E, F, G, H and I\n\n"Two\nlines; of notes"\n'.replace("\n", "\r\n") + CSV,
        "\ufeffsep=;\r\n" + GERMAN,
        "sep=:\nA title\n" + CSV.replace(",", ":"),
        "Lauf 3, Montag\n\n" + GERMAN,
        GERMAN.replace(";", "\t"),
        GERMAN.replace(";", " ; "),
        re.sub(r"(\d)\.5", r'"\1,5000"', CSV),
    ],
)
def test_each_way_to_save_a_csv_gives_the_same_steps(text, tmp_path):
    buffer = from_text(tmp_path, text)
    assert (steps_of(buffer), buffer.schema.fields["obs"].shape) == (STEPS, (2,))


def test_spaces_belong_to_a_text_unless_they_follow_every_separator(tmp_path):
    text = "obs,action,terminated,truncated\n0,up,0,0\n1,down,1,0\n"
    assert from_text(tmp_path, text.replace(",", ", ")).column("action").tolist() == ["up", "down"]
    assert from_text(tmp_path, text.replace("up", " up")).column("action")[0] == " up"


def test_a_first_column_that_begins_as_a_zip_does(tmp_path):
    rows = ["PK," + HEADER, *(f"{number},{line}" for number, line in enumerate(LINES))]
    (tmp_path / "a.csv").write_text("".join(rows))
    assert steps_of(read(tmp_path / "a.csv", keys={"terminated": "terminated"})[0]) == STEPS


def test_a_named_column_is_found_in_any_case(tmp_path):
    text = CSV.replace("terminated", "done").upper()
    assert steps_of(from_text(tmp_path, text, keys={"terminated": "done"})) == STEPS


def test_a_compressed_csv_and_one_without_its_suffix(tmp_path):
    assert steps_of(from_text(tmp_path, gzip.compress(CSV.encode()), "a.csv.gz")) == STEPS
    assert steps_of(from_text(tmp_path, CSV, "a.txt", layout="table")) == STEPS


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("obs_0: row 0 is '0,5', .* decimal sign", GERMAN.replace("7,5", "7.5")),
        ("reward: row 3 is '5.000', .* decimal sign", GERMAN.replace("4;5;", "4;5.000;")),
        ("obs_0: row 0 is '0,5', .* decimal sign", re.sub(r"(\d)\.5", r'"\1,5"', CSV)),
        ("line 2 looks like the header.*The end", "A title\n" + CSV + "The end\n"),
        ("it isn't UTF-8", CSV.encode("utf-16")),
        ("reward: row 3 is empty", CSV.replace("4,5,", "4,,")),
        ("obs_0: row 1 isn't a number or a vector: '-'", CSV.replace("7.5", "-")),
        ("terminated: expected bools", CSV.replace("False", "no").replace("True", "yes")),
        (
            r"reward: row 0 isn't a number or a vector: '\(1\)'",
            CSV.replace("0,1,False", "0,(1),False"),
        ),
        ("step: 2 columns have this name", CSV.replace("reward", "step")),
        ("obs: its columns are numbered 0, 2", CSV.replace("obs_1", "obs_2")),
        ("step: row 1 repeats a step of its episode", CSV.replace("\n1,", "\n0,")),
        ("expected at least one row", HEADER),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_csv_that_could_be_misread_is_refused(cause, text, tmp_path):
    with pytest.raises(ValueError, match=rf"a\.csv: .*({cause})"):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    ("column", "cells", "swap", "expected"),
    [
        ("reward", ["1,250", "2,500"], False, [1.25, 2.5]),
        ("reward", ["1,250", "2,500"], True, [1250, 2500]),
        ("reward", ["0,5", "1.250,5"], False, [0.5, 1250.5]),
        ("action", ["007", "left"], False, ["007", "left"]),
    ],
)
def test_a_refusal_of_a_cell_gives_a_line_that_reads_it(column, cells, swap, expected, tmp_path):
    columns = {"obs": [0, 1], "action": 0, "reward": 0, "terminated": [0, 1], "truncated": 0}
    text = "A title\n\n" + pd.DataFrame(columns | {column: cells}).to_csv(sep=";", index=False)
    with pytest.raises(ValueError, match=f"{column}: row") as refusal:
        from_text(tmp_path, text)
    line = re.search(r"pandas\.read_csv\(.*?\)", str(refusal.value))[0]
    line = line.replace("',', thousands='.'", "'.', thousands=','") if swap else line
    buffer, _ = read(eval(line, {"pandas": pd, "path": tmp_path / "a.csv"}))
    assert buffer.column(column).tolist() == expected


@pytest.mark.parametrize(
    "texts", [["007", "7", "1e3"], ["42", "no idea", "[1, 2]"], ["true", "false", "1"]]
)
def test_a_column_whose_type_is_text_stays_text(texts, tmp_path):
    columns = {"obs": [0, 1, 2], "action": texts, "terminated": [0, 0, 1], "truncated": [0] * 3}
    table = pd.DataFrame(columns)
    table.to_parquet(tmp_path / "a.parquet")
    table.astype({"action": "category"}).to_parquet(tmp_path / "b.parquet")
    objects = columns | {"action": np.array(texts, object)}
    for source in (*tmp_path.iterdir(), table, pa.table(columns), columns, objects):
        assert read(source)[0].column("action").tolist() == texts


@pytest.mark.parametrize("column", ["reward", "terminated", "obs_0"])
def test_text_is_refused_where_numbers_are_needed(column, tmp_path):
    (tmp_path / "a.csv").write_text(CSV)
    with pytest.raises(ValueError, match=column):
        read(pd.read_csv(tmp_path / "a.csv", dtype={column: str}))


def frame():
    columns = {"episode": [0, 0, 0, 1, 1], "t": [0, 1, 2, 0, 1], "action": range(5)}
    columns |= {"obs": [np.float32([x + 0.5, 1]) for x in OBS], "reward": range(1, 6)}
    return pd.DataFrame(columns | {"terminated": np.arange(5) == 2})


def test_vectors_in_cells_in_every_container(tmp_path):
    frame().to_csv(tmp_path / "arrays.csv")
    frame().assign(obs=[cell.tolist() for cell in frame().obs]).to_csv(tmp_path / "lists.csv")
    frame().to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame().to_csv(tmp_path / "german.csv", sep=";", decimal=",")
    shuffled = frame().sample(frac=1, random_state=1)
    sources = [*tmp_path.iterdir(), frame(), shuffled, dict(shuffled), pa.table(frame())]
    indexed = frame().set_index(["episode", "t"])
    for source in (*sources, indexed, pd.read_csv(tmp_path / "arrays.csv")):
        buffer, _ = read(source)
        assert (steps_of(buffer), buffer.schema.fields["obs"].shape) == (STEPS, (2,))


def test_rows_go_by_position_after_a_sort_or_a_filter():
    columns = {
        "observations": OBS,
        "next_observations": OBS + 1,
        "actions": range(5),
        "rewards": OBS,
    }
    table = pd.DataFrame(columns | {"terminals": OBS == 8, "timeouts": OBS == 2})
    table = table.iloc[[3, 0, 4, 1, 2]].reset_index(drop=True).sort_values("observations")
    for source in (table.query("observations > 1"), dict(table.query("observations > 1"))):
        assert steps_of(from_d4rl(source)[0]) == "2 2 2 3 X, 7 3 7 8, 8 4 8 9 T"


def test_a_missing_step_cuts_its_episode():
    table = pd.DataFrame({"episode": 0, "step": [0, 1, 5, 6], "obs": [0, 1, 5, 6], "action": 0})
    assert steps_of(read(table)[0]) == "0 0 0 1 X, 5 0 0 6 X"


def test_envs_that_take_turns_in_a_log():
    columns = {
        "env": [0, 1] * 3,
        "obs": [0, 7, 1, 8, 2, 9],
        "action": 0,
        "terminated": [0] * 5 + [1],
    }
    buffer, _ = read(pd.DataFrame(columns | {"truncated": 0}))
    assert steps_of(buffer) == "0 0 0 1, 1 0 0 2 X, 7 0 0 8, 8 0 0 9, 9 0 0 9 T"


def test_text_and_vectors_of_varying_length(tmp_path):
    table = frame().assign(mission="go to 1 door", seen=[[1] * n for n in range(1, 6)])
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        buffer, _ = read(source, keys={"obs": ["mission", "seen"]}, ragged=["obs/seen"])
        next_obs = buffer.get(buffer.ids()).next_obs
        assert next_obs["seen"].lengths.tolist() == [2, 3, 3, 5]
        assert set(next_obs["mission"]) == {"go to 1 door"}


def test_the_command_line_takes_what_read_takes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(CSV.replace("terminated", "done").replace("obs_", "x"))
    assert main(["inspect", "a.csv", "--keys", "obs=x"]) == 2
    assert "done says that episodes ended, but not whether" in capsys.readouterr().err
    flags = ["--keys", "obs=x", "terminated=done", "--layout", "table"]
    assert main(["inspect", "a.csv", *flags]) == 0
    printed = capsys.readouterr().out
    assert "ends: done marks terminations; 1 episodes stop with no flag" in printed
    assert "1 terminated, 1 truncated, 0 with no flag" in printed
    assert main(["inspect", "a.csv", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["report"]["columns"]["obs"] == "x"
    assert main(["convert", "a.csv", "out", *flags]) == 0
    assert steps_of(read("out")[0]) == STEPS


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.asarray])
def test_cells_with_several_axes(form, tmp_path):
    boards = np.arange(-4, 8).reshape(2, 3, 2) / 2
    rows = {"obs": [str(form(board)) for board in boards], "action": 0, "terminated": True}
    pd.DataFrame(rows | {"truncated": False}).to_csv(path := tmp_path / "a.csv", index=False)
    assert read(path)[0].get([0, 1]).obs.tolist() == boards.tolist()
