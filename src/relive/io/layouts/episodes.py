"""Episodes that come one by one: in a list, from an iterator, or as the files of a folder."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import leaves
from relive.errors import SchemaError
from relive.io.columns import Columns, Found, require_rows
from relive.io.files import by_number, opened
from relive.io.layouts.flat import find_next_obs
from relive.io.layouts.unused import refuse_unread_rewards
from relive.io.markers import ignoring
from relive.io.messages import within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows
from relive.io.tables import of_frame
from relive.io.time_limits import lengths_so_far, timed_out

FLAGS = ("terminated", "truncated", "done")
ROLES = ("obs", "action", "reward", "next_obs", *FLAGS, "ignore")
SUFFIXES = (".npz", ".hdf5", ".h5", ".parquet", ".csv")
Episodes = Path | Mapping[str, Any] | Iterable[Any]


def each_episode(
    source: Episodes, suffixes: tuple[str, ...] = SUFFIXES
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each episode's name for messages, and its columns. A file or a dict is one episode."""
    if isinstance(source, Path):
        files = [source]
        if source.is_dir():
            files = [file for file in source.glob("[!.]*") if file.suffix in suffixes]
        if not files:
            raise ValueError(f"this folder has no file that ends in {' or '.join(suffixes)}")
        for file in sorted(files, key=by_number):
            with within(file.name), opened(file) as tree:
                yield file.name, tree
        return
    number = -1
    for number, episode in enumerate([source] if isinstance(source, Mapping) else source):
        yield f"episode {number}", _as_columns(episode, number)
    if number < 0:
        raise ValueError("expected at least one episode")


def _as_columns(episode: Any, number: int) -> Mapping[str, Any]:
    if hasattr(episode, "columns"):
        return of_frame(episode)
    if not isinstance(episode, Mapping):
        raise TypeError(
            f"episode {number}: expected a dict of arrays, got {type(episode).__name__}"
        )
    return episode


def episodes(source: Episodes, options: Options) -> Dataset:
    options.refuse_keys("episodes", ROLES)

    def parts() -> Iterator[Rows]:
        are_paid = set()
        for place, tree in each_episode(source):
            with within(place):
                rows = _rows(tree, options, place)
                are_paid.add("reward" in rows.found)
                if len(are_paid) > 1:
                    raise SchemaError(
                        "only some episodes have rewards. Give them to all, or pass "
                        "keys={'reward': None} to make each 0"
                    )
            yield rows

    return Dataset("each episode is truncated at its end, unless it terminated there", parts)


def _rows(tree: Mapping[str, Any], options: Options, place: str) -> Rows:
    columns = Columns(tree, options)
    if "is_first" in columns.names and "is_first" not in columns.candidates("ignore"):
        raise SchemaError(
            "is_first is a key of both Dreamer and RLDS, whose rows differ. If each row has the "
            "action that led to it, pass layout='dreamer'. If it has the action taken in it, as in "
            "RLDS, give only the T + 1 observations, the first T actions and rewards, and "
            "terminated=is_terminal[1:]"
        )
    found = columns.require("obs", "action") | columns.find("reward") | find_next_obs(columns)
    count = found["action"].count_rows()
    _require_one_episode(columns, count)
    first = next(leaves(found["obs"].values), None)
    has_final_obs = "next_obs" not in found and getattr(first, "shape", ())[:1] == (count + 1,)
    is_last = np.arange(count) == count - 1
    flags, ends = ends_within(_with_flags_in_rows(columns, is_last), is_last)
    rows = Rows(columns, found | flags, columns.extras(), ends, place, has_final_obs, roles=ROLES)
    refuse_unread_rewards(rows)
    return rows


def _require_one_episode(columns: Columns, count: int) -> None:
    for name in (*columns.candidates("episode"), *columns.candidates("env")):
        is_checked = name not in columns.options.extras and columns.is_per_row(name)
        if is_checked and len(set(np.ravel(columns.take(name).values[:]))) > 1:
            raise SchemaError(
                f"{name} changes within these {count:,} rows, so they aren't one episode. Split "
                f"them, or if it marks no episodes, pass {ignoring(name, columns)}"
            )
    for name in filter(columns.is_per_row, columns.candidates("step")):
        steps = columns.take(name).per_row()
        gaps = np.diff(steps.astype(np.int64)) if steps.dtype.kind in "iu" else np.ones(0)
        if (is_wrong := (gaps <= 0) | (gaps != gaps[:1])).any():
            raise SchemaError(
                f"{name}: row {is_wrong.argmax() + 1} doesn't follow the last. Sort the rows, "
                f"and split them at any gap. If it counts no steps, pass {ignoring(name, columns)}"
            )


def _with_flags_in_rows(columns: Columns, is_last: Array) -> Columns:
    """Moves a flag that is given once, for the whole episode, into its last row."""
    flags = {}
    for name in (name for role in FLAGS for name in columns.candidates(role)):
        if getattr(values := columns.take(name).values, "shape", None) == ():
            flags[name] = np.where(is_last, values[()], False)
    return Columns({**columns.tree, **flags}, columns.options) if flags else columns


def ends_within(columns: Columns, is_last: Array) -> tuple[Found, Ends]:
    """Reads the flags of rows whose episodes are known to end at `is_last`."""
    found, options = columns.flags(*FLAGS), columns.options
    require_rows(found.values(), len(is_last), "the actions")
    never = np.zeros_like(is_last)
    terminated, truncated, done = (found[r].values if r in found else never for r in FLAGS)
    for role, flag in (("truncated", truncated), ("done", done & ~terminated)):
        if (early := flag & ~is_last).any():
            name = found[role].name
            raise SchemaError(
                f"{name} is set in row {early.argmax()}, before its episode's last. Split the "
                f"episode there. If that is a success after which it goes on, pass "
                f"keys={{'terminated': {name!r}}}, and if it means nothing, "
                + ignoring(name, columns)
            )
    if found.keys() == {"done"}:
        terminated = done.copy()
        terminated[done] = ~timed_out(found["done"].name, lengths_so_far(is_last)[done], options)
    else:
        options.refuse_limit("this says where each episode ends")
        if "terminated" not in found:
            terminated = done & ~truncated
    return found, Ends(terminated, truncated | (is_last & ~terminated), is_last)
