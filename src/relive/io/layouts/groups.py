"""An HDF5 group for each episode: robomimic and ManiSkill. Recording goes on after a success."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import SchemaError
from relive.io.columns import Columns, count_rows, require_rows
from relive.io.files import by_number, within
from relive.io.lazy import Window, window
from relive.io.options import Options
from relive.io.steps import Dataset, Rows

ROLES = ("obs", "action", "reward", "terminated", "ignore")


def robomimic(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("robomimic", (*ROLES, "next_obs"))

    def episode(columns: Columns) -> Rows:
        action = columns.pick("action", required=True)
        obs, count = _observations(columns), count_rows("actions", action)
        next_obs = (
            columns.pick("next_obs")
            if "obs" not in options.keys or "next_obs" in options.keys
            else _twins(columns)
        )
        return _rows(
            columns,
            count,
            columns.flags("terminated", "dones"),
            obs,
            action,
            next_obs,
            columns.extras(),
        )

    ends = "dones marks terminations, and a group that ends without one is cut"
    return Dataset("robomimic", ends, _each(tree.get("data", {}), "demo_", options, episode))


def maniskill(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("maniskill", ROLES)

    def episode(columns: Columns) -> Rows:
        action = columns.pick("action", required=True)
        obs, count = _observations(columns), count_rows("actions", action)
        require_rows({"obs": obs}, count + 1, "actions, and the final observation,")
        columns.used.add("truncated")  # it is set in every row from the time limit on
        extras = map_leaves(
            lambda c: Window(c, 0, count) if c.shape[0] == count + 1 else c, columns.extras()
        )
        return _rows(
            columns,
            count,
            columns.flags("terminated"),
            window(obs, 0, -1),
            action,
            window(obs, 1),
            extras,
        )

    ends = "terminated marks terminations, and a group that ends without one is cut"
    return Dataset("maniskill", ends, _each(tree, "traj_", options, episode))


def _each(
    groups: Mapping[str, Any], prefix: str, options: Options, episode: Callable[[Columns], Rows]
) -> Callable[[], Iterator[Rows]]:
    options.refuse_limit("each episode is a group of its own here")
    names = sorted((name for name in groups if re.fullmatch(rf"{prefix}\d+", name)), key=by_number)
    if not names:
        raise SchemaError(f"{prefix}0: missing from the data, which has no such group")

    def parts() -> Iterator[Rows]:
        for name in names:
            with within(name):
                rows = episode(Columns(groups[name], options))
            rows.place = name
            yield rows

    return parts


def _observations(columns: Columns) -> Nest:
    obs = columns.pick("obs")
    if obs is None or not list(leaves(obs)):
        raise SchemaError(
            "obs: this file has none, only the simulator's states. Extract the observations first, "
            "or train on the states with keys={'obs': ...}"
        )
    return obs


def _twins(columns: Columns) -> Nest:
    """`next_obs/x` for each `obs/x` that the caller has chosen."""
    names = columns.candidates("obs")
    if "next_obs" not in columns.tree or not all(name.split("/")[0] == "obs" for name in names):
        return None
    twins = columns.take_all("next_obs", {name: f"next_{name}" for name in names})
    return twins if isinstance(columns.options.keys["obs"], list) else twins[names[0]]


def _rows(
    columns: Columns,
    count: int,
    terminated: Array | None,
    obs: Nest,
    action: Nest,
    next_obs: Nest,
    extras: dict[str, Nest],
) -> Rows:
    is_last = np.arange(count) == count - 1
    terminated = np.zeros_like(is_last) if terminated is None else terminated
    require_rows({columns.roles.get("terminated", ""): terminated}, count, "actions")
    return Rows(
        columns,
        obs,
        action,
        columns.pick("reward"),
        terminated,
        is_last,
        is_last & ~terminated,
        next_obs,
        extras,
    )
