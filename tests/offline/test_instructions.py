"""Robot datasets' instructions, wherever their writers put them, and columns under new names."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest

import relive
from relive.io import read
from support.datasets import ACTIONS, OBS, REWARDS, five_rows, hdf5, lerobot, steps_of

TASKS = ["öffne die Tür", "[pick] 1"]
ROBOT = {"observation.state": OBS, "action": ACTIONS, "task_index": [1, 1, 1, 0, 0]}
RENAMED = {"obs": {"state": "observation.state", "instruction": "task"}}


def version_2(meta):
    lines = (
        json.dumps({"task_index": n, "task": t}, ensure_ascii=False) for n, t in enumerate(TASKS)
    )
    (meta / "tasks.jsonl").write_text("\n".join(lines) + "\n", "utf-8")


def version_3(meta, name=None):
    frame = pd.DataFrame({"task_index": [0, 1]}, index=pd.Index(TASKS, name=name))
    frame.to_parquet(meta / "tasks.parquet")


@pytest.mark.parametrize("write", [version_2, version_3, lambda meta: version_3(meta, "task")])
def test_lerobot_s_tasks(tmp_path, write):
    write(lerobot(tmp_path / "a", ROBOT) / "meta")
    assert "not imported: 'task_index', 'task'" in read(tmp_path / "a")[1].notes
    steps = read(tmp_path / "a", keys=RENAMED, extras=["task"])[0].get([0, 1, 3])
    assert steps.next_obs["state"].tolist() == [1, 2, 8]
    for texts in (steps.obs["instruction"], steps.next_obs["instruction"], steps.task):
        assert list(texts) == [TASKS[1], TASKS[1], TASKS[0]]


def test_a_task_that_has_no_text(tmp_path):
    version_2(lerobot(tmp_path / "a", ROBOT | {"task_index": [7] * 5}) / "meta")
    assert len(read(tmp_path / "a")[0]) == 5
    with pytest.raises(relive.SchemaError, match="no text for task 7"):
        read(tmp_path / "a", keys=RENAMED)


def test_a_success_at_the_limit_is_pointed_to(tmp_path):
    flags = {"next.done": [0, 0, 1, 0, 1], "next.success": [0, 0, 1, 0, 0], "next.reward": REWARDS}
    folder = lerobot(tmp_path / "a", ROBOT | flags)
    with pytest.raises(relive.SchemaError, match=r"keys=\{'terminated': 'next.success'\}"):
        read(folder)
    assert "2 2 3 2 T" in steps_of(read(folder, keys={"terminated": "next.success"})[0])


def test_a_time_limit_does_not_drop_a_success_that_comes_at_it(tmp_path):
    flags = {"next.done": [0, 0, 1, 0, 1], "next.success": [0, 0, 1, 0, 1]}
    folder = lerobot(tmp_path / "a", ROBOT | flags)
    with pytest.raises(relive.SchemaError, match=r"keys=\{'ignore': 'next.success'\}"):
        read(folder, max_episode_steps=3)
    ignoring = read(folder, max_episode_steps=3, keys={"ignore": "next.success"})[0]
    assert "2 2 0 2 X" in steps_of(ignoring)
    assert "2 2 0 2 T" in steps_of(read(folder, max_episode_steps=9)[0])
    goes_on = lerobot(tmp_path / "b", ROBOT | flags | {"next.success": [0, 1, 1, 0, 0]})
    assert "2 2 0 2 X" in steps_of(read(goes_on, max_episode_steps=3)[0])


@pytest.mark.parametrize("successes", [{}, {"next.success": [0, 0, 1, 0, 0]}])
def test_a_refusal_names_lerobot_s_flag_as_the_file_does(tmp_path, successes):
    folder = lerobot(tmp_path / "a", ROBOT | {"done": [0, 0, 1, 0, 1]} | successes)
    with pytest.raises(relive.SchemaError, match=": done says that episodes ended"):
        read(folder)
    with pytest.raises(relive.SchemaError, match=": done: an episode has 3 steps"):
        read(folder, max_episode_steps=2)


def demos(folder):
    columns = {"obs/arm": OBS[:3], "next_obs/arm": OBS[:3] + 1, "actions": ACTIONS[:3]}
    columns |= {"dones": [0, 0, 1]}
    arrays = {f"data/demo_{n}/{name}": column for n in (0, 1) for name, column in columns.items()}
    return hdf5(folder / "a.hdf5", arrays | {"mask/train": [b"demo_0"]})


@pytest.mark.parametrize("writer", ["robocasa", "libero"])
def test_robomimic_s_attributes(tmp_path, writer):
    with h5py.File(path := demos(tmp_path), "r+") as file:
        if writer == "libero":
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": TASKS[0]})
        for number, task in enumerate(TASKS):
            meta = {"lang": task} if writer == "robocasa" else {}
            file[f"data/demo_{number}"].attrs["ep_meta"] = json.dumps(meta)
    notes = read(path)[1].notes
    assert "not imported: 'task'" in notes
    assert "all demos are read, whatever the lists in mask say: 'train'" in notes
    steps = read(path, keys={"obs": {"arm": "obs/arm", "task": "task"}})[0].get([2, 5])
    assert steps.next_obs["arm"].tolist() == [3, 3]
    assert list(steps.next_obs["task"]) == [TASKS[0], TASKS[writer == "robocasa"]]


@pytest.mark.parametrize("dtype", [h5py.string_dtype(), h5py.string_dtype("ascii"), "S30"])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_strings_in_hdf5(tmp_path, dtype, shape):
    with h5py.File(path := demos(tmp_path), "r+") as file:
        for number, task in enumerate(TASKS):
            for group in ("obs", "next_obs"):
                texts = np.full(shape, task.encode(), object).astype(dtype)
                file.create_dataset(f"data/demo_{number}/{group}/say", data=texts, dtype=dtype)
    buffer, report = read(path)
    assert (list(buffer.get([0, 5]).obs["say"]), report.episodes) == (TASKS, 2)


def test_bytes_that_are_no_text():
    with pytest.raises(ValueError, match=r"note: .* isn't text in UTF-8"):
        read(
            five_rows(terminals=[0, 0, 1, 0, 1], note=np.full(5, b"\xff")),
            extras=["note"],
            keys={"terminated": "terminals"},
        )


def test_robomimic_without_terminations(tmp_path):
    buffer, report = read(demos(tmp_path), keys={"terminated": None})
    assert buffer.get([2, 5]).truncated.all()
    assert (report.ends, report.episodes) == ("each group is truncated at its end", 2)


def test_new_names_reach_the_next_observation_too():
    columns = {"x": OBS, "next_x": OBS + 1, "actions": ACTIONS, "terminals": [0, 0, 1, 0, 0]}
    buffer, _ = read(columns | {"rewards": REWARDS}, keys={"obs": {"position": "x"}})
    assert buffer.get(4).next_obs["position"] == 9


@pytest.mark.parametrize(("capacity", "episodes"), [(5, 2), (4, 2), (2, 1), (1, 1)])
def test_the_report_counts_the_episodes_that_are_kept(capacity, episodes):
    columns = five_rows(next_observations=OBS + 1, terminals=[0, 0, 1, 0, 1])
    assert read(columns, capacity=capacity)[1].episodes == episodes
