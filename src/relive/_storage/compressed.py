"""Storage whose frames are compressed. The codec runs outside the kernel's lock."""

import math
import weakref
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from relive import _kernel
from relive._storage.codec import Codec
from relive._storage.columns import prepare_read, restore_columns, update_columns
from relive._storage.footprint import warn_if_too_large
from relive._storage.kernel_backed import KernelBacked, NumpyBatches
from relive._storage.layout import FrameField
from relive._storage.protocol import (
    NoFastPath,
    Output,
    OutputKind,
    Read,
    RowSet,
    SavedSteps,
    SeparateFrames,
    StorageWriter,
    View,
)
from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.schema import Field, convert_step

# How well frames compress is known only once some are stored.
STEPS_BEFORE_SIZE_CHECK = 1000

# For each frame field and stream, the frames of the last `next_obs`: raw, and compressed.
NewestFrames = dict[tuple[FrameField, int], tuple[list[bytes], list[bytes]]]


class CompressedStorage(KernelBacked, NumpyBatches):
    _codecs: dict[FrameField, Codec] | None = None
    _size_checked = False

    def writer(self, streams: _kernel.Streams) -> StorageWriter:
        return _CompressingWriter(self, streams)

    def update(self, ids: Array, values: Mapping[str, Any]) -> int:
        return update_columns(self._store, self._layout, ids, values)

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None:
        values = self._compress(steps.values, steps.streams.tolist(), {})
        restore_columns(restorer, self._layout, steps._replace(values=values))
        self._check_size()

    def _prepare(self, plan: Nest) -> Read:
        frame_field_of = self._layout.frame_field_of

        def as_numbers(output: Output) -> Output:
            if output.what not in frame_field_of:
                return output
            return Output(output.rows, output.what, OutputKind.FRAME_NUMBERS)

        # `obs` and `next_obs` share most frames, and a field's table has each only once.
        tables = {
            framed: tuple(
                Output(RowSet.FIRST, framed.obs, part)
                for part in (OutputKind.FRAME_DATA, OutputKind.FRAME_SIZES)
            )
            for output in leaves(plan)
            if (framed := frame_field_of.get(output.what))
        }
        read = prepare_read(self._store, self._layout, (map_leaves(as_numbers, plan), tables))
        return _DecodingRead(self, plan, read)

    def _get_codecs(self, first_frames: Iterable[bytes] = ()) -> dict[FrameField, Codec]:
        """Empty until the first write, whose frames become the dictionaries."""
        if self._codecs is None:
            self._store.set_dictionary_once(b"".join(first_frames))
            if not (dictionary := self.dictionary()):
                return {}
            sizes = (framed.stack.frame_bytes for framed in self.frame_fields)
            bounds = pairwise(accumulate(sizes, initial=0))
            self._codecs = {
                framed: Codec(dictionary[start:end])
                for framed, (start, end) in zip(self.frame_fields, bounds, strict=True)
            }
        return self._codecs

    def _compress(
        self, values: Mapping[Field, Any], streams: list[int], newest: NewestFrames
    ) -> dict[Field, Any]:
        """`values`, with the frame fields compressed. A checkpoint's may be so already."""
        stacks = {
            framed: [framed.stack.view(values[field]) for field in (framed.obs, framed.next_obs)]
            for framed in self.frame_fields
            if not isinstance(values[framed.obs], SeparateFrames)
        }
        codecs = self._get_codecs(next_obs[0, -1].tobytes() for _, next_obs in stacks.values())
        values = dict(values)
        for framed, (obs, next_obs) in stacks.items():
            values[framed.obs], values[framed.next_obs] = _encode(
                framed, codecs[framed], streams, obs, next_obs, newest
            )
        return values

    def _check_size(self) -> None:
        if not self._size_checked and (size := self.size()) >= STEPS_BEFORE_SIZE_CHECK:
            self._size_checked = True
            warn_if_too_large(self._layout, self.settings, self.frame_bytes() / size)


class _DecodingRead:
    def __init__(self, storage: CompressedStorage, plan: Nest, read: Read) -> None:
        self._storage, self._plan, self._read = weakref.proxy(storage), plan, read

    def __call__(
        self, steps: int | Array, n_step: int, gamma: float, beta: float, view: View
    ) -> Nest:
        values, tables = self._read(steps, n_step, gamma, beta, view)
        codecs, frame_field_of = self._storage._get_codecs(), self._storage._layout.frame_field_of
        frames = {
            framed: (codecs[framed].decode(data, len(sizes)) if len(sizes) else data, len(sizes))
            for framed, (data, sizes) in tables.items()
        }

        def stacked(output: Output, numbers: Array) -> Any:
            if (framed := frame_field_of.get(output.what)) is None:
                return numbers
            joined = _kernel.join_frames(*frames[framed], numbers, *framed.stack)
            return joined.view(framed.obs.dtype).reshape(numbers.shape[:-1] + framed.obs.shape)

        return map_leaves(stacked, self._plan, values)


class _CompressingWriter:
    fast_path = NoFastPath()

    def __init__(self, storage: CompressedStorage, streams: _kernel.Streams) -> None:
        self._storage, self._streams = storage, streams
        self._newest: NewestFrames = {}

    def write(
        self,
        step: Mapping[str, Any],
        rows: tuple[int, ...],
        streams: Array,
        priorities: Array | None,
    ) -> int:
        storage, count = self._storage, math.prod(rows)
        stream_of_row = streams.ravel().tolist() * (count // streams.size)
        values = convert_step(storage.fields, step, rows)
        arrays = storage._layout.in_write_order(
            storage._compress(values, stream_of_row, self._newest)
        )
        first = _kernel.write(self._streams, count, arrays, streams, priorities)
        storage._check_size()
        return first


def _encode(
    framed: FrameField,
    codec: Codec,
    streams: list[int],
    obs: Array,
    next_obs: Array,
    newest: NewestFrames,
) -> list[SeparateFrames]:
    """Compresses each frame only once, by remembering each stream's newest.

    Equal frames compress to equal bytes, so the kernel shares and compares them as it does others.
    """
    depth, encoded = framed.stack.frames, []
    for row, stream in enumerate(streams):
        known, compressed = map(list, newest.get((framed, stream), ([], [])))
        for frame in (*obs[row], *next_obs[row]):
            raw = frame.tobytes()
            known.append(raw)
            index = known.index(raw)
            compressed.append(compressed[index] if index < len(compressed) else codec.encode(raw))
        encoded += compressed[-2 * depth :]
        newest[framed, stream] = known[-depth:], compressed[-depth:]
    data = np.frombuffer(b"".join(encoded), np.uint8)
    sizes = np.fromiter(map(len, encoded), np.int64)
    starts, sizes = (a.reshape(-1, 2, depth) for a in (sizes.cumsum() - sizes, sizes))
    return [SeparateFrames(data, starts[:, half].copy(), sizes[:, half].copy()) for half in (0, 1)]
