"""OGBench's files, and the dicts that its loader returns. There `terminals` is no termination."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relive.errors import SchemaError
from relive.io.columns import Columns, require_rows
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows

NAMES = {"truncated": ["terminals"], "valid": ["valids"], "continues": ["masks"]}
ROLES = ("obs", "action", "reward", "next_obs", "continues", "ignore")


def is_ogbench(tree: Mapping[str, Any], options: Options) -> bool:
    """Tells whether data has one of OGBench's forms, unless `keys` says what marks its ends."""
    roles = options.keys.keys() & {"truncated", "done", "start", "success", "env", "episode"}
    explained = roles or options.keys.get("terminated")
    if "terminals" not in tree or explained:
        return False
    columns = Columns(tree, options, NAMES)
    valids = list(filter(columns.is_per_row, columns.candidates("valid")))
    masks = list(filter(columns.is_per_row, columns.candidates("continues")))
    if valids and not np.all(columns.take(valids[0]).values[:]):
        return True
    if masks and columns.usual("next_obs"):
        return True
    if columns.candidates("reward"):
        return False
    known = {"observations", "actions", "terminals", "next_observations", *valids, *masks}
    if unknown := next(filter(columns.is_per_row, sorted(set(map(str, tree)) - known)), None):
        raise SchemaError(
            f"with terminals and no rewards, this looks like OGBench's data, but {unknown} may be "
            f"the rewards. Pass keys={{'reward': {unknown!r}}}, or layout='ogbench'"
        )
    return True


def ogbench(tree: Mapping[str, Any], options: Options) -> Dataset:
    if options.keys.get("terminated", "") is None:  # here `masks` has the terminations
        keys = {role: name for role, name in options.keys.items() if role != "terminated"}
        options = replace(options, keys=keys | {"continues": None})
    options.refuse_keys("ogbench", ROLES)
    options.refuse_limit("OGBench's terminals say where each trajectory ends")
    columns = Columns(tree, options, NAMES)
    found = columns.require("obs", "action", "truncated") | columns.find("reward", "next_obs")
    flags = columns.flags("truncated", "valid") | columns.find("continues")
    require_rows(flags.values(), found["action"].count_rows(), "actions")
    found |= flags

    terminals = found["truncated"].values
    never = np.zeros_like(terminals)
    terminated = found["continues"].per_row() == 0 if "continues" in found else never
    # The compact form, which has `valids`, sets `terminals` in each trajectory's last two rows.
    is_last = ~found["valid"].values if "valid" in found else terminals
    ends_with_obs = "valid" in found or not ("next_obs" in found or "reward" in found)
    ends = Ends(terminated, never if ends_with_obs else terminals, is_last, not is_last[-1])
    rows = Rows(columns, found, columns.extras(), ends, ends_with_obs=ends_with_obs, roles=ROLES)
    rule = "masks is 0 at terminations" if "continues" in found else "none terminates"
    return Dataset(f"terminals truncates trajectories, and {rule}", lambda: [rows])
