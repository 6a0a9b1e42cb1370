"""LeRobot's folders of parquet files, in versions 2 and 3."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.nests import Nest
from relive.errors import SchemaError, needs
from relive.io.columns import TASK, Columns, per_row
from relive.io.ends import by_limit, lengths_so_far, only_ended, timed_out
from relive.io.files import by_number, opened, within
from relive.io.lazy import Texts
from relive.io.options import Options
from relive.io.report import listed
from relive.io.steps import Dataset, Rows
from relive.io.tables import Table


def lerobot(folder: Path, options: Options) -> Dataset:
    options.refuse_keys("lerobot", ("obs", "action", "reward", "terminated", "done", "ignore"))
    with within("meta/info.json"):
        features = json.loads((folder / "meta/info.json").read_bytes()).get("features", {})
    cameras = [name for name, feature in features.items() if feature.get("dtype") == "video"]
    if not (files := sorted(folder.glob("data/**/[!.]*.parquet"), key=by_number)):
        raise ValueError("this LeRobot folder has no parquet file under data/")
    with within(files[0].name), opened(files[0]) as first:
        done = Columns(first, options).candidates("done", "next.done")
    if "terminated" in options.keys:
        ends = f"episode_index groups the rows, and {options.keys['terminated']} marks terminations"
    else:
        ends = (
            by_limit(done[0], options) if done else "episode_index groups the rows, and each is cut"
        )
    if "terminated" in options.keys or not done:
        options.refuse_limit("episode_index says where each episode ends")

    tasks = _tasks(folder / "meta")

    def parts() -> Iterator[Rows]:
        for file in files:
            with within(place := file.relative_to(folder).as_posix()), opened(file) as tree:
                yield _rows(Columns(_with_tasks(tree, tasks), options), cameras, place)

    return Dataset(
        "lerobot",
        ends,
        parts,
        [f"cameras in video files are left out: {listed(cameras)}"] * bool(cameras),
    )


def _tasks(meta: Path) -> dict[int, str]:
    """The instruction for each `task_index`. Version 3 has the texts as a frame's index."""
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
    obs, action = _features(columns, "obs", "observation"), _features(columns, "action", "action")
    if obs is None or action is None:
        missing = (
            "action" if action is None else f"observation outside the videos of {listed(cameras)}"
        )
        raise SchemaError(f"there is no {missing}: the columns are {listed(columns.names)}")
    episodes = per_row("episode_index", columns.pick("episode", "episode_index", required=True))
    is_last = np.append(episodes[1:] != episodes[:-1], True)
    if (frames := columns.pick("step", "frame_index")) is not None:  # some may have been removed
        is_last[:-1] |= np.diff(per_row("frame_index", frames)) != 1

    terminated = columns.flags("terminated") if "terminated" in columns.options.keys else None
    done = columns.flags("done", "next.done")
    if terminated is None:
        terminated = np.zeros_like(is_last) if done is None else done & is_last
        lengths = lengths_so_far(is_last)[terminated]
        if lengths.size and columns.options.limit is None and "next.success" in columns.names:
            raise SchemaError(
                f"{only_ended('next.done')}. Or, if a success is what terminates, pass "
                "keys={'terminated': 'next.success'}, which keeps one that comes at the limit"
            )
        terminated[terminated] = ~timed_out("next.done", lengths, columns.options)
    reward = columns.pick("reward", "next.reward")
    return Rows(
        columns,
        obs,
        action,
        reward,
        terminated,
        is_last,
        is_last & ~terminated,
        extras=columns.extras(),
        place=place,
    )


def _features(columns: Columns, role: str, stem: str) -> Nest:
    """One feature is an array, and several are a dict."""
    names = [name for name in columns.names if name.partition(".")[0] == stem]
    if role in columns.options.keys or len(names) < 2 or stem in names:
        return columns.pick(role, stem, *names)
    return columns.take_all(role, {name.removeprefix(f"{stem}."): name for name in names})
