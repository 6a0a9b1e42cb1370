"""Makes one batch of the episodes that the shards have sent."""

from typing import Any

import numpy as np

from relive import Batch
from relive.integrations._internal import MAX_BATCH_BYTES, Array, leaves, map_leaves, padded_length


def pad_episodes(episodes: list[dict[str, Any]], length: int | None) -> Batch:
    lengths = np.array([[len(episode["id"])] for episode in episodes])
    width = padded_length(int(lengths.max()), length)
    steps = len(episodes) * width
    if steps * sum(array[0].nbytes for array in leaves(episodes[0])) > MAX_BATCH_BYTES:
        raise ValueError(
            f"a batch of {steps:,} steps is past the limit of {MAX_BATCH_BYTES >> 30} GiB"
        )

    def padded(*arrays: Array) -> Array:
        rows = np.zeros((len(arrays), width, *arrays[0].shape[1:]), arrays[0].dtype)
        for row, array in zip(rows, arrays, strict=True):
            row[: len(array)] = array
        return rows

    values, time = map_leaves(padded, *episodes), np.arange(width)
    values.pop("probability", None)
    values["valid"], values["is_last"] = time < lengths, time == lengths - 1
    values["is_first"] = values["valid"] & (time == 0)
    values["id"][time >= lengths] = -1
    values["anchor_id"], values["weight"] = values["id"][:, 0].copy(), values["weight"][:, 0].copy()
    return Batch(values)
