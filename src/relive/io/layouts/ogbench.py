"""OGBench's files, and the dicts that its loader returns. There `terminals` is no termination."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relive.io.columns import Columns, count_rows, per_row, require_rows
from relive.io.options import Options
from relive.io.steps import Dataset, Rows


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
