"""The imitation library's trajectories: an .npz, or a Hugging Face folder with one in each row."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import to_ids
from relive.errors import SchemaError, needs
from relive.io.columns import Columns, require_rows
from relive.io.files import by_number
from relive.io.lazy import window
from relive.io.messages import within
from relive.io.options import Options
from relive.io.rows import Dataset, Ends, Rows
from relive.io.tables import of_arrow
from relive.io.time_limits import by_limit, timed_out

# One episode's columns. `terminal` has one row, and a column that isn't read is None.
Trajectory = dict[str, Any]


def imitation(source: Mapping[str, Any] | Path, options: Options) -> Dataset:
    options.refuse_keys("imitation", ("terminated", "ignore"))

    def parts() -> Iterator[Rows]:
        episodes = _of_folder(source) if isinstance(source, Path) else _of_arrays(source, options)
        for number, trajectory in enumerate(episodes):
            with within(place := f"episode {number}"):
                columns = Columns(trajectory, options)
                found = columns.require("obs", "action") | columns.find("reward")
                found["done"] = columns.take("terminal")
                count, is_terminal = found["action"].count_rows(), found["done"].as_flags()[0]
                if is_terminal and "terminated" not in options.keys:  # a timeout sets the flag too
                    is_terminal = not timed_out("terminal", np.array([count]), options)[0]
                ends = Ends.of_episode(count, is_terminal)
                yield Rows(columns, found, columns.extras(), ends, place, has_final_obs=True)

    return Dataset(by_limit("terminal", options), parts)


def _of_arrays(tree: Mapping[str, Any], options: Options) -> Iterator[Trajectory]:
    columns = Columns(tree, options)
    obs, acts, terminal, indices = map(columns.take, ("obs", "acts", "terminal", "indices"))
    starts = to_ids(indices.per_row(), "indices").tolist()
    bounds, flags = [0, *starts, acts.count_rows()], terminal.per_row()
    if any(end <= start for start, end in pairwise(bounds)):
        raise SchemaError(f"indices: expected rows that rise from 1 to {bounds[-1] - 1:,}")
    require_rows([terminal], len(starts) + 1, "the list of episodes")
    require_rows([obs], bounds[-1] + len(flags), "acts, and the final observations,")
    per_step = [acts, *(columns.take(name) for name in ("rews", *options.extras) if name in tree)]
    require_rows(per_step, bounds[-1], "acts")
    unread = dict.fromkeys(columns.unused([obs, terminal, indices, *per_step]))
    for number, (start, end) in enumerate(pairwise(bounds)):
        yield {
            **unread,
            **{column.name: window(column.values, start, end) for column in per_step},
            # Each earlier episode has one more observation than steps.
            "obs": window(obs.values, start + number, end + number + 1),
            "terminal": flags[number : number + 1],
        }


def _of_folder(folder: Path) -> Iterator[Trajectory]:
    with needs("pyarrow", "tables"):
        from pyarrow import ipc, memory_map
    for file in sorted(folder.glob("[!.]*.arrow"), key=by_number):
        with within(file.name), memory_map(str(file)) as mapped:
            for batch in ipc.open_stream(mapped):
                names = batch.schema.names
                if not {"obs", "acts", "terminal"} <= set(names):
                    raise SchemaError(f"expected imitation's obs, acts and terminal, got {names}")
                lists = [name for name in ("obs", "acts", "rews") if name in names]
                for row in range(len(batch)):
                    yield {
                        **dict.fromkeys(names),
                        **{name: of_arrow(name, batch[name][row].values) for name in lists},
                        "terminal": np.ravel(batch["terminal"][row].as_py()),
                    }
