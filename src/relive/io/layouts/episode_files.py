"""A folder with an .npz for each episode: DrQ-v2, ExORL and Dreamer.

Each array has a row for each observation, with the action and the reward that led to it.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.columns import Columns, Found, require_rows
from relive.io.files import by_number, opened
from relive.io.layouts.episodes import Episodes, each_episode
from relive.io.messages import WAY_IN, within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows

ROLES = ("obs", "action", "reward", "ignore")
DREAMER_ENDS = "each file is an episode, and is_terminal, or else a discount of 0, terminates"
EXORL = "ExORL's own loader computes the rewards from physics, so these may be another task's"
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


def require_empty_first_row(tree: Mapping[str, Any]) -> None:
    """Refuses to guess that rows are Dreamer's, if the row of the reset has an action or reward."""
    for name in ("action", "reward"):
        has_rows = "stepid" not in tree and bool(getattr(tree.get(name), "shape", None))
        if has_rows and np.nan_to_num(tree[name][:1]).any():
            raise SchemaError(
                f"{name}: row 0 has a value, though in Dreamer's files it is the reset's row. If "
                "each row holds the action that was taken in it, pass layout='dreamer-unshifted'. "
                "If it holds the action that led to it, pass layout='dreamer'"
            )


def drq(source: Episodes, options: Options) -> Dataset:
    def episode(tree: Mapping[str, Any], place: str) -> Rows | None:
        columns = Columns(tree, options, {"continues": ["discount"]})
        found = columns.require("continues", "obs")
        rows = _as_stored(columns, found, found["continues"].per_row() == 0, place)
        return replace(rows, notes=[EXORL] if "physics" in tree else []).shifted()

    ends = "each file is an episode, and a discount of 0 marks terminations"
    return Dataset(ends, _each_file(source, options, episode))


def dreamer(source: Episodes, options: Options) -> Dataset:
    def episode(tree: Mapping[str, Any], place: str) -> Rows | None:
        return _dreamer_rows(options, tree, place).shifted()

    return Dataset(DREAMER_ENDS, _each_file(source, options, episode))


def dreamer_unshifted(source: Episodes, options: Options) -> Dataset:
    """Reads Dreamer's keys from a writer whose rows hold the action that was taken in them."""
    return Dataset(DREAMER_ENDS, _each_file(source, options, partial(_dreamer_rows, options)))


def _dreamer_rows(options: Options, tree: Mapping[str, Any], place: str) -> Rows:
    not_observed = (*NOT_OBSERVED, *options.extras)
    observed = [n for n in tree if n not in not_observed and not re.match("log[_/]", n)]
    names = {"start": ["is_first"], "terminated": ["is_terminal"], "continues": ["discount"]}
    understood = ("is_first", "is_last", "discount")
    columns = Columns(tree, options, {"obs": observed or ["image"], **names}, understood)
    found = columns.flags("start", "terminated")
    if "start" in found and (restarts := found["start"].values[1:]).any():
        raise SchemaError(
            f"is_first: row {restarts.argmax() + 1} begins a second episode. {WAY_IN}"
        )
    if "obs" in options.keys or len(observed) < 2:
        found |= columns.require("obs")
    else:
        found["obs"] = columns.take({name: name for name in observed})
    if "terminated" in found:
        return _as_stored(columns, found, found["terminated"].values, place)
    if discount := columns.find("continues"):
        return _as_stored(columns, found | discount, discount["continues"].per_row() == 0, place)
    return _as_stored(columns, found, None, place)


def _as_stored(columns: Columns, found: Found, terminated: Array | None, place: str) -> Rows:
    found = found | columns.require("action") | columns.find("reward")
    extras, count = columns.extras(), found["action"].count_rows()
    require_rows([*found.values(), *extras], count, "action")
    is_last = np.arange(count) == count - 1
    ends = Ends.at(is_last, np.zeros(count, bool) if terminated is None else terminated)
    return Rows(columns, found, extras, ends, place, roles=ROLES)


def _each_file(
    source: Episodes, options: Options, episode: Callable[[Mapping[str, Any], str], Rows | None]
) -> Callable[[], Iterator[Rows]]:
    options.refuse_keys("a file for each episode", ROLES)
    options.refuse_limit("each episode is a file of its own here")
    files = files_in(source) if isinstance(source, Path) else []
    if isinstance(source, Path) and not files:
        raise ValueError("this folder has no .npz file")

    def rows_of(tree: Mapping[str, Any], place: str) -> Iterator[Rows]:
        if "stepid" in tree:
            raise ValueError(
                "this is a chunk of DreamerV3's replay, which relive can't read. Its rows look "
                f"like DreamerV2's, but hold the action that was chosen next. {WAY_IN}"
            )
        if rows := episode(tree, place):
            yield rows

    def parts() -> Iterator[Rows]:
        for place, tree in () if isinstance(source, Path) else each_episode(source):
            with within(place):
                yield from rows_of(tree, place)
        for file in files:
            with within(file.name), opened(file) as tree:
                yield from rows_of(tree, file.name)

    return parts
