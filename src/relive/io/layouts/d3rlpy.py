"""d3rlpy's files. Two of its versions give the same keys different meanings."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relive.errors import SchemaError
from relive.io.columns import Columns, as_flags, count_rows, require_rows
from relive.io.files import within
from relive.io.layouts.flat import without_unit_axis
from relive.io.options import Options
from relive.io.steps import Dataset, Rows

SETTINGS = ("version", "discrete_action", "create_mask", "mask_size")


def version_1_1(tree: Mapping[str, Any], options: Options) -> Dataset:
    rows = _flat_rows(tree, options, "d3rlpy-1.1")
    ends = "episode_terminals ends episodes, and terminals counts only there"
    return Dataset("d3rlpy-1.1", ends, lambda: [rows])


def version_1_0(tree: Mapping[str, Any], options: Options) -> Dataset:
    """An episode's last row is its final observation, and a step's reward is on the next row."""
    rows = _flat_rows(tree, options, "d3rlpy-1.0")
    rows.ends_with_obs, rows.reward = True, np.roll(rows.reward[:], -1, 0)
    rows.terminated = np.roll(rows.terminated, -1)
    ends = "each episode's last row is its final observation, and terminals counts only there"
    return Dataset("d3rlpy-1.0", ends, lambda: [rows], ["each reward is taken from the next row"])


def _flat_rows(tree: Mapping[str, Any], options: Options, layout: str) -> Rows:
    options.refuse_keys(layout, ("obs", "action", "reward", "terminated", "done", "ignore"))
    options.refuse_limit("a d3rlpy file says where each episode ends")
    columns = Columns(tree, options)
    columns.used.update(SETTINGS)
    obs, action, reward = (columns.pick(r, required=True) for r in ("obs", "action", "reward"))
    columns.pick("terminated", required=True)
    terminals, is_last = columns.flags("terminated"), columns.flags("done", "episode_terminals")
    assert terminals is not None
    is_last = terminals.copy() if is_last is None else is_last
    flags = {"terminals": terminals, "episode_terminals": is_last}
    require_rows(flags, count_rows("rewards", reward), "rewards")
    terminated, action = terminals & is_last, without_unit_axis(action)
    return Rows(
        columns,
        obs,
        action,
        reward,
        terminated,
        is_last.copy(),
        is_last & ~terminated,
        extras=columns.extras(),
    )


def version_2(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("d3rlpy-2")
    options.refuse_limit("a d3rlpy file says where each episode ends")

    def part(name: str, number: int) -> Any:
        if f"{name}_{number}" in tree:
            return tree[f"{name}_{number}"]
        members: list[Any] = []  # of a tuple observation
        while (member := f"{name}_{number}_{len(members)}") in tree:
            members.append(tree[member])
        if not members:
            raise SchemaError(f"{name}_{number}: missing from the data")
        return tuple(members)

    def episodes() -> Iterator[Rows]:
        if "num_episodes" not in tree:
            raise SchemaError("num_episodes: missing from the data")
        for number in range(int(tree["num_episodes"][()])):
            with within(place := f"episode {number}"):
                names = {"obs": "observations", "action": "actions", "reward": "rewards"}
                obs, action, reward = (part(name, number) for name in names.values())
                columns = Columns({}, options)
                columns.roles = names | {"terminated": "terminated"}
                is_last = np.zeros(count_rows("actions", action), bool)
                is_last[-1] = True
                terminated = is_last & as_flags(
                    "terminated", np.ravel(part("terminated", number)[()])
                )
                action, extras = without_unit_axis(action), columns.extras()
            yield Rows(
                columns,
                obs,
                action,
                reward,
                terminated,
                is_last,
                is_last & ~terminated,
                extras=extras,
                place=place,
            )

    return Dataset(
        "d3rlpy-2", "each episode has its own arrays, and says if it terminated", episodes
    )
