"""Checks the unused columns whose names suggest that they mark episodes."""

import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.columns import NAMES, Column, Columns, plain
from relive.io.rows import Rows

# The role that an unused column may have, by its name. The first match counts.
_MARKERS = {
    "continues": r"^(masks?|discounts?|valids?|cont|continues?|notdones?|no[nt]terminals?)$",
    "start": r"^(is|episode|ep|new)?(first|starts?|resets?|begins?)$|^newepisode$|^firststep$",
    "truncated": r"truncat|timeout|timelimit|^trunc$",
    "terminated": r"terminal|terminat|^term$",
    "done": r"done|^(is|episode|ep|game)?(last|ends?|over|finished)$|endofepisode|^laststep$"
    r"|^steptype$",
}


def check_markers(rows: Rows) -> None:
    """Refuses an unused column that seems to mark episodes, and disagrees with the ends found."""
    columns = rows.columns
    settled = {*columns.options.extras, *columns.set_aside()}
    for name in map(str, rows.unused):
        is_info = plain(name) in ("infos", "info") and isinstance(columns.tree[name], Mapping)
        for path in [f"{name}/{key}" for key in columns.tree[name]] if is_info else [name]:
            role = role_by_name(path)
            if role and not settled & {name, path} and not _agrees(role, columns.take(path), rows):
                raise SchemaError(
                    f"{path} looks as if it marks episodes, and disagrees with the ends that were "
                    f"found. {_advice(role, path, rows)}"
                )


def ignoring(name: str, columns: Columns) -> str:
    """Spells the option that leaves a column out, along with those left out already."""
    ignored = columns.candidates("ignore")
    return f"keys={{'ignore': {[*ignored, name] if ignored else name!r}}}"


def _advice(role: str, path: str, rows: Rows) -> str:
    """Suggests the role only if both the layout and the column's values allow it."""
    leave_out = f"leave it out with {ignoring(path, rows.columns)}"
    if role in rows.roles and rows.columns.is_per_row(path):
        values = rows.columns.take(path).per_row()
        if role == "continues" or np.isin(values, (0, 1)).all():
            return f"Give it a role, as in keys={{{role!r}: {path!r}}}, or {leave_out}"
    return f"If it does, pass a list with a dict of arrays for each episode. If not, {leave_out}"


def _agrees(role: str, marker: Column, rows: Rows) -> bool:
    """Tells whether an unused column, in the role that its name suggests, fits the ends found."""
    terminated, ended = rows.ends.terminated, rows.ends.terminated | rows.ends.is_last
    ended |= rows.ends.truncated
    shape, spelling = tuple(getattr(marker.values, "shape", ())), plain(marker.name)
    if shape in ((len(ended),), (len(ended), 1)):
        values = np.ravel(marker.values[:])
        if role == "continues":
            says_nothing = spelling.startswith(("valid", "discount")) and bool(values.all())
            return says_nothing or _zeros_agree(values == 0, terminated, ended)
        if np.isin(values, (0, 1)).all():
            # If no column gives the terminations, a `done` at a truncation may be a termination.
            knows_terminations = rows.found.keys() & {"terminated", "done", "continues", "success"}
            may_be_set = {
                "start": np.roll(ended, 1),
                "truncated": rows.ends.truncated | (ended & ~terminated),
                "terminated": terminated,
                "done": ended if knows_terminations else terminated,
            }
            return not ((values != 0) & ~may_be_set[role]).any()
    # The column is no flag, so it is refused only if it has a marker's exact name.
    return not shape or spelling not in (*NAMES.get(role, ()), "steptype")


def _zeros_agree(is_zero: Array, terminated: Array, ended: Array) -> bool:
    """Tells whether a mask or a discount is 0 exactly at the terminations, or at all ends."""
    # The data's last row is left out, since it may or may not end an episode.
    is_at_all_ends = is_zero[:-1].any() and (is_zero == ended)[:-1].all()
    return bool(is_at_all_ends or (is_zero == terminated).all())


@lru_cache(4096)
def role_by_name(name: str) -> str | None:
    spelling = plain(name.rpartition("/")[2])
    return next((role for role, pattern in _MARKERS.items() if re.search(pattern, spelling)), None)
