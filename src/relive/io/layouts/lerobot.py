"""LeRobot's folders of parquet files, in versions 2 and 3."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError, needs
from relive.io.columns import TASK, Columns, Found
from relive.io.files import by_number, opened
from relive.io.layouts.lerobot_cameras import Cameras
from relive.io.layouts.unused import refuse_unread_rewards
from relive.io.lazy import Texts
from relive.io.messages import listed, within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows
from relive.io.tables import Table
from relive.io.time_limits import by_limit, lengths_so_far, only_ended, timed_out

NAMES = {
    "episode": ["episode_index"],
    "step": ["frame_index"],
    "reward": ["next.reward", "reward", "rewards"],
    "done": ["next.done", "done"],
    "terminated": ["next.terminated", "is_terminal", "terminated"],
}
ROLES = ("obs", "action", "reward", "terminated", "done", "continues", "episode", "ignore")
# What ports from other formats call the features, in place of `observation.*` and `action`.
PORTED = {"obs": r"state|(\w+_)?image(_\w+)?", "action": "actions"}


def lerobot(folder: Path, options: Options) -> Dataset:
    options.refuse_keys("lerobot", ROLES)
    with within("meta/info.json"):
        info = json.loads((folder / "meta/info.json").read_bytes())
    cameras = Cameras(folder, info, options)
    if not (files := sorted(folder.glob("data/**/[!.]*.parquet"), key=by_number)):
        raise ValueError("this LeRobot folder has no parquet file under data/")
    with within(files[0].name), opened(files[0]) as first:
        columns = Columns(first, options, NAMES)
        flags = columns.candidates("continues") or columns.candidates("terminated")
        done = [] if flags or "terminated" in options.keys else columns.candidates("done")
    if flags:
        ends = f"episode_index groups the rows, and {flags[0]} marks terminations"
    elif done:
        ends = by_limit(done[0], options)
    else:
        ends = "episode_index groups the rows, and each group is truncated"
    if not done:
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
    found = _features(columns, "obs", "observation", cameras) | _features(
        columns, "action", "action"
    )
    if "obs" not in found or "action" not in found:
        role = "obs" if "action" in found else "action"
        raise SchemaError(
            f"there is no {role}: the columns are {listed(columns.names)}. Name its column, as "
            f"in keys={{{role!r}: ...}}"
        )
    found |= columns.require("episode") | columns.find("step", "reward") | columns.flags("done")
    episodes = found["episode"].per_row()
    is_last = np.append(episodes[1:] != episodes[:-1], True)
    if "step" in found:  # frames may have been removed from an episode
        is_last[:-1] |= np.diff(found["step"].per_row()) != 1

    terminated, is_past_end = np.zeros_like(is_last), np.zeros_like(is_last)
    found |= columns.find("continues") or columns.flags("terminated")
    if "continues" in found:
        terminated = found["continues"].per_row() == 0
    elif "terminated" in found:
        terminated = found["terminated"].values
    elif "done" in found and "terminated" not in options.keys:
        done = found["done"]
        is_past_end = _follow_a_flag(done.values, is_last)
        ended = done.values & ~is_past_end
        if ended.any() and options.limit is None and "next.success" in columns.names:
            raise SchemaError(
                f"{only_ended(done.name)}. Or, if a success is what terminates, pass "
                "keys={'terminated': 'next.success'}, which keeps one that comes at the limit"
            )
        terminated[ended] = ~timed_out(done.name, lengths_so_far(is_last)[ended], options)
        _refuse_late_successes(columns, ended & ~terminated, is_last | ended | is_past_end)
    ends = Ends.at(is_last | is_past_end, terminated)
    rows = Rows(columns, found, columns.extras(), ends, place, keeps_last_rows=True, roles=ROLES)
    refuse_unread_rewards(rows, by_name_only=True)
    return replace(rows, ends_with_obs=is_past_end)


def _follow_a_flag(flags: Array, is_last: Array) -> Array:
    """Finds the rows that come after the first flag of their episode."""
    earlier = np.cumsum(flags) - flags
    first_rows = np.arange(len(flags)) - lengths_so_far(is_last) + 1
    return np.asarray(earlier > earlier[first_rows])


def _refuse_late_successes(columns: Columns, is_timeout: Array, is_last: Array) -> None:
    """Refuses to drop a success in the last allowed step, if every success ends its episode."""
    if "next.success" not in columns.names or "next.success" in columns.candidates("ignore"):
        return
    is_success = columns.take("next.success").per_row() != 0
    if is_success[is_timeout].any() and not is_success[~is_last].any():
        raise SchemaError(
            "next.success is set in the last step that max_episode_steps allows, which would be "
            "stored as a timeout. If a success terminates, pass "
            "keys={'terminated': 'next.success'} and no max_episode_steps. If not, pass "
            "keys={'ignore': 'next.success'}"
        )


def _features(columns: Columns, role: str, stem: str, cameras: Sequence[str] = ()) -> Found:
    """Finds the features `stem.*`. One feature gives an array, and several give a dict."""
    stored = [name for name in columns.names if name not in cameras]
    names = [name for name in stored if name.partition(".")[0] == stem]
    names = names or [name for name in stored if re.fullmatch(PORTED[role], name)]
    names = list(dict.fromkeys([*([stem] if stem in names else names), *cameras]))
    names = [name for name in names if name not in columns.candidates("ignore")]
    if role in columns.options.keys or len(names) < 2:
        return Columns(columns.tree, columns.options, {role: [stem, *names]}).find(role)
    return {role: columns.take({name.removeprefix(f"{stem}."): name for name in names})}
