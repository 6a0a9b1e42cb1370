"""An HDF5 group for each episode: robomimic and ManiSkill. Rows may follow a terminal one."""

import json
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from relive._util.nests import leaves, map_leaves
from relive.errors import SchemaError
from relive.io.columns import TASK, Columns, Found, require_rows
from relive.io.files import by_number
from relive.io.lazy import Texts
from relive.io.messages import listed, within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows

ROLES = ("obs", "action", "reward", "terminated", "ignore")


def robomimic(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("robomimic", (*ROLES, "next_obs"))

    def episode(group: Mapping[str, Any], name: str) -> Rows:
        columns = Columns(group, options, {"terminated": ["dones"]})
        found, ends = _find_steps(columns)
        found |= _next_obs(columns)
        return Rows(columns, found, columns.extras(), ends, name, keeps_last_rows=True)

    notes = []
    if isinstance(tree.get("mask"), Mapping):
        notes.append(f"all demos are read, whatever the lists in mask say: {listed(tree['mask'])}")
    parts = _each_group(tree.get("data", {}), "demo_", options, episode)
    return Dataset(_describe_ends("dones", options), parts, notes)


def maniskill(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("maniskill", ROLES)

    def episode(group: Mapping[str, Any], name: str) -> Rows:
        # `truncated` is set in every row from the time limit on, so it marks no end.
        columns = Columns(group, options, understood=["truncated"])
        found, ends = _find_steps(columns)
        return Rows(columns, found, columns.extras(), ends, name, has_final_obs=True)

    parts = _each_group(tree, "traj_", options, episode)
    return Dataset(_describe_ends("terminated", options), parts)


def _describe_ends(usual_flag: str, options: Options) -> str:
    if (name := options.keys.get("terminated", usual_flag)) is None:
        return "each group is truncated at its end"
    return f"{name} marks terminations, and a group that ends without one is truncated"


def _each_group(
    groups: Mapping[str, Any], prefix: str, options: Options, episode: Callable[[Any, str], Rows]
) -> Callable[[], Iterator[Rows]]:
    options.refuse_limit("each episode is a group of its own here")
    names = sorted((name for name in groups if re.fullmatch(rf"{prefix}\d+", name)), key=by_number)
    if not names:
        raise SchemaError(f"{prefix}0: missing from the data, which has no such group")

    def parts() -> Iterator[Rows]:
        for name in names:
            with within(name):
                yield episode(_with_task(groups[name], groups), name)

    return parts


def _find_steps(columns: Columns) -> tuple[Found, Ends]:
    """Finds a group's columns and ends, except `next_obs`, which differs between the layouts."""
    found = columns.require("action") | columns.find("obs", "reward") | columns.flags("terminated")
    if "obs" not in found or not list(leaves(found["obs"].values)):
        raise SchemaError(
            "obs: this file has none, only the simulator's states. Extract the observations first, "
            "or train on the states with keys={'obs': ...}"
        )
    count = found["action"].count_rows()
    if "terminated" not in found:
        return found, Ends.of_episode(count, False)
    require_rows([found["terminated"]], count, "actions")
    return found, Ends.at(np.arange(count) == count - 1, found["terminated"].values)


def _next_obs(columns: Columns) -> Found:
    """Finds robomimic's next observation: `next_obs/x` for each `obs/x` that `keys` names."""
    named = columns.options.keys.get("obs")
    if named is None or "next_obs" in columns.options.keys:
        return columns.find("next_obs")
    names = [named] if isinstance(named, str) else named.values()
    if "next_obs" not in columns.tree or any(n != TASK and n.split("/")[0] != "obs" for n in names):
        return {}
    # The task stays the same from step to step.
    twins = map_leaves(lambda name: name if name == TASK else f"next_{name}", named)
    return {"next_obs": columns.take(twins)}


def _with_task(group: Any, data: Any) -> Any:
    """Adds the instruction as a column. RoboCasa has one for each demo, and LIBERO for the file."""
    for holder, attribute, key in (
        (group, "ep_meta", "lang"),
        (data, "problem_info", "language_instruction"),
    ):
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            if isinstance(task := json.loads(holder.attrs[attribute])[key], str):
                # As `Texts`, the instruction is never parsed as a number or a vector.
                texts = Texts(np.full(len(group["actions"]), task, object), str)
                return ChainMap(group, {TASK: texts})
    return group
