"""Storage whose frames are compressed. The codec runs outside the kernel's lock."""

import weakref
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from relive import _kernel
from relive.casting import Array
from relive.nests import Nest, leaves, map_leaves
from relive.storage.codec import Codec
from relive.storage.footprint import warn_if_too_large
from relive.storage.host import Storage
from relive.storage.interface import ConvertingPen, Pen, Quantity, Read, Rows, Take, View
from relive.storage.layout import Channel

# How well frames compress is known only once some are stored.
STEPS_TO_JUDGE_BY = 1000


class CompressedStorage(Storage):
    _codecs: dict[Channel, Codec] | None = None
    _judged = False

    def codecs(self, first_frames: Iterable[bytes] = ()) -> dict[Channel, Codec]:
        """Empty until the first write, whose frames become the dictionaries."""
        if self._codecs is None:
            settled = self.store.settle_dictionary(b"".join(first_frames))
            if not settled:
                return {}
            channels = self.layout.channels
            bounds = pairwise(accumulate((c.stack.frame_bytes for c in channels), initial=0))
            self._codecs = {
                channel: Codec(settled[start:end])
                for channel, (start, end) in zip(channels, bounds, strict=True)
            }
        return self._codecs

    def pen(self) -> Pen:
        return _CompressingPen(self, super().pen())

    def judge_size(self) -> None:
        if not self._judged and (size := self.store.size()) >= STEPS_TO_JUDGE_BY:
            self._judged = True
            warn_if_too_large(self.layout, self.settings, self.store.frame_bytes() / size)

    def _prepare(self, takes: Nest) -> Read:
        channel_of = self.layout.channel_of

        def as_numbers(take: Take) -> Take:
            framed = take.what in channel_of
            return Take(take.rows, take.what, Quantity.FRAME_NUMBERS) if framed else take

        # `obs` and `next_obs` share most frames, and a channel's table has each only once.
        channels = {channel_of[take.what] for take in leaves(takes) if take.what in channel_of}
        tables = {
            channel: tuple(
                Take(Rows.FIRST, channel.obs, part)
                for part in (Quantity.FRAME_DATA, Quantity.FRAME_SIZES)
            )
            for channel in channels
        }
        return _DecodingRead(self, takes, super()._prepare((map_leaves(as_numbers, takes), tables)))


class _DecodingRead:
    def __init__(self, storage: CompressedStorage, takes: Nest, read: Read) -> None:
        self._storage, self._takes, self._read = weakref.proxy(storage), takes, read

    def __call__(
        self, steps: int | Array, n_step: int, gamma: float, beta: float, view: View
    ) -> Nest:
        values, tables = self._read(steps, n_step, gamma, beta, view)
        codecs, channel_of = self._storage.codecs(), self._storage.layout.channel_of
        frames = {
            channel: (codecs[channel].decode(data, len(sizes)) if len(sizes) else data, len(sizes))
            for channel, (data, sizes) in tables.items()
        }

        def stacked(take: Take, numbers: Array) -> Any:
            if (channel := channel_of.get(take.what)) is None:
                return numbers
            joined = _kernel.join_frames(*frames[channel], numbers, *channel.stack)
            return joined.view(channel.obs.dtype).reshape(numbers.shape[:-1] + channel.obs.shape)

        return map_leaves(stacked, self._takes, values)


class _CompressingPen(ConvertingPen):
    """Remembers each stream's newest frames, so that a frame is compressed only once.

    Equal frames compress to equal bytes, so the kernel shares and compares them as it does others.
    """

    def __init__(self, storage: CompressedStorage, pen: Pen) -> None:
        super().__init__(pen)
        self._storage = storage
        self._newest: dict[tuple[Channel, int], tuple[list[bytes], list[bytes]]] = {}

    def write(
        self,
        count: int,
        leaves: list[Any],
        streams: Array,
        priorities: Array | None,
        marks: Array | None = None,
    ) -> int:
        layout, leaves = self._storage.layout, list(leaves)
        columns = {
            c: (layout.column_of[c.obs], layout.column_of[c.next_obs]) for c in layout.channels
        }
        stacks = {
            channel: (channel.stack.view(leaves[obs]), channel.stack.view(leaves[next_obs]))
            for channel, (obs, next_obs) in columns.items()
            if not isinstance(leaves[obs], tuple)  # a checkpoint's frames are compressed already
        }
        codecs = self._storage.codecs(next_obs[0, -1].tobytes() for _, next_obs in stacks.values())
        stream_of_row = streams.ravel().tolist() * (count // streams.size)
        for channel, both in stacks.items():
            obs, next_obs = columns[channel]
            leaves[obs], leaves[next_obs] = self._encode(
                channel, codecs[channel], stream_of_row, *both
            )
        first = self._pen.write(count, leaves, streams, priorities, marks)
        self._storage.judge_size()
        return first

    def _encode(
        self, channel: Channel, codec: Codec, streams: list[int], obs: Array, next_obs: Array
    ) -> tuple[Any, Any]:
        """Both columns as the kernel takes frames: their bytes, starts and sizes."""
        depth, encoded = channel.stack.frames, []
        for row, stream in enumerate(streams):
            known, compressed = map(list, self._newest.get((channel, stream), ([], [])))
            for frame in (*obs[row], *next_obs[row]):
                raw = frame.tobytes()
                known.append(raw)
                index = known.index(raw)
                compressed.append(
                    compressed[index] if index < len(compressed) else codec.encode(raw)
                )
            encoded += compressed[-2 * depth :]
            self._newest[channel, stream] = known[-depth:], compressed[-depth:]
        data = np.frombuffer(b"".join(encoded), np.uint8)
        sizes = np.fromiter(map(len, encoded), np.int64)
        starts, sizes = (a.reshape(-1, 2, depth) for a in (sizes.cumsum() - sizes, sizes))
        return (data, starts[:, 0].copy(), sizes[:, 0].copy()), (
            data,
            starts[:, 1].copy(),
            sizes[:, 1].copy(),
        )
