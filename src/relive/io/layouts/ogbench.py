"""OGBench's files, and the dicts that its loader returns. There `terminals` is no termination."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relive.errors import SchemaError
from relive.io.columns import Columns, count_rows, per_row, require_rows
from relive.io.options import Options
from relive.io.steps import Dataset, Rows


def is_ogbench(columns: Columns) -> bool:
    """Whether it has one of that library's forms, and the caller hasn't explained the ends."""
    explained = columns.options.keys.keys() & {
        "terminated",
        "truncated",
        "done",
        "start",
        "episode",
    }
    if "terminals" not in columns.tree or explained or columns.usual("truncated"):
        return False
    valids, masks = (
        list(filter(columns.is_per_row, columns.candidates(role, name)))
        for role, name in (("step", "valids"), ("continues", "masks"))
    )
    if (valids and not np.all(columns.peek(valids[0])[:])) or (masks and columns.usual("next_obs")):
        return True
    if columns.candidates("reward"):
        return False
    known = {"observations", "actions", "terminals", "next_observations", *valids, *masks}
    for name in filter(columns.is_per_row, sorted(set(map(str, columns.names)) - known)):
        raise SchemaError(
            f"with terminals and no rewards, this looks like OGBench's data, but {name} may be the "
            f"rewards. Pass keys={{'reward': {name!r}}}, or layout='ogbench'"
        )
    return True


def ogbench(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("ogbench", ("obs", "action", "reward", "next_obs", "continues", "ignore"))
    options.refuse_limit("OGBench's terminals say where each trajectory ends")
    columns = Columns(tree, options)
    obs, action = columns.pick("obs", required=True), columns.pick("action", required=True)
    columns.pick("truncated", "terminals", required=True)
    stops, valid = columns.flags("truncated", "terminals"), columns.flags("step", "valids")
    assert stops is not None
    reward, next_obs, masks = (
        columns.pick("reward"),
        columns.pick("next_obs"),
        columns.pick("continues", "masks"),
    )
    require_rows(
        {"terminals": stops, "valids": valid, "masks": masks},
        count_rows("actions", action),
        "actions",
    )
    terminated = np.zeros_like(stops) if masks is None else per_row("masks", masks) == 0

    is_last = stops.copy() if valid is None else ~valid  # the compact form flags the last two rows
    ends_with_obs = valid is not None or (next_obs is None and reward is None)
    truncated = np.zeros_like(stops) if ends_with_obs else stops
    rows = Rows(
        columns,
        obs,
        action,
        reward,
        terminated,
        is_last,
        truncated,
        next_obs,
        columns.extras(),
        ends_with_obs,
    )
    ends = "terminals cuts trajectories, and " + (
        "none terminates" if masks is None else "masks is 0 at terminations"
    )
    return Dataset("ogbench", ends, lambda: [rows])
