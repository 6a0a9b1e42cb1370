"""Lossless compression of frames with Zstandard. The kernel just sees shorter frames."""

import threading
from typing import Any

from relive import _kernel
from relive._util.casting import Array
from relive.errors import CheckpointError, needs

with needs("zstandard", "compress"):
    import zstandard

LEVEL = 1


class Codec(threading.local):
    """Compresses frames of one size. Each thread gets contexts of its own, as Zstandard requires.

    The dictionary is the first frame stored. Most of a game's screen never changes, so with it a
    frame takes a fraction of the room.
    """

    def __init__(self, dictionary: bytes) -> None:
        self.frame_bytes = len(dictionary)
        content = zstandard.ZstdCompressionDict(
            dictionary, dict_type=zstandard.DICT_TYPE_RAWCONTENT
        )
        self.encode = zstandard.ZstdCompressor(LEVEL, dict_data=content).compress
        self._decompressor = zstandard.ZstdDecompressor(dict_data=content)

    def decode(self, data: Any, count: int) -> Array:
        """The bytes of `count` frames, whose compressed forms lie end to end in `data`.

        Only a checkpoint that was put together by hand can bring in frames that don't decode.
        """
        frames = _kernel.empty_bytes(count * self.frame_bytes)
        try:
            with self._decompressor.stream_reader(data, read_across_frames=True) as reader:
                whole = not count or (reader.readinto(frames) == len(frames) and not reader.read(1))
        except zstandard.ZstdError as error:
            raise CheckpointError(f"a compressed frame is damaged: {error}") from error
        if not whole:
            raise CheckpointError("a compressed frame has the wrong size")
        return frames
