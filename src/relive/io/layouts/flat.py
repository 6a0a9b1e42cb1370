"""A row for each step, with the episodes end to end: D4RL, stable-baselines and plain tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relive._util.nests import leaves
from relive.errors import SchemaError
from relive.io.columns import NAMES, Column, Columns, Found, require_rows
from relive.io.layouts.flags import decide_ends, find_flags
from relive.io.layouts.order import find_order
from relive.io.layouts.unused import refuse_unread_groups, refuse_unread_rewards
from relive.io.options import ROLES, Options
from relive.io.rows import Dataset, Rows


def d4rl(tree: Mapping[str, Any], options: Options) -> Dataset:
    order = find_order(Columns(tree, options))
    columns = Columns(tree, options, order=order.rows)
    observed = columns.require("obs") | find_next_obs(columns)
    found = order.found | observed | columns.require("action") | columns.find("reward")
    counted = found.get("reward", found["action"])
    count = counted.count_rows()
    if "next_obs" not in found:
        _refuse_final_obs(found["obs"], count)
    require_rows(observed.values(), count, counted.name)

    found |= find_flags(columns, count)
    ends, reasons = decide_ends(found, count, order, options)
    rows = Rows(columns, found, columns.extras(), ends, roles=ROLES)
    refuse_unread_groups(rows)
    refuse_unread_rewards(rows)
    return Dataset("; ".join(reasons) or "nothing marks them", lambda: [rows])


def stable_baselines(tree: Mapping[str, Any], options: Options) -> Dataset:
    dataset = d4rl(tree, options)
    (rows,) = dataset.parts()
    if any(leaf.dtype.kind in "US" for leaf in leaves(rows.found["obs"].values)):
        raise SchemaError(
            "obs: these are the names of picture files. Load those, and pass a dict of arrays"
        )
    rows = replace(rows, found=with_scalars(rows.found, "obs", "action", "next_obs"))
    return Dataset(dataset.ends, lambda: [rows])


def with_scalars(found: Found, *roles: str) -> Found:
    """Drops the axis of size 1 that some writers give a discrete action or observation."""

    def scalars(column: Column) -> Column:
        values = column.values
        if getattr(values, "shape", ())[1:] == (1,) and values.dtype.kind in "iu":
            return replace(column, values=values[:].reshape(-1))
        return column

    return found | {role: scalars(found[role]) for role in roles if role in found}


def _refuse_final_obs(obs: Column, count: int) -> None:
    if all(leaf.shape[:1] == (count + 1,) for leaf in leaves(obs.values)):
        raise SchemaError(
            f"{obs.name} has one row more than the {count:,} steps. If that is the final "
            "observation of a single episode, pass a dict of arrays in which obs is all rows but "
            "the last, and next_obs all but the first"
        )


def find_next_obs(columns: Columns) -> Found:
    """Finds the next observation, which is `next_state` under `keys={"obs": "state"}`."""
    named = columns.options.keys.get("obs")
    if named is None or "next_obs" in columns.options.keys:
        return columns.find("next_obs")
    if isinstance(named, str):
        names = (f"next_{named}", f"{named}_next", *NAMES["next_obs"])
        return replace(columns, own_names={"next_obs": names}).find("next_obs")
    twins = {key: columns.spelled(f"next_{name}", f"{name}_next") for key, name in named.items()}
    if not all(twins.values()):
        return {}
    return {"next_obs": columns.take({key: names[0] for key, names in twins.items()})}
