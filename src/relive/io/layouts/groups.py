"""An HDF5 group for each episode: robomimic, its kin and ManiSkill. A flag ends no episode."""

import json
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import leaves, map_leaves
from relive.errors import SchemaError
from relive.io.columns import TASK, Columns, Found, require_rows
from relive.io.files import by_number
from relive.io.lazy import Texts
from relive.io.messages import listed, within
from relive.io.options import Layout, Options
from relive.io.rows import Dataset, Ends, Rows

ROLES = ("obs", "action", "reward", "terminated", "ignore")
MAY_HAVE_FAILED = (
    "some demos terminate only in their last row, and no sparse reward shows a success there. If "
    "dones just marks each demo's end, keys={'terminated': None} makes those truncations"
)


def writer_of_demos(data: Any) -> Layout:
    """Tells robomimic's files from those of two writers that align its keys otherwise."""
    first = data[next(name for name in data if str(name).startswith("demo_"))]
    if isinstance(first, Mapping) and "next_obs" not in first:
        if "problem_info" in getattr(data, "attrs", ()):
            return "libero"
        # robomimic's own converter copies a kitchen's `ep_meta` too, but adds `camera_info`.
        is_kitchen = _attribute(first, "ep_meta", "layout_id") is not None
        if is_kitchen and "camera_info" not in getattr(first, "attrs", ()):
            return "robocasa"
    return "robomimic"


def robomimic(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("robomimic", (*ROLES, "next_obs"))

    def aligned(rows: Rows) -> Rows:
        found = rows.found | _next_obs(rows.columns)
        rows, flags = replace(rows, found=found), rows.ends.terminated
        if "terminated" in options.keys or not flags[-1]:
            return rows
        # Under `done_mode` 1 and 2, the last row of a failed demo has the flag too.
        rewards = _sparse_rewards(found)
        if rewards is None:
            return rows if flags[:-1].any() else replace(rows, notes=[MAY_HAVE_FAILED])
        if rewards[-1:].any():
            return rows
        return replace(rows, ends=Ends.at(rows.ends.is_last, flags & ~rows.ends.is_last))

    return _demos(tree, options, aligned)


def libero(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("libero", ROLES)

    def aligned(rows: Rows) -> Rows | None:
        if "states" in rows.found["obs"].sources:
            raise SchemaError(
                "states: unlike LIBERO's obs, these come before their row's action. To read the "
                "rows as they are stored, pass layout='robomimic'"
            )
        return rows.shifted()

    note = (
        "LIBERO stores the observation that each action produced, so each is paired with the next "
        "action, and a demo's first action is left out. layout='robomimic' gives the rows as stored"
    )
    return _demos(tree, options, aligned, note)


def robocasa(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("robocasa", ROLES)

    def aligned(rows: Rows) -> Rows:
        found = dict(rows.found)
        if reward := found.get("reward"):
            found["reward"] = replace(reward, values=np.append(reward.per_row()[1:], 0))
        terminated = np.append(rows.ends.terminated[1:], False)
        return replace(rows, found=found, ends=Ends.at(rows.ends.is_last, terminated))

    note = (
        "RoboCasa stores the reward and the flag of the state before each action, so each is taken "
        "from the next row. A last row has neither, and counts as 0"
    )
    return _demos(tree, options, aligned, note)


def _demos(
    tree: Mapping[str, Any], options: Options, aligned: Callable[[Rows], Rows | None], *notes: str
) -> Dataset:
    def episode(group: Mapping[str, Any], name: str) -> Rows | None:
        columns = Columns(group, options, {"terminated": ["dones"]})
        found, ends = _find_steps(columns)
        extras = columns.extras()
        return aligned(Rows(columns, found, extras, ends, name, keeps_last_rows=True, roles=ROLES))

    if isinstance(tree.get("mask"), Mapping):
        notes += (f"all demos are read, whatever the lists in mask say: {listed(tree['mask'])}",)
    parts = _each_group(tree.get("data", {}), "demo_", options, episode)
    return Dataset(_describe_ends("dones", options), parts, notes)


def _sparse_rewards(found: Found) -> Array | None:
    """Returns the rewards if each is 0 or 1, so that they show where the task is solved."""
    if "reward" not in found:
        return None
    rewards = np.asarray(found["reward"].values[:])
    return rewards if np.isin(rewards, (0, 1)).all() else None


def maniskill(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("maniskill", ROLES)

    def episode(group: Mapping[str, Any], name: str) -> Rows:
        # `truncated` is set in every row from the time limit on, so it marks no end.
        columns = Columns(group, options, understood=["truncated"])
        found, ends = _find_steps(columns)
        return Rows(columns, found, columns.extras(), ends, name, has_final_obs=True, roles=ROLES)

    parts = _each_group(tree, "traj_", options, episode)
    return Dataset(_describe_ends("terminated", options), parts)


def _describe_ends(usual_flag: str, options: Options) -> str:
    if (name := options.keys.get("terminated", usual_flag)) is None:
        return "each group is truncated at its end"
    return f"{name} marks terminations, and a group that ends without one is truncated"


def _each_group(
    groups: Mapping[str, Any],
    prefix: str,
    options: Options,
    episode: Callable[[Any, str], Rows | None],
) -> Callable[[], Iterator[Rows]]:
    options.refuse_limit("each episode is a group of its own here")
    names = sorted((name for name in groups if re.fullmatch(rf"{prefix}\d+", name)), key=by_number)
    if not names:
        raise SchemaError(f"{prefix}0: missing from the data, which has no such group")

    def parts() -> Iterator[Rows]:
        for name in names:
            with within(name):
                if rows := episode(_with_task(groups[name], groups), name):
                    yield rows

    return parts


def _find_steps(columns: Columns) -> tuple[Found, Ends]:
    """Finds a group's columns and ends, except `next_obs`, which differs between the layouts."""
    found = columns.require("action") | columns.find("obs", "reward") | columns.flags("terminated")
    if "obs" not in found or not list(leaves(found["obs"].values)):
        states = columns.spelled("states", "env_states")
        raise SchemaError(
            "obs: this file has none, only the simulator's states. Extract the observations first, "
            f"or train on the states with keys={{'obs': {repr(states[0]) if states else '...'}}}"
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
    for task in (
        _attribute(group, "ep_meta", "lang"),
        _attribute(data, "problem_info", "language_instruction"),
    ):
        if isinstance(task, str) and "actions" in group:
            # As `Texts`, the instruction is never parsed as a number or a vector.
            texts = Texts(np.full(len(group["actions"]), task, object), str)
            return ChainMap(group, {TASK: texts})
    return group


def _attribute(holder: Any, name: str, key: str) -> Any:
    """Reads one key of an HDF5 attribute that holds JSON. Returns None if it isn't there."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return json.loads(holder.attrs[name])[key]
    return None
