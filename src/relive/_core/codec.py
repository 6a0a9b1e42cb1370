"""Lossless compression of frames with Zstandard. The kernel just sees shorter frames."""

import threading
from typing import Any

from relive import _kernel
from relive._util.casting import Array
from relive.errors import CheckpointError, needs

with needs("zstandard", "compress"):
    import zstandard

LEVEL = 1
FIRST_TRIAL = 16  # frames
MIN_GAIN = 128  # bytes a frame


class Codec(threading.local):
    """For frames of one size. Each thread gets contexts of its own, as Zstandard requires."""

    def __init__(self, dictionary: bytes, frame_bytes: int) -> None:
        self.dictionary, self.frame_bytes = dictionary, frame_bytes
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


class AdaptiveCodec:
    """The codec of one frame field of a store, whose dictionary is made of the frames themselves.

    Most of a game's screen never changes, so with an earlier frame as its dictionary a frame takes
    a fraction of the room. The first frame serves at first, but may be a blank or a title screen.
    So each time the count of frames doubles, the frame of the last doubling is tried, and joins the
    dictionary if it halves the size.
    """

    def __init__(self, store: _kernel.Store, field: int, frame_bytes: int) -> None:
        self._store, self._field, self._frame_bytes = store, field, frame_bytes
        self._codec = Codec(b"", frame_bytes)
        self._encoded, self._next_trial, self._candidate = 0, 0, b""

    def encode(self, frame: bytes) -> bytes:
        if self._encoded >= self._next_trial:
            self._adapt(frame)
        self._encoded += 1
        return self._codec.encode(frame)

    def decode(self, data: Any, count: int) -> Array:
        return self._current().decode(data, count)

    def _current(self) -> Codec:
        """Another process may have lengthened the dictionary."""
        size = self._store.dictionary_frames(self._field) * self._frame_bytes
        if size != len((codec := self._codec).dictionary):
            codec = self._codec = Codec(self._store.dictionary(self._field), self._frame_bytes)
        return codec

    def _adapt(self, frame: bytes) -> None:
        codec = self._current()
        if not codec.dictionary:
            self._store.prepend_to_dictionary(self._field, frame)
        elif self._candidate:
            tried = Codec(self._candidate + codec.dictionary, self._frame_bytes)
            before, after = len(codec.encode(frame)), len(tried.encode(frame))
            if before - after >= max(after, MIN_GAIN):
                self._store.prepend_to_dictionary(self._field, self._candidate)
        self._current()
        self._candidate, self._next_trial = frame, max(2 * self._encoded, FIRST_TRIAL // 2)
