"""Brings the state in older releases' pickles up to date.

A pickle holds an object's attributes by name. When a class changes those, its `__setstate__` passes
the state through a function here, which tests/released checks against files of each release.
The adapters of other libraries need more than a state, and use `integrations/_migrations.py`.
"""

from typing import Any, TypeAlias

State: TypeAlias = dict[str, Any]


def mixture(state: State) -> State:
    if "_buffers" not in state:
        return state
    kept = {name: state[name] for name in ("_names", "_bounds", "_drawn", "_rng")}
    # Commit 2353e20 had none of the last four, and its ids began at 0.
    return kept | {
        "_members": state["_buffers"],
        "_first_id": state.get("_first_id", 0),
        "_skip_empty": state.get("_skip_empty", False),
        "_copy_key": state.get("_branch_key", 0),
        "_unused_numbers": state.get("_unused_numbers"),
    }


def stats(state: State) -> State:
    return {"drawable": state["size"]} | state  # release 0.1 could retire nothing


def bookmark(saved: Any) -> tuple[Any, ...]:
    """An archive's `next_id`, `completed`, `pending` and `first_ids` for one buffer.

    Release 0.1 had a list, with no count, which named the episodes yet to offer by their first ids.
    """
    if isinstance(saved, dict):
        return tuple(saved[name] for name in ("next_id", "completed", "pending", "first_ids"))
    next_id, open_ids, first_ids, *_ = saved
    return next_id, 0, open_ids, first_ids
