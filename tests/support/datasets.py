"""Five made-up rows in each layout, and a short way to write the steps that they should give."""

import json

import h5py
import numpy as np
import pyarrow as pa
from pyarrow import parquet

OBS, ACTIONS, REWARDS = np.float32([0, 1, 2, 7, 8]), np.arange(5), np.float32([1, 2, 3, 4, 5])
FINAL_OBS_LOST = "0 0 1 1, 1 1 2 2 X, 7 3 4 8, 8 4 5 8 T"
FINAL_OBS_KEPT = "0 0 1 1, 1 1 2 2, 2 2 3 3 X, 7 3 4 8, 8 4 5 9 T"


def steps_of(buffer):
    """Each as "obs action reward next_obs", and T if it terminated or X if it was truncated."""
    batch = buffer.get(buffer.ids())
    ends = np.where(batch.terminated, " T", np.where(batch.truncated, " X", ""))
    columns = [batch[key] for key in ("obs", "action", "reward", "next_obs")]
    columns = [next(iter(c.values())) if isinstance(c, dict) else c for c in columns]
    rows = np.stack([column.reshape(batch.size, -1)[:, 0] for column in columns], 1)
    return ", ".join(
        " ".join(f"{x:g}" for x in row) + end for row, end in zip(rows, ends, strict=True)
    )


def five_rows(**columns):
    rows = {"observations": OBS, "actions": ACTIONS, "rewards": REWARDS} | columns
    return {name: np.asarray(column) for name, column in rows.items() if column is not None}


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array
    return path


def npz(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **arrays)
    return path


def lerobot(folder, columns, files=((0, 5),), features=None):
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps({"features": features or {}}))
    table = pa.table({"episode_index": [0, 0, 0, 1, 1], "frame_index": [0, 1, 2, 0, 1]} | columns)
    (chunk := folder / "data/chunk-000").mkdir(parents=True)
    for number, (start, end) in enumerate(files):
        parquet.write_table(table[start:end], chunk / f"episode_{9 + number}.parquet")
    return folder
