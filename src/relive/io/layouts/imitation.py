"""The imitation library's trajectories: an .npz, or a Hugging Face folder with one in each row."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import to_ids
from relive.errors import SchemaError, needs
from relive.io.columns import Columns, as_flags, count_rows, per_row, require_rows
from relive.io.ends import by_limit, timed_out
from relive.io.files import by_number, within
from relive.io.lazy import window
from relive.io.options import Options
from relive.io.steps import Dataset, Rows
from relive.io.tables import of_arrow

Trajectory = dict[str, Any]


def imitation(source: Mapping[str, Any] | Path, options: Options) -> Dataset:
    options.refuse_keys("imitation", ("terminated", "ignore"))
    trajectories = (
        _from_folder(source) if isinstance(source, Path) else _from_arrays(source, options)
    )

    def parts() -> Iterator[Rows]:
        for number, trajectory in enumerate(trajectories()):
            with within(place := f"episode {number}"):
                has_ended = bool(as_flags("terminal", np.ravel(trajectory.pop("terminal")))[0])
                columns = Columns(trajectory, options)
                obs, action = (
                    columns.pick("obs", required=True),
                    columns.pick("action", required=True),
                )
                count = count_rows("acts", action)
                require_rows({"obs": obs}, count + 1, "acts, and the final observation,")
                if has_ended and "terminated" not in options.keys:  # it is set after a timeout too
                    has_ended = not timed_out("terminal", np.array([count]), options)[0]
                is_last, reward = np.arange(count) == count - 1, columns.pick("reward")
                flags = is_last & has_ended, is_last, is_last & (not has_ended)
                extras, columns.roles["done"] = columns.extras(), "terminal"
            yield Rows(
                columns,
                window(obs, 0, -1),
                action,
                reward,
                *flags,
                window(obs, 1),
                extras,
                place=place,
            )

    return Dataset("imitation", by_limit("terminal", options), parts)


def _from_arrays(tree: Mapping[str, Any], options: Options) -> Callable[[], Iterator[Trajectory]]:
    columns = Columns(tree, options)
    obs, acts, terminal = map(columns.take, ("obs", "acts", "terminal"))
    starts = to_ids(per_row("indices", columns.take("indices")), "indices").tolist()
    bounds, flags = [0, *starts, count_rows("acts", acts)], per_row("terminal", terminal)
    if any(end <= start for start, end in pairwise(bounds)):
        raise SchemaError(f"indices: expected rows that rise from 1 to {bounds[-1] - 1:,}")
    require_rows({"terminal": flags}, len(starts) + 1, "the list of episodes")
    require_rows({"obs": obs}, bounds[-1] + len(flags), "acts, and the final observations,")
    others = {name: columns.take(name) for name in ("rews", *options.extras) if name in tree}
    require_rows(others, bounds[-1], "acts")

    def trajectories() -> Iterator[Trajectory]:
        for number, (start, end) in enumerate(pairwise(bounds)):
            own = {"obs": window(obs, start + number, end + number + 1), "terminal": flags[number]}
            yield (
                dict.fromkeys(columns.unused()) | own | window({"acts": acts} | others, start, end)
            )

    return trajectories


def _from_folder(folder: Path) -> Callable[[], Iterator[Trajectory]]:
    with needs("pyarrow", "tables"):
        from pyarrow import ipc, memory_map

    def trajectories() -> Iterator[Trajectory]:
        for file in sorted(folder.glob("[!.]*.arrow"), key=by_number):
            with within(file.name), memory_map(str(file)) as mapped:
                for batch in ipc.open_stream(mapped):
                    names = batch.schema.names
                    if not {"obs", "acts", "terminal"} <= set(names):
                        raise SchemaError(
                            f"expected imitation's obs, acts and terminal, got {names}"
                        )
                    for row in range(len(batch)):
                        arrays = {
                            n: of_arrow(n, batch[n][row].values)
                            for n in ("obs", "acts", "rews")
                            if n in names
                        }
                        yield (
                            dict.fromkeys(names)
                            | arrays
                            | {"terminal": batch["terminal"][row].as_py()}
                        )

    return trajectories
