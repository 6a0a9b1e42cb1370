"""LeRobot's folders of parquet files, in versions 2 and 3."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError, needs
from relive.io.columns import TASK, Columns, Found
from relive.io.files import by_number, opened
from relive.io.layouts.lerobot_cameras import Cameras
from relive.io.lazy import Texts
from relive.io.messages import listed, within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows
from relive.io.tables import Table
from relive.io.time_limits import by_limit, lengths_so_far, only_ended, timed_out

NAMES = {
    "episode": ["episode_index"],
    "step": ["frame_index"],
    "reward": ["next.reward"],
    "done": ["next.done"],
}


def lerobot(folder: Path, options: Options) -> Dataset:
    options.refuse_keys("lerobot", ("obs", "action", "reward", "terminated", "done", "ignore"))
    with within("meta/info.json"):
        info = json.loads((folder / "meta/info.json").read_bytes())
    cameras = Cameras(folder, info, options)
    if not (files := sorted(folder.glob("data/**/[!.]*.parquet"), key=by_number)):
        raise ValueError("this LeRobot folder has no parquet file under data/")
    with within(files[0].name), opened(files[0]) as first:
        done = Columns(first, options, NAMES).candidates("done")
    if "terminated" in options.keys:
        ends = f"episode_index groups the rows, and {options.keys['terminated']} marks terminations"
    elif done:
        ends = by_limit(done[0], options)
    else:
        ends = "episode_index groups the rows, and each group is truncated"
    if "terminated" in options.keys or not done:
        options.refuse_limit("episode_index says where each episode ends")
    tasks = _tasks(folder / "meta")

    def parts() -> Iterator[Rows]:
        with closing(cameras):
            for file in files:
                with within(place := file.relative_to(folder).as_posix()), opened(file) as tree:
                    table = cameras.added_to(_with_tasks(tree, tasks))
                    yield _rows(Columns(table, options, NAMES), cameras.names, place)

    return Dataset(ends, parts, cameras.notes)


def _tasks(meta: Path) -> dict[int, str]:
    """Reads the instruction for each `task_index`. Version 3 has the texts as a frame's index."""
    if (path := meta / "tasks.parquet").exists():
        with needs("pyarrow", "tables"):
            from pyarrow import parquet
        with within("meta/tasks.parquet"):
            rows = parquet.read_table(path).to_pylist()
    elif (path := meta / "tasks.jsonl").exists():
        with within("meta/tasks.jsonl"):
            rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    else:
        return {}
    return {row.get("task_index"): row.get(TASK, row.get("__index_level_0__")) for row in rows}


def _with_tasks(tree: Mapping[str, Any], tasks: dict[int, str]) -> Mapping[str, Any]:
    """Adds a column of instructions to a file's table."""
    if not tasks or TASK in tree or "task_index" not in tree:
        return tree

    def text_of(index: int) -> str:
        if not isinstance(text := tasks.get(index), str):
            raise SchemaError(f"task_index: meta/ has no text for task {index}")
        return text

    names = [*tree, TASK]
    return Table(
        names, lambda at: tree[names[at]] if at < len(tree) else Texts(tree["task_index"], text_of)
    )


def _rows(columns: Columns, cameras: list[str], place: str) -> Rows:
    options = columns.options
    found = _features(columns, "obs", "observation") | _features(columns, "action", "action")
    if "obs" not in found or "action" not in found:
        no_obs = f"observation outside the videos of {listed(cameras)}"
        missing = no_obs if "action" in found else "action"
        raise SchemaError(f"there is no {missing}: the columns are {listed(columns.names)}")
    found |= columns.require("episode") | columns.find("step", "reward") | columns.flags("done")
    episodes = found["episode"].per_row()
    is_last = np.append(episodes[1:] != episodes[:-1], True)
    if "step" in found:  # frames may have been removed from an episode
        is_last[:-1] |= np.diff(found["step"].per_row()) != 1

    terminated = np.zeros_like(is_last)
    if options.keys.get("terminated"):
        found |= columns.flags("terminated")
        terminated = found["terminated"].values
    elif "done" in found:
        ended = found["done"].values & is_last
        if ended.any() and options.limit is None and "next.success" in columns.names:
            raise SchemaError(
                f"{only_ended('next.done')}. Or, if a success is what terminates, pass "
                "keys={'terminated': 'next.success'}, which keeps one that comes at the limit"
            )
        terminated[ended] = ~timed_out("next.done", lengths_so_far(is_last)[ended], options)
        _refuse_late_successes(columns, ended & ~terminated, is_last)
    ends = Ends.at(is_last, terminated)
    return Rows(columns, found, columns.extras(), ends, place, keeps_last_rows=True)


def _refuse_late_successes(columns: Columns, is_timeout: Array, is_last: Array) -> None:
    """Refuses to drop a success in the last allowed step, if every success ends its episode."""
    if "next.success" not in columns.names or "next.success" in columns.candidates("ignore"):
        return
    is_success = columns.take("next.success").per_row() != 0
    if is_success[is_timeout].any() and not is_success[~is_last].any():
        raise SchemaError(
            "next.success is set in the last step that max_episode_steps allows, which would be "
            "dropped as a timeout. If a success terminates, pass "
            "keys={'terminated': 'next.success'} and no max_episode_steps. If not, pass "
            "keys={'ignore': 'next.success'}"
        )


def _features(columns: Columns, role: str, stem: str) -> Found:
    """Finds the features `stem.*`. One feature gives an array, and several give a dict."""
    names = [name for name in columns.names if name.partition(".")[0] == stem]
    if role in columns.options.keys or len(names) < 2 or stem in names:
        return Columns(columns.tree, columns.options, {role: [stem, *names]}).find(role)
    return {role: columns.take({name.removeprefix(f"{stem}."): name for name in names})}
