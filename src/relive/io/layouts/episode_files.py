"""A folder with an .npz for each episode: DrQ-v2, ExORL and Dreamer.

Each array has a row for each observation, with the action and the reward that led to it.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.nests import Nest
from relive.errors import SchemaError
from relive.io.columns import Columns, count_rows, per_row, require_rows
from relive.io.files import by_number, opened, within
from relive.io.lazy import window
from relive.io.options import Options
from relive.io.steps import Dataset, Rows

NOT_OBSERVED = ("action", "reward", "discount", "is_first", "is_last", "is_terminal", "logprob")


def files_in(source: Path) -> list[Path]:
    """DrQ-v2's go by the index in their names, since several may share a second."""

    def place(file: Path) -> list[Any]:
        indexed = re.fullmatch(r"[0-9T]+_(\d+)_\d+", file.stem)
        return by_number(indexed[1] if indexed else file.name)

    if source.is_file():
        return [source]
    found = [*source.glob("[!.]*.npz")] or [*source.glob("buffer/[!.]*.npz")]
    return sorted(found, key=place)


def drq(source: Path, options: Options) -> Dataset:
    def episode(columns: Columns) -> tuple[Nest, bool]:
        discounts = columns.pick("continues", "discount", required=True)
        return columns.pick("obs", required=True), per_row("discount", discounts)[-1] == 0

    ends = "each file is an episode, which terminated if its last discount is 0"
    return Dataset("drq", ends, _each(source, options, episode))


def dreamer(source: Path, options: Options) -> Dataset:
    def episode(columns: Columns) -> tuple[Nest, bool]:
        columns.used.update(("is_first", "is_last", "discount"))
        if (first := columns.flags("start", "is_first")) is not None and first[1:].any():
            raise SchemaError(f"is_first: row {first[1:].argmax() + 1} begins a second episode")
        flags = columns.flags("terminated", "is_terminal")
        names = [n for n in columns.names if n not in NOT_OBSERVED and not re.match("log[_/]", n)]
        names = [name for name in names if name not in options.extras]
        if "obs" in options.keys or len(names) < 2:
            obs = columns.pick("obs", *names, required=True)
        else:
            obs = columns.take_all("obs", {name: name for name in names})
        return obs, flags is not None and flags[-1]

    ends = "each file is an episode, which terminated if its last is_terminal is set"
    return Dataset("dreamer", ends, _each(source, options, episode))


def _each(
    source: Path, options: Options, episode: Callable[[Columns], tuple[Nest, bool]]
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
                obs, is_terminal = episode(columns := Columns(tree, options))
                action, reward = columns.pick("action", required=True), columns.pick("reward")
                extras, count = columns.extras(), count_rows("action", action)
                require_rows(
                    {columns.roles["obs"]: obs, "reward": reward} | extras, count, "action"
                )
                if count == 1:
                    continue
                is_last = np.arange(count - 1) == count - 2
                action, extras = window((action, extras), 1)
                reward = reward if reward is None else window(reward, 1)
                flags = is_last & is_terminal, is_last, is_last & (not is_terminal)
                yield Rows(
                    columns,
                    window(obs, 0, -1),
                    action,
                    reward,
                    *flags,
                    window(obs, 1),
                    extras,
                    place=file.name,
                    first_row=1,
                )

    return parts
