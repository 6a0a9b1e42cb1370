"""What a storage and its checkpoints hand to each other."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from relive import _kernel
from relive._core.row_format import FrameField
from relive._util.casting import Array
from relive.schema import Field

Dictionaries: TypeAlias = dict[FrameField, list[bytes]]  # the frames of each codec's dictionary

REMEMBERED_SAVES = 16


class SeparateFrames(NamedTuple):
    """A field's values as frames or items, each of which is `data[start : start + size]`."""

    data: Array
    starts: Array
    sizes: Array


class FramesInFile(Protocol):
    """One field's frames in an open checkpoint. `numbers` are the bytes of an array of int64."""

    dictionary: list[bytes]

    def sizes(self, numbers: Array) -> Array: ...
    def stored(self, numbers: Array) -> Array:
        """The frames end to end, compressed if they are so in the file."""

    def decode(self, numbers: Array, count: int) -> Array: ...
    def close(self) -> None: ...


class SavedSteps(NamedTuple):
    """A run of a checkpoint's steps."""

    values: dict[Field, Array | SeparateFrames]
    streams: Array
    is_first: Array
    ends: Array  # uint8: the bits `IS_LAST`, `IS_CUT` and `LACKS_NEXT_OBS`
    priorities: Array | None  # int64: the bits of each, with the sign set if it is explicit
    usage: Array | None = None  # int64: the uses of each, with bit 31 set if it is retired


def pack_ends(is_last: Array, is_cut: Array, lacks_next_obs: Array | None = None) -> Array:
    """The `ends` of steps, from arrays of bools."""
    ends = is_last * np.uint8(_kernel.IS_LAST) | is_cut * np.uint8(_kernel.IS_CUT)
    if lacks_next_obs is not None:
        ends |= lacks_next_obs * np.uint8(_kernel.LACKS_NEXT_OBS)
    return np.asarray(ends, np.uint8)


class StreamNames(NamedTuple):
    """The numbers that streams have in a checkpoint's folder, which outlast each save."""

    of_stream: Sequence[int] = ()  # the name plus 1, by the kernel's number. 0 is no name yet
    issued: int = 0


class Base(NamedTuple):
    """What a buffer needs to know of an incremental save, to add to it."""

    epoch: int  # the save lacks the rewrites of this epoch and of later ones
    names: StreamNames


class Bases(dict[str, Base]):
    """The latest incremental saves that a buffer has made or was loaded from, by their tokens.

    A save with any other token is another buffer's, or from another future of this one.
    """

    def add(self, token: str, base: Base) -> None:
        self[token] = base
        for oldest in list(self)[:-REMEMBERED_SAVES]:
            self.pop(oldest, None)
