"""An HDF5 group for each episode: robomimic and ManiSkill. Recording goes on after a success."""

import json
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import SchemaError
from relive.io.columns import TASK, Columns, count_rows, require_rows
from relive.io.files import by_number, within
from relive.io.lazy import Texts, Window, window
from relive.io.options import Options
from relive.io.report import listed
from relive.io.steps import Dataset, Rows

ROLES = ("obs", "action", "reward", "terminated", "ignore")


def robomimic(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("robomimic", (*ROLES, "next_obs"))

    def episode(columns: Columns) -> Rows:
        columns.settled.add("dones")  # if the caller has named other terminations, or none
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

    parts = _each(tree.get("data", {}), "demo_", options, episode)
    splits = (
        [f"all demos are read, whatever the lists in mask say: {listed(tree['mask'])}"]
        if isinstance(tree.get("mask"), Mapping)
        else []
    )
    return Dataset("robomimic", _ends("dones", options), parts, splits)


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

    return Dataset(
        "maniskill", _ends("terminated", options), _each(tree, "traj_", options, episode)
    )


def _ends(usual: str, options: Options) -> str:
    if (name := options.keys.get("terminated", usual)) is None:
        return "each group is cut at its end"
    return f"{name} marks terminations, and a group that ends without one is cut"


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
                rows = episode(Columns(_with_task(groups[name], groups), options))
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
    """`next_obs/x` for each `obs/x` that the caller has chosen. The task stays the same."""
    named = columns.options.keys["obs"] or {}
    names = {"": named} if isinstance(named, str) else named
    if "next_obs" not in columns.tree:
        return None
    if any(name != TASK and name.split("/")[0] != "obs" for name in names.values()):
        return None
    twins = {key: name if name == TASK else f"next_{name}" for key, name in names.items()}
    taken = columns.take_all("next_obs", twins)
    return taken[""] if isinstance(named, str) else taken


def _with_task(group: Any, data: Any) -> Any:
    """RoboCasa keeps each demo's instruction in an attribute, and LIBERO the whole file's."""
    for holder, attribute, key in (
        (group, "ep_meta", "lang"),
        (data, "problem_info", "language_instruction"),
    ):
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            if isinstance(task := json.loads(holder.attrs[attribute])[key], str):
                places = np.zeros(len(group["actions"]), int)
                return ChainMap(group, {TASK: Texts(places, [task].__getitem__)})
    return group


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
