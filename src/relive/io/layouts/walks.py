"""Tells whether flat data's episodes go on past a terminal row, as a walk does past a goal."""

import math

import numpy as np

from relive._util.casting import Array
from relive._util.nests import map_leaves
from relive.errors import SchemaError
from relive.io.columns import Found
from relive.io.lazy import window
from relive.io.steps import equal_rows, rows_per_run
from relive.io.time_limits import lengths_so_far


def goes_past_terminals(found: Found, terminated: Array, ends: Array, limit: float | None) -> bool:
    """Decides by runs of terminal rows, and by the `ends` that other columns mark.

    No sign is enough alone. Episodes of one step make a run too, and an env that resets itself
    makes a terminal row's `next_obs` equal the next `obs`.
    """
    inner = np.append((terminated & ~ends)[:-1], False)
    in_runs = inner & np.append(terminated[1:], False)
    has_next_obs = "next_obs" in found
    telling = in_runs if in_runs.any() or not has_next_obs else inner
    if not telling.any() or terminated.all():
        return False
    if has_next_obs:
        first = int(telling.argmax())  # one row settles most files, and saves reading all of them
        if _jumps_in(found, first, first + 1)[0]:
            return False
        if (all_jumps := jumps(found, len(ends)))[telling].any():
            return False

    walks = lengths_so_far(ends)
    if ends.sum() > 1 and (walks[ends] == walks.max()).all():
        return True  # the time limit's clock takes no notice of the terminals
    episodes = lengths_so_far(ends | terminated)
    timeouts = episodes[ends & ~terminated]
    if not in_runs.any() or (len(timeouts) > 1 and (timeouts[1:] == episodes.max()).all()):
        return False
    if has_next_obs and all_jumps.any():
        return True
    if not ends.any() and limit in (None, math.inf):
        return False  # nothing else would end an episode
    name = found["terminated"].name
    raise SchemaError(
        f"{name} is set in a run of rows, from row {in_runs.argmax()}. If an episode goes on past "
        f"it, as at a maze's goal, pass keys={{'success': {name!r}}}. If each of those rows ends "
        f"an episode, pass keys={{'terminated': {name!r}}}"
    )


def jumps(found: Found, count: int) -> Array:
    """Tells for each row whether its `next_obs` differs from the next row's `obs`."""
    size = rows_per_run(found["obs"].values)
    pieces = [_jumps_in(found, start, start + size) for start in range(0, count - 1, size)]
    return np.concatenate([*pieces, [False]])


def _jumps_in(found: Found, start: int, stop: int) -> Array:
    pair = window(found["next_obs"].values, 0, -1), window(found["obs"].values, 1)
    return ~equal_rows(*map_leaves(lambda leaf: np.asarray(leaf[start:stop]), pair))
