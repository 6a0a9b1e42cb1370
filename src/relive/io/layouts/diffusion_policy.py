"""The zarr stores of Diffusion Policy and UMI: the arrays in `data`, and `meta/episode_ends`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.columns import Column, Columns
from relive.io.layouts.episodes import FLAGS, ends_within
from relive.io.layouts.unused import refuse_unread_rewards
from relive.io.messages import listed
from relive.io.options import Options
from relive.io.rows import Dataset, Rows
from relive.io.tables import Table
from relive.io.zarr_arrays import ENDS, zarr_arrays

ROLES = ("action", "reward", "next_obs", *FLAGS, "ignore")
Arrays = Mapping[str, Callable[[], Any]]  # by path, a function that opens the array


def has_episode_ends(tree: Mapping[str, Any]) -> bool:
    meta = tree.get("meta")
    return ENDS in tree or (isinstance(meta, Mapping) and "episode_ends" in meta)


def diffusion_policy(source: Path | Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("zarr", ("obs", *ROLES))

    def parts() -> Iterator[Rows]:
        if isinstance(source, Path):
            with zarr_arrays(source) as arrays:
                yield _rows(arrays, options)
        else:
            yield _rows(dict(_flat(source)), options)

    return Dataset("at episode_ends, as truncations unless a flag terminates them", parts)


def _flat(tree: Any, prefix: str = "") -> Iterator[tuple[str, Callable[[], Any]]]:
    for name in tree:
        if isinstance(node := tree[name], Mapping):
            yield from _flat(node, f"{prefix}{name}/")
        elif hasattr(node, "shape") or isinstance(node, list):
            yield f"{prefix}{name}", partial(tree.__getitem__, name)


def _rows(arrays: Arrays, options: Options) -> Rows:
    if ENDS not in arrays:
        raise SchemaError(
            f"{ENDS}: missing from the data, which has {listed(arrays)}. Load it with zarr, and "
            "pass a list of episodes, each a dict of arrays"
        )
    names = [path.removeprefix("data/") for path in arrays if path.startswith("data/")]
    columns = Columns(Table(names, lambda at: arrays[f"data/{names[at]}"]()), options)
    if not columns.candidates("action"):
        raise SchemaError(
            f"action: missing from the data, which has {listed(names)}. Name the arrays that make "
            "it up, as in keys={'action': [...]}, and those of the observation in the same way"
        )
    found = columns.find("action", "reward", "next_obs")
    if "obs" in options.keys:
        found |= columns.require("obs")
    else:
        taken = {n for role in ROLES for n in (*columns.candidates(role), *columns.usual(role))}
        taken |= {*options.extras, *(n for n in names if n == "r" or "reward" in n.lower())}
        observed = {n: n for n in names if not {n, n.partition("/")[0]} & taken}
        if not observed:
            raise SchemaError(f"there is no observation: the data has only {listed(names)}")
        found["obs"] = columns.take(observed if len(observed) > 1 else next(iter(observed)))
    is_last = _last_rows(Column(ENDS, np.asarray(arrays[ENDS]()[:])), found["action"].count_rows())
    flags, ends = ends_within(columns, is_last)
    rows = Rows(columns, found | flags, columns.extras(), ends, keeps_last_rows=True, roles=ROLES)
    refuse_unread_rewards(rows, by_name_only=True)
    return rows


def _last_rows(column: Column, count: int) -> Array:
    ends = column.per_row()
    if ends.dtype.kind not in "iu" or (np.diff(ends.astype(np.int64), prepend=0) < 0).any():
        raise SchemaError(f"{ENDS}: expected rising numbers of rows, got {listed(ends.tolist())}")
    if (last := ends.max(initial=0)) != count:
        raise SchemaError(f"{ENDS}: the episodes have {last:,} rows, and the actions {count:,}")
    is_last = np.zeros(count, bool)
    is_last[ends[ends > 0] - 1] = True
    return is_last
