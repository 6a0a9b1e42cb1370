"""ALOHA and ACT: an HDF5 file for each episode, with `action` and the group `observations`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relive._util.nests import Nest
from relive.io.columns import Column, Columns, merge, require_rows
from relive.io.layouts.episodes import FLAGS, Episodes, each_episode, ends_within
from relive.io.layouts.unused import refuse_unread_rewards
from relive.io.messages import within
from relive.io.options import Options
from relive.io.pictures import OpenCvJpegs
from relive.io.rows import Dataset, Rows

ROLES = ("obs", "action", "reward", *FLAGS, "ignore")
SUFFIXES = (".hdf5", ".h5")
JPEG_START = b"\xff\xd8\xff"


def is_aloha(tree: Mapping[str, Any]) -> bool:
    """Other layouts may have a `qpos` too, but they have rewards or flags beside it."""
    observed = tree.get("observations")
    if not isinstance(observed, Mapping) or "qpos" not in observed or "action" not in tree:
        return False
    columns = Columns(tree, Options.of(None, None, ()))
    return not any(columns.usual(role) for role in (*FLAGS, "start", "episode", "next_obs"))


def aloha(source: Episodes, options: Options) -> Dataset:
    options.refuse_keys("aloha", ROLES)

    def parts() -> Iterator[Rows]:
        for place, tree in each_episode(source, SUFFIXES):
            with within(place):
                rows = _rows(Columns(tree, options, understood=["compress_len"]), place)
            yield rows

    return Dataset("each file is an episode, which is truncated unless a flag terminates it", parts)


def _rows(columns: Columns, place: str) -> Rows:
    found = columns.require("obs", "action") | columns.find("reward")
    count = found["action"].count_rows()
    named = [*columns.options.keys, *columns.options.extras, *columns.candidates("ignore")]
    if "base_action" in columns.names and not {"action", "base_action"} & set(named):
        parts = [found["action"], columns.take("base_action")]  # as Mobile ALOHA's loader does
        require_rows(parts, count, "action")
        found["action"] = merge(parts, np.concatenate([part.values[:] for part in parts], -1))
    found["obs"] = _decoded(found["obs"])
    flags, ends = ends_within(columns, np.arange(count) == count - 1)
    extras = list(map(_decoded, columns.extras()))
    rows = Rows(columns, found | flags, extras, ends, place, keeps_last_rows=True, roles=ROLES)
    refuse_unread_rewards(rows, by_name_only=True)
    return rows


def _decoded(column: Column) -> Column:
    def of(name: str, node: Any) -> Nest:
        if isinstance(node, dict):
            return {key: of(f"{name}/{key}", node[key]) for key in node}
        is_bytes = len(node.shape) == 2 and node.shape[0] and node.dtype == np.uint8
        if is_bytes and ("images/" in name or node[:1].tobytes().startswith(JPEG_START)):
            return OpenCvJpegs(name, node)
        return node

    return replace(column, values=of(column.name, column.values))
