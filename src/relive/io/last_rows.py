"""Keeps the rewards of last rows that have no next observation from being lost unseen."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from relive._util.casting import Array, to_array
from relive.errors import SchemaError
from relive.io.columns import plain, require_rows
from relive.io.messages import within
from relive.io.rows import Rows


def with_terminations(parts: Iterable[Rows]) -> Iterator[Rows]:
    """Carries out `last_rows="terminate"`."""
    for rows in parts:
        if rows.columns.options.last_rows != "terminate":
            yield rows
            continue
        ends, chosen = rows.ends, rows.is_no_transition & _is_paid(rows)
        flags = replace(
            ends,
            terminated=ends.terminated | chosen,
            truncated=ends.truncated & ~chosen,
            is_unfinished=ends.is_unfinished and not chosen[-1],
        )
        yield replace(rows, ends=flags)


def requiring_paid_transitions(parts: Iterable[Rows]) -> Iterator[Rows]:
    """Yields the parts, and then refuses them if no TD target would ever see their rewards."""
    is_settled, paid_last_rows, by_column = False, 0, ""
    for rows in parts:
        options = rows.columns.options
        is_settled |= rows.has_successors or bool(options.last_rows) or "terminated" in options.keys
        if not is_settled:
            is_paid = _is_paid(rows)
            is_settled = bool((is_paid & ~rows.is_no_transition).any())
            paid_last_rows += int(is_paid.sum())
            by_column = by_column or _advice_on_successes(rows)
        yield rows
    if paid_last_rows and not is_settled:
        raise SchemaError(
            f"the only rewards are in {paid_last_rows:,} last rows, which have no next observation "
            "and aren't marked as terminations, so no target would see them. If those rows "
            "terminate, pass last_rows='terminate'. If not, pass last_rows='keep'" + by_column
        )


def _advice_on_successes(rows: Rows) -> str:
    names = [name for name in rows.unused if plain(name).endswith("success")]
    if not names or "terminated" not in rows.roles:
        return ""
    return f". If every success terminates, pass keys={ {'terminated': names[0]} }"


def _is_paid(rows: Rows) -> Array:
    count = len(rows.ends.is_last)
    if (reward := rows.found.get("reward")) is None:
        return np.zeros(count, bool)
    with within(rows.place):
        require_rows([reward], count, "the rest")
        rewards = to_array(reward.name, reward.values[:])
    return np.asarray((rewards != 0).reshape(count, -1).any(axis=1))
