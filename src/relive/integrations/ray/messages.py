"""What travels between a handle and the shards."""

from typing import Any, NamedTuple

import numpy as np

from relive import Schema
from relive.integrations._internal import Array

# An id is the shard's restarts, and in the bits below, its own id * shards + its number.
ID_BITS = 48


def split_ids(ids: Array, shards: int) -> tuple[Array, Array, Array]:
    """Each id's shard, that shard's restarts at the time, and its own id."""
    local, shard = np.divmod(ids % (1 << ID_BITS), shards)
    return shard, ids >> ID_BITS, local


class Chunk(NamedTuple):
    """Steps of one writer for one shard."""

    writer_id: int
    number: int  # counts up, so that a chunk that comes twice is added once
    schema: Schema
    columns: dict[str, Any]
    streams: Array
    priorities: Array  # NaN where none was given
    ends: dict[int, list[int | None]]  # the streams whose episodes end before each row
    is_last: bool


class ShardStatus(NamedTuple):
    """It comes with every reply, so that any caller learns of a loss."""

    restarts: int
    added: int
    restored: int  # how many of those came from the checkpoint
    origin: str


class Reply(NamedTuple):
    status: ShardStatus
    warnings: list[str]
    result: Any


class ShardDraw(NamedTuple):
    """A shard's part of a draw. A step's chance is its mass over the total of all the shards."""

    total: float
    drawn: Any = None  # a batch's values or a list of them, or else the reason why there is none
    masses: Array | None = None  # of the rows, under priorities
    least: float = 0.0  # in the shard, under normalize="buffer"


def count_steps(drawn: Any, rows: slice = slice(None)) -> int:
    """The steps in some rows of a batch, or in some of a list of episodes. Padding is no step."""
    if isinstance(drawn, list):
        return sum(len(episode["id"]) for episode in drawn[rows])
    return int(np.count_nonzero(drawn["id"][rows] >= 0))
