"""Makes one batch of the episodes that the shards have sent."""

from typing import Any

import numpy as np

from relive import Batch
from relive.integrations._internal import (
    check_batch_size,
    concatenate,
    leaves,
    map_leaves,
    padded_length,
    spread,
)


def pad_episodes(episodes: list[dict[str, Any]], length: int | None) -> Batch:
    lengths = np.array([[len(episode["id"])] for episode in episodes])
    width = padded_length(int(lengths.max()), length)
    steps = len(episodes) * width
    arrays = (leaf for leaf in leaves(episodes[0]) if isinstance(leaf, np.ndarray))
    check_batch_size(steps, sum(array[:1].nbytes for array in arrays))

    time = np.arange(width)
    values = map_leaves(lambda *parts: spread(concatenate(*parts), time < lengths), *episodes)
    values.pop("probability", None)
    values["valid"], values["is_last"] = time < lengths, time == lengths - 1
    values["is_first"] = values["valid"] & (time == 0)
    values["id"][time >= lengths] = -1
    values["anchor_id"], values["weight"] = values["id"][:, 0].copy(), values["weight"][:, 0].copy()
    return Batch(values)
