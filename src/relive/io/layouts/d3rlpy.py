"""d3rlpy's files. Two of its versions give the same keys different meanings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relive.errors import SchemaError
from relive.io.columns import Column, Columns, require_rows
from relive.io.layouts.flat import with_scalars
from relive.io.messages import within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows

SETTINGS = ("version", "discrete_action", "create_mask", "mask_size")
ARRAYS = {"obs": "observations", "action": "actions", "reward": "rewards"}


def version_1_1(tree: Mapping[str, Any], options: Options) -> Dataset:
    rows = _flat_rows(tree, options, "d3rlpy-1.1")
    ends = "episode_terminals ends episodes, and terminals counts only there"
    return Dataset(ends, lambda: [rows])


def version_1_0(tree: Mapping[str, Any], options: Options) -> Dataset:
    """Reads files whose last rows are final observations, and whose rewards come a row late."""
    late = _flat_rows(tree, options, "d3rlpy-1.0")
    reward = replace(late.found["reward"], values=np.roll(late.found["reward"].values[:], -1, 0))
    flags = replace(late.ends, terminated=np.roll(late.ends.terminated, -1))
    rows = replace(late, found=late.found | {"reward": reward}, ends=flags, ends_with_obs=True)
    ends = "each episode's last row is its final observation, and terminals counts only there"
    return Dataset(ends, lambda: [rows], ["each reward is taken from the next row"])


def _flat_rows(tree: Mapping[str, Any], options: Options, layout: str) -> Rows:
    options.refuse_keys(layout, ("obs", "action", "reward", "terminated", "done", "ignore"))
    options.refuse_limit("a d3rlpy file says where each episode ends")
    columns = Columns(tree, options, {"done": ["episode_terminals"]}, understood=SETTINGS)
    found = columns.require(*ARRAYS, "terminated") | columns.flags("terminated", "done")
    terminals, last_rows = found["terminated"], found.get("done", found["terminated"])
    is_last, is_terminal = last_rows.as_flags(), terminals.as_flags()
    require_rows([terminals, last_rows], found["reward"].count_rows(), "rewards")
    ends = Ends.at(is_last, is_terminal & is_last)
    return Rows(columns, with_scalars(found, "action"), columns.extras(), ends)


def version_2(tree: Mapping[str, Any], options: Options) -> Dataset:
    options.refuse_keys("d3rlpy-2")
    options.refuse_limit("a d3rlpy file says where each episode ends")
    if "num_episodes" not in tree:
        raise SchemaError("num_episodes: missing from the data")
    columns = Columns({}, options)  # the file has no other columns, so any extra is missing

    def array(name: str) -> Any:
        """Finds the array `name`, or the tuple that is stored as `name_0`, `name_1` and so on."""
        if name in tree:
            return tree[name]
        members: list[Any] = []
        while (member := f"{name}_{len(members)}") in tree:
            members.append(tree[member])
        if not members:
            raise SchemaError(f"{name}: missing from the data")
        return tuple(members)

    def parts() -> Iterator[Rows]:
        for number in range(int(tree["num_episodes"][()])):
            with within(place := f"episode {number}"):
                found = {role: Column(n, array(f"{n}_{number}")) for role, n in ARRAYS.items()}
                flag = Column("terminated", np.ravel(array(f"terminated_{number}")[()]))
                found = with_scalars(found, "action") | {"terminated": flag}
                ends = Ends.of_episode(found["action"].count_rows(), flag.as_flags()[-1])
                yield Rows(columns, found, columns.extras(), ends, place)

    return Dataset("each episode has its own arrays, and says if it terminated", parts)
