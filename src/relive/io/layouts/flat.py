"""A row for each step, with the episodes end to end: D4RL, stable-baselines and plain tables."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import SchemaError
from relive.io.columns import Columns, count_rows, per_row, plain, require_rows
from relive.io.ends import by_limit, lengths_so_far, only_ended, timed_out
from relive.io.layouts.order import in_order
from relive.io.lazy import window
from relive.io.options import Options
from relive.io.steps import RUN_BYTES, Dataset, Rows, follows


def d4rl(tree: Mapping[str, Any], options: Options, layout: str = "d4rl") -> Dataset:
    columns, cuts, has_episodes = in_order(Columns(tree, options))
    obs, action = columns.pick("obs", required=True), columns.pick("action", required=True)
    is_renamed = "obs" in options.keys and "next_obs" not in options.keys
    next_obs = _twin_of_obs(columns) if is_renamed else columns.pick("next_obs")
    reward = columns.pick("reward")
    counted = "action" if reward is None else "reward"
    count = count_rows(columns.roles[counted], action if reward is None else reward)

    flags = {role: columns.flags(role) for role in ("terminated", "truncated", "done", "start")}
    if (continues := columns.pick("continues")) is not None:
        flags["terminated"] = per_row(columns.roles["continues"], continues) == 0
    given = flags | {"obs": obs, "next_obs": next_obs}
    require_rows(
        {columns.roles.get(r, r): nest for r, nest in given.items()}, count, columns.roles[counted]
    )
    ends = _Ends(columns, flags, np.zeros(count, bool) if cuts is None else cuts)
    if not has_episodes and not ends.are_all_known:
        ends.count_steps(obs, next_obs)
    elif not ends.used_limit:
        if (
            "truncated" in columns.roles
            and plain(columns.roles["truncated"]) == "timeouts"
            and options.limit
        ):
            raise ValueError("max_episode_steps is for data without timeouts, and this has them")
        options.refuse_limit("this says where each episode ends")
    terminated, truncated = ends.terminated, ends.truncated
    rows = Rows(
        columns,
        obs,
        action,
        reward,
        terminated,
        terminated | truncated,
        truncated,
        next_obs,
        columns.extras(),
    )
    return Dataset(layout, "; ".join(ends.reasons) or "nothing marks them", lambda: [rows])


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


def _twin_of_obs(columns: Columns) -> Nest:
    """`next_state` goes with `keys={"obs": "state"}`."""
    named = columns.options.keys["obs"]
    if isinstance(named, str):
        return columns.pick(
            "next_obs", f"next_{named}", f"{named}_next", "next_obs", "next_observations"
        )
    twins = {name: columns.usual("", f"next_{name}", f"{name}_next") for name in named or ()}
    return (
        columns.take_all("next_obs", {k: found[0] for k, found in twins.items()})
        if all(twins.values())
        else None
    )


class _Ends:
    """Combines the flags. `cuts` are the last rows of the groups that a table has."""

    def __init__(self, columns: Columns, flags: dict[str, Array | None], cuts: Array) -> None:
        self._options, self._names = columns.options, columns.roles
        names, never = self._names, np.zeros_like(cuts)
        terminated, truncated, done, start = flags.values()
        self.terminated, self.truncated = (
            never.copy() if f is None else f for f in (terminated, truncated)
        )
        self.are_all_known = any(flag is not None for flag in (truncated, done, start))
        self.used_limit = False
        sources = {
            "terminated": "terminations",
            "continues": "terminations",
            "truncated": "timeouts",
        }
        self.reasons = [
            f"{names[role]} marks {what}" for role, what in sources.items() if role in names
        ]

        if start is not None and terminated is None and done is None:
            done, names = np.append(start[1:], True), names | {"done": names["start"]}
        elif start is not None:
            cuts = cuts | np.append(start[1:], False)
        if done is not None:
            self._explain(names["done"], done, cuts, terminated is not None, truncated is not None)
        elif truncated is None and "terminated" not in self._options.keys:
            self._doubt_terminals(cuts)
        if (unflagged := cuts & ~self.terminated & ~self.truncated).any():
            self.truncated |= unflagged
            self.reasons.append(f"{unflagged.sum():,} episodes stop with no flag, and count as cut")

    def _explain(
        self, name: str, done: Array, cuts: Array, has_terminated: bool, has_truncated: bool
    ) -> None:
        rest = done & ~self.terminated & ~self.truncated
        if has_terminated:
            if has_truncated and rest.any() and "done" not in self._options.keys:
                self._options.ambiguous(
                    f"{name} ends an episode in row {rest.argmax()}, where neither flag is set. To "
                    f"count that as a cut, pass keys={{'done': {name!r}}}"
                )
            self.truncated |= rest
            self.reasons.append(f"any other end in {name} is a cut")
        elif has_truncated:
            self.terminated |= rest
            self.reasons.append(f"any other end in {name} is a termination")
        else:
            self._split(name, done, cuts)

    def _doubt_terminals(self, cuts: Array) -> None:
        """Many files put their timeouts in `terminals`, and then all episodes have one length."""
        name, places = self._names.get("terminated", ""), lengths_so_far(self.terminated | cuts)
        lengths = places[self.terminated]
        if (
            plain(name) in ("terminals", "terminal")
            and len(lengths) > 1
            and lengths.min() == places.max()
        ):
            if self._options.limit is None:
                self._options.ambiguous(
                    f"all episodes have {lengths[0]:,} steps, so {only_ended(name)}"
                )
            elif self._options.limit >= lengths[0]:
                self.reasons.clear()
                self._split(name, self.terminated, cuts)
                self.are_all_known = True

    def _split(self, name: str, done: Array, cuts: Array) -> None:
        self.truncated[done] = timed_out(name, lengths_so_far(done | cuts)[done], self._options)
        self.terminated, self.used_limit = done & ~self.truncated, True
        self.reasons.append(by_limit(name, self._options))

    def count_steps(self, obs: Nest, next_obs: Nest) -> None:
        limit = self._options.limit
        if limit is None and next_obs is None:
            raise ValueError(
                "the data has neither timeouts nor next_observations, so nothing shows where a "
                "time limit reset the env. Give max_episode_steps: the env's limit, or inf if it "
                "has none"
            )
        if next_obs is not None:
            self.reasons.append("a jump in the observations ends an episode")
        if limit is not None and limit != math.inf:
            ended = self.terminated | self.truncated
            if next_obs is not None:
                ended[:-1] |= _jumps(obs, next_obs, len(ended))
            self.truncated |= lengths_so_far(ended) % int(limit) == 0
            self.reasons.append(f"timeouts are counted, every {limit} steps")


def _jumps(obs: Nest, next_obs: Nest, count: int) -> Array:
    size = (
        RUN_BYTES // (sum(math.prod(c.shape[1:]) * c.dtype.itemsize for c in leaves(obs)) + 1) + 1
    )
    before, after = window(next_obs, 0, -1), window(obs, 1)
    parts = [np.zeros(0, bool)]
    for start in range(0, count - 1, size):
        blocks = map_leaves(
            lambda column, start=start: np.asarray(column[start : start + size]), (before, after)
        )
        parts.append(~follows(*blocks))
    return np.concatenate(parts)
