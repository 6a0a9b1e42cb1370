"""A folder with an .npz for each episode: DrQ-v2, ExORL and Dreamer.

Each array has a row for each observation, with the action and the reward that led to it.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from relive.errors import SchemaError
from relive.io.columns import Columns, Found, require_rows
from relive.io.files import by_number, opened
from relive.io.messages import within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows

# A file's columns, its observation and flags, and whether its episode terminated.
Episode = tuple[Columns, Found, bool]
NOT_OBSERVED = ("action", "reward", "discount", "is_first", "is_last", "is_terminal", "logprob")


def files_in(source: Path) -> list[Path]:
    """Lists the episodes' files in order."""

    def rank(file: Path) -> list[Any]:
        # DrQ-v2's names are `time_index_length`, and several files may share a second.
        indexed = re.fullmatch(r"[0-9T]+_(\d+)_\d+", file.stem)
        return by_number(indexed[1] if indexed else file.name)

    if source.is_file():
        return [source]
    found = [*source.glob("[!.]*.npz")] or [*source.glob("buffer/[!.]*.npz")]
    return sorted(found, key=rank)


def drq(source: Path, options: Options) -> Dataset:
    def episode(tree: Mapping[str, Any]) -> Episode:
        columns = Columns(tree, options, {"continues": ["discount"]})
        found = columns.require("continues", "obs")
        return columns, found, found["continues"].per_row()[-1] == 0

    ends = "each file is an episode, which terminated if its last discount is 0"
    return Dataset(ends, _each_file(source, options, episode))


def dreamer(source: Path, options: Options) -> Dataset:
    def episode(tree: Mapping[str, Any]) -> Episode:
        not_observed = (*NOT_OBSERVED, *options.extras)
        observed = [n for n in tree if n not in not_observed and not re.match("log[_/]", n)]
        names = {"obs": observed, "start": ["is_first"], "terminated": ["is_terminal"]}
        columns = Columns(tree, options, names, understood=("is_first", "is_last", "discount"))
        found = columns.flags("start", "terminated")
        if "start" in found and (restarts := found["start"].values[1:]).any():
            raise SchemaError(f"is_first: row {restarts.argmax() + 1} begins a second episode")
        if "obs" in options.keys or len(observed) < 2:
            found |= columns.require("obs")
        else:
            found["obs"] = columns.take({name: name for name in observed})
        return columns, found, "terminated" in found and found["terminated"].values[-1]

    ends = "each file is an episode, which terminated if its last is_terminal is set"
    return Dataset(ends, _each_file(source, options, episode))


def _each_file(
    source: Path, options: Options, episode: Callable[[Mapping[str, Any]], Episode]
) -> Callable[[], Iterator[Rows]]:
    options.refuse_keys("a file for each episode", ("obs", "action", "reward", "ignore"))
    options.refuse_limit("each episode is a file of its own here")
    if not (files := files_in(source)):
        raise ValueError("this folder has no .npz file")

    def parts() -> Iterator[Rows]:
        for file in files:
            with within(file.name), opened(file) as tree:
                if "stepid" in tree:
                    raise ValueError(
                        "this is a chunk of DreamerV3's replay, which relive can't read. Its rows "
                        "look like DreamerV2's, but hold the action that was chosen next"
                    )
                columns, found, has_terminated = episode(tree)
                # Row 0 has the first observation, to which no action or reward led.
                late = columns.require("action") | columns.find("reward")
                extras, count = columns.extras(), late["action"].count_rows()
                require_rows([found["obs"], *late.values(), *extras], count, "action")
                if count == 1:  # the episode has its first observation, and no step
                    continue
                found |= {role: column.without_first_row() for role, column in late.items()}
                extras = [column.without_first_row() for column in extras]
                ends = Ends.of_episode(count - 1, has_terminated)
                yield Rows(columns, found, extras, ends, file.name, has_final_obs=True)

    return parts
