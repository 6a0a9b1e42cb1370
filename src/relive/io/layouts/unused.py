"""Refuses flat data in which an unused column may hold the rewards, or may group the rows."""

import re

import numpy as np

from relive.errors import SchemaError
from relive.io.columns import Columns, plain
from relive.io.layouts.walks import jumps
from relive.io.markers import ignoring, role_by_name
from relive.io.rows import Rows

_GROUPS = re.compile(
    r"(seed|run|trial|agent|player|robot|actor|rank|instance|experiment|session)"
    r"(id|idx|index|num|number|name)?"
)


def refuse_unread_rewards(rows: Rows, by_name_only: bool = False) -> None:
    """Refuses to make every reward 0 beside a column that could hold the rewards."""
    if "reward" in rows.found or "reward" in rows.columns.options.keys:
        return
    names = _unsettled(rows)
    likely = [name for name in names if plain(name) == "r" or "reward" in plain(name)]
    if not likely and not by_name_only:
        likely = [n for n in names if not role_by_name(n) and _kind_of(n, rows.columns) in "iuf"]
    if likely:
        raise SchemaError(
            f"{likely[0]} looks as if it holds the rewards, which no other column does. Pass "
            f"keys={{'reward': {likely[0]!r}}}, or keys={{'reward': None}} to make each reward 0"
        )


def refuse_unread_groups(rows: Rows) -> None:
    """Refuses to join rows into an episode across a change of seed, run or agent."""
    columns = rows.columns
    for name in _unsettled(rows):
        if not _GROUPS.fullmatch(plain(name)) or _kind_of(name, columns) not in "iufOUS":
            continue
        labels = np.ravel(columns.take(name).values[:])
        changes = np.append(labels[1:] != labels[:-1], False) & ~rows.ends.is_last
        if changes.any() and "next_obs" in rows.found:  # players may take turns in one game
            changes &= jumps(rows.found, len(changes))
        if changes.any():
            envs = [*columns.candidates("env"), name]
            raise SchemaError(
                f"{name} changes in mid-episode. If each value has episodes of its own, pass "
                f"keys={{'env': {envs if len(envs) > 1 else name!r}}}. If not, pass "
                f"{ignoring(name, columns)}"
            )


def _unsettled(rows: Rows) -> list[str]:
    settled = rows.columns.set_aside()
    return [name for name in rows.unused if isinstance(name, str) and name not in settled]


def _kind_of(name: str, columns: Columns) -> str:
    """Returns the dtype's kind for a column with one value in each row, and otherwise "-"."""
    try:
        return str(columns.take(name).values.dtype.kind) if columns.is_per_row(name) else "-"
    except SchemaError:  # such as a column of notes with empty cells
        return "-"
