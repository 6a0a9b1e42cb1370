"""Chooses the rows of a vector env's step that are stored, and their final observations."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from relive import Ragged, SchemaError
from relive._kernel import neither, replace_rows
from relive._util.casting import Array, to_array, to_dtype
from relive._util.nests import at_path, map_leaves
from relive.integrations._internal import STEP_KEYS, is_text, match_fields
from relive.integrations.gymnasium.copies import map_nest


def as_mask(name: str, flags: Any) -> Array:
    """A NumPy bool for each env. On tensors or integers, `~` and `&` would mean something else."""
    if type(flags) is np.ndarray and flags.dtype.kind == "b" and flags.ndim == 1:
        return flags
    return to_array(name, flags).reshape(-1).astype(bool)


def episodes_go_on(terminated: Any, truncated: Any) -> Array:
    if (mask := neither(terminated, truncated)) is not None:
        return mask
    return ~(as_mask("terminated", terminated) | as_mask("truncated", truncated))


def pick_rows(
    step: tuple[Any, ...], extras: dict[str, Any], streams: Array, num_envs: int
) -> dict[str, Any]:
    """The arguments of an `add_batch` of only these envs."""
    rows = dict(zip(STEP_KEYS, step, strict=True)) | extras
    for name, nest in rows.items():
        if type(nest) is np.ndarray and nest.shape[:1] == (num_envs,):
            rows[name] = nest[streams]
        elif name in ("reward", "terminated", "truncated", "priority"):  # may be a tuple of rows
            rows[name] = _pick(name, streams, num_envs, nest)
        else:
            rows[name] = map_nest(partial(_pick, name, streams, num_envs), nest)
    return rows


def _pick(name: str, streams: Array, num_envs: int, rows: Any) -> Any:
    varies_in_size = isinstance(rows, Ragged) or is_text(rows, False)
    if varies_in_size and getattr(rows, "shape", ()) == (num_envs,):
        return rows[streams]
    if isinstance(rows, Sequence) and len(rows) == num_envs:
        return [rows[stream] for stream in streams]  # the buffer converts each as it was given
    if name == "priority" and rows is None:
        return None
    given = rows
    if not hasattr(rows, "detach"):  # a tensor stays on its device
        rows = to_array(name, rows)
    if not rows.shape and name not in STEP_KEYS:
        return given  # one number for all envs
    if rows.shape[:1] == (num_envs,):
        return rows[streams]
    if name == "priority" and all(size == 1 for size in rows.shape):
        return rows
    raise SchemaError(f"{name}: expected {num_envs} rows, got shape {tuple(rows.shape)}")


def with_final_obs(fields: Any, obs: Any, info: Mapping[str, Any], goes_on: Array) -> Any:
    """A copy of `obs` in which each finished env has its last observation, and not its new one."""
    if "final_obs" in info:
        return map_leaves(partial(_with_finals, fields, info["final_obs"], goes_on), fields, obs)
    if "final_observation" not in info:
        raise SchemaError(
            f"final_obs: missing from info, which has {list(info)}. An env that resets in the same "
            "step must give it"
        )
    finals = info["final_observation"]
    if not (isinstance(finals, np.ndarray) and finals.dtype == object):
        # ManiSkill nests its final observations like `obs`.
        finals = map_nest(partial(to_array, "final_observation"), finals)
        finals = {
            row: map_nest(itemgetter(row), finals) for row in np.flatnonzero(~goes_on).tolist()
        }
    return map_leaves(partial(_with_finals, fields, finals, goes_on), fields, obs)


def _with_finals(fields: Any, finals: Any, goes_on: Array, field: Any, rows: Any) -> Any:
    if field.ragged:
        items = list(rows)
        for row in (~goes_on).nonzero()[0].tolist():
            items[row] = dict(match_fields(fields, finals[row], ("final_obs",)))[field]
        return field.convert(items, goes_on.shape)
    keys = field.path[1:]
    if (replaced := replace_rows(rows, goes_on, finals, keys)) is not None:
        return replaced
    rows = np.copy(rows)
    with np.errstate(over="raise", under="ignore"):
        for row in (~goes_on).nonzero()[0].tolist():
            # `[row]` suits both Gymnasium's array of objects and ALE's dense one.
            _put(row, field, rows, at_path(finals[row], keys))
    return rows


def _put(row: int, field: Any, rows: Array, final: Any) -> None:
    """Sets one row to `final`. A bare assignment would broadcast, overflow or drop fractions."""
    shape = rows.shape[1:]
    if isinstance(final, (int, np.generic)):
        final = np.asarray(final)
    is_like_a_row = type(final) is np.ndarray and final.shape == shape
    if is_like_a_row and (final.dtype == rows.dtype or final.dtype.kind == rows.dtype.kind == "f"):
        try:
            rows[row] = final
            return
        except FloatingPointError:
            pass  # an overflow, which `to_dtype` reports below
    name = f"final_{field.name}"
    final = to_dtype(name, final, to_array(name, final), rows.dtype)
    if final.shape != shape and not (final.size == 1 == rows[row].size):
        raise SchemaError(f"{name}: expected shape {shape}, got {final.shape}")
    rows[row] = final.reshape(shape)
