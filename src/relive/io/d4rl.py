"""Flat D4RL-style arrays: N rows, with the episodes end to end."""

import math
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from relive._util import arguments
from relive._util.casting import BOOL, FLOAT32, Array, cast, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.progress import progress
from relive.buffer import Buffer
from relive.errors import SchemaError, needs
from relive.io.report import Report, overflow, report

REQUIRED = ("observations", "actions", "rewards", "terminals")
OPTIONAL = ("timeouts", "next_observations")
GYMNASIUM_NAMES = {"terminals": "terminations", "timeouts": "truncations"}
RUN_BYTES = 16 << 20


def from_d4rl(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    max_episode_steps: float | None = None,
    extras: Iterable[str] = (),
    **buffer_options: Any,
) -> tuple[Buffer, Report]:
    """Reads flat arrays into a new buffer, and reports what was left out.

    It needs `observations`, `actions`, `rewards` and `terminals`, and uses `timeouts` and
    `next_observations` if they are there. Flags may be floats, and scalars `(N, 1)` columns.

    Without `next_observations`, a row's successor is the next row of its episode. A timeout row and
    an unfinished last row have none, so they are dropped, and the row before becomes a truncation.
    A terminal row gets its own observation as `next_obs`, which no target uses.

    Args:
        source: An HDF5 or `.npz` file, or a mapping of arrays.
        max_episode_steps: The env's time limit, for data without `timeouts`. It is required if
            `next_observations` is missing too. Pass `math.inf` if the env has no limit.
        extras: Other arrays or groups of N rows to keep, such as `"infos"`.
        **buffer_options: For the `Buffer`. The capacity defaults to the number of steps.
    """
    extras = (extras,) if isinstance(extras, str) else tuple(extras)
    with _opened(source) as data:
        columns, ignored = _columns(data, extras)
        rewards = _scalars("rewards", columns.pop("rewards"), FLOAT32)
        if not np.isfinite(rewards).all():
            raise SchemaError(f"rewards: row {np.isfinite(rewards).argmin()} isn't finite")
        terminated = _scalars("terminals", columns.pop("terminals"), BOOL)
        has_next = "next_observations" in columns
        truncated = _timeouts(
            columns.pop("timeouts", None), terminated, max_episode_steps, has_next
        )

        lost = np.zeros_like(terminated) if has_next else truncated & ~terminated
        timeouts_lost = lost.sum()
        lost[-1] |= not (has_next or terminated[-1])
        truncated[:-1] |= lost[1:] & ~terminated[:-1]
        rows = np.flatnonzero(~lost)

        buffer = Buffer(**{"capacity": max(len(rows), 1), **buffer_options})
        _add_rows(buffer, columns, rows, rewards, terminated, truncated)
    buffer.end_episode()

    stats = buffer.stats()
    dropped = {
        "timeout rows, whose next observation isn't in the data": timeouts_lost,
        "the last row, whose next observation isn't in the data": lost.sum() - timeouts_lost,
        **overflow(len(rows), buffer.capacity),
    }
    placeholders = 0 if has_next else terminated.sum()
    notes = {
        f"{placeholders:,} terminal rows have their own observation as next_obs": placeholders,
        f"{stats.breaks:,} episodes end where the observations jump, with no flag": stats.breaks,
        f"not imported: {', '.join(map(repr, ignored))}": ignored,
    }
    return buffer, report(len(buffer), stats.episodes, dropped, notes)


@contextmanager
def _opened(source: Any) -> Iterator[Any]:
    if isinstance(source, Mapping):
        yield source
        return
    with open(source, "rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        try:
            with np.load(source) as arrays:
                yield arrays
        except (zipfile.BadZipFile, EOFError) as error:
            raise ValueError(f"{os.fspath(source)} is damaged: {error}") from error
        return
    with needs("h5py", "hdf5"):
        import h5py
    if not h5py.is_hdf5(source):
        raise ValueError(f"{os.fspath(source)} is neither an HDF5 nor an .npz file")
    with h5py.File(source, "r") as groups:
        yield groups


def _columns(data: Any, extras: tuple[str, ...]) -> tuple[dict[str, Nest], list[str]]:
    """The arrays to import, all of N rows and not read yet, and the names of the others."""
    keys = list(data.keys())
    columns, used = {}, set()
    for name in (*REQUIRED, *OPTIONAL, *extras):
        key = name if name in keys else GYMNASIUM_NAMES.get(name, name)
        members = [k for k in keys if k.startswith(f"{key}/")]  # an .npz has no groups
        if key in keys:
            columns[name] = _nest(data[key])
        elif members:
            columns[name] = {k.removeprefix(f"{key}/"): _nest(data[k]) for k in members}
        elif name not in OPTIONAL:
            hint = (
                ". `dones` may mean terminations, or timeouts too: rename it to `terminals` if it "
                "marks only the former"
            ) * (name == "terminals" and "dones" in keys)
            raise SchemaError(f"{name}: missing from the data, which has {keys}{hint}")
        used |= {key, *members}

    lengths = {name: {leaf.shape[:1] for leaf in leaves(nest)} for name, nest in columns.items()}
    if lengths["rewards"] in ({(0,)}, {()}):
        raise SchemaError("rewards: expected at least one row")
    for name, found in lengths.items():
        if found - lengths["rewards"]:
            shapes = map_leaves(lambda leaf: leaf.shape, columns[name])
            raise SchemaError(f"{name}: expected as many rows as rewards has, got shape {shapes}")
    return columns, [key for key in keys if key not in used]


def _nest(node: Any) -> Nest:
    if isinstance(node, Mapping):
        return {key: _nest(node[key]) for key in node}
    return node if hasattr(node, "shape") else np.asarray(node)


def _scalars(name: str, column: Any, dtype: np.dtype[Any]) -> Array:
    values = to_array(name, column if isinstance(column, dict) else column[:])
    if values.size == len(values):
        values = values.reshape(-1)
    elif name != "rewards":
        raise SchemaError(f"{name}: expected one value for each row, got shape {values.shape}")
    return cast(name, values, dtype).copy()


def _timeouts(column: Any, terminated: Array, limit: float | None, has_next: bool) -> Array:
    if column is not None:
        if limit is not None:
            raise ValueError("max_episode_steps is for data without timeouts, and this has them")
        return _scalars("timeouts", column, BOOL)
    if limit is None and not has_next:
        raise ValueError(
            "the data has neither timeouts nor next_observations, so nothing shows where a time "
            "limit reset the env. Give max_episode_steps: the env's limit, or inf if it has none"
        )
    if limit is None or limit == math.inf:
        return np.zeros_like(terminated)
    rows = np.arange(1, len(terminated) + 1)
    last_terminal = np.maximum.accumulate(np.concatenate([[0], (rows * terminated)[:-1]]))
    timeouts: Array = (rows - last_terminal) % arguments.integer("max_episode_steps", limit) == 0
    return timeouts


def _add_rows(
    buffer: Buffer,
    columns: dict[str, Nest],
    rows: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
) -> None:
    row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves(columns))
    size = max(RUN_BYTES // max(row_bytes, 1), 1)

    def read(nest: Nest, at: Array) -> Nest:
        """HDF5 is quick for a slice, and slow for a list of rows."""
        return map_leaves(lambda leaf: leaf[at.min() : at.max() + 1][at - at.min()], nest)

    with progress("importing", len(rows)) as advance:
        for start in range(0, len(rows), size):
            at = rows[start : start + size]
            run = read(columns, at)
            obs, action = run.pop("observations"), run.pop("actions")
            next_obs = run.pop("next_observations", None)
            if next_obs is None:
                next_obs = read(columns["observations"], at + ~terminated[at])
            buffer.extend(obs, action, rewards[at], next_obs, terminated[at], truncated[at], **run)
            advance(len(at))
