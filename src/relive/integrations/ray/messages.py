"""What travels between a handle and the shards."""

from typing import Any, NamedTuple

import numpy as np

from relive import Schema
from relive._combine import IdCodec
from relive._util.casting import Array

# An id's high bits count its shard's restarts. The bits below hold the id that `IdCodec` gives.
ID_BITS = 48


def split_ids(ids: Array, shards: int) -> tuple[Array, Array, Array]:
    """Each id's shard, that shard's restarts at the time, and its own id."""
    shard, local = IdCodec(shards).decode(ids % (1 << ID_BITS))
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
    row_ends: Array | None = None  # where some row's flags don't tell how it ends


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
    values: Any = None  # what the view has read or, with a total of 0, why it couldn't
    steps: Array = np.empty(0, np.int64)  # how many steps each row counts as
    masses: Array | None = None  # of the rows, under priorities
    least: float = 0.0  # the least mass in the shard, under normalize="buffer"
