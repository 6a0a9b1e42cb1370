"""A row for each step, with the episodes end to end: D4RL, stable-baselines and plain tables."""

from collections.abc import Mapping
from typing import Any

from relive._util.nests import Nest, leaves
from relive.errors import SchemaError
from relive.io.columns import NAMES, Columns, count_rows, require_rows
from relive.io.layouts.flags import Flags
from relive.io.layouts.order import put_in_order
from relive.io.options import Options
from relive.io.steps import Dataset, Rows


def d4rl(tree: Mapping[str, Any], options: Options, layout: str = "d4rl") -> Dataset:
    columns = Columns(tree, options)
    cuts, names = put_in_order(columns), columns.roles
    obs, action = columns.pick("obs", required=True), columns.pick("action", required=True)
    next_obs, reward = _next_obs(columns), columns.pick("reward")
    counted = names.get("reward", names["action"])
    count = count_rows(counted, action if reward is None else reward)
    require_rows({names["obs"]: obs, names.get("next_obs", ""): next_obs}, count, counted)

    flags = Flags(columns, count, cuts)
    flags.apply_limit(obs, next_obs)
    ends = flags.terminated, flags.terminated | flags.truncated, flags.truncated
    rows = Rows(columns, obs, action, reward, *ends, next_obs, columns.extras())
    return Dataset(layout, "; ".join(flags.reasons) or "nothing marks them", lambda: [rows])


def table(tree: Mapping[str, Any], options: Options) -> Dataset:
    return d4rl(tree, options, "table")


def stable_baselines(tree: Mapping[str, Any], options: Options) -> Dataset:
    dataset = d4rl(tree, options, "stable-baselines")
    (rows,) = dataset.parts()
    if any(leaf.dtype.kind in "US" for leaf in leaves(rows.obs)):
        raise SchemaError(
            "obs: these are the names of picture files. Load those, and pass a dict of arrays"
        )
    rows.action = without_unit_axis(rows.action)
    return dataset


def without_unit_axis(action: Nest) -> Nest:
    """Some writers keep a discrete action as a column."""
    is_column = getattr(action, "shape", ())[1:] == (1,) and action.dtype.kind in "iu"
    return action[:].reshape(-1) if is_column else action


def _next_obs(columns: Columns) -> Nest:
    """`next_state` goes with `keys={"obs": "state"}`."""
    named = columns.options.keys.get("obs")
    if named is None or "next_obs" in columns.options.keys:
        return columns.pick("next_obs")
    if isinstance(named, str):
        return columns.pick("next_obs", f"next_{named}", f"{named}_next", *NAMES["next_obs"])
    twins = {key: columns.usual("", f"next_{n}", f"{n}_next") for key, n in named.items()}
    if not all(twins.values()):
        return None
    return columns.take_all("next_obs", {name: found[0] for name, found in twins.items()})
