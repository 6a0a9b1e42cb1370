"""Storage whose frames are compressed. The codec runs outside the kernel's lock."""

import math
from collections.abc import Mapping
from typing import Any

from relive import _kernel
from relive._schema.fields import convert_step
from relive._storage.codec import AdaptiveCodec
from relive._storage.columns import fast_writer, prepare_read, restore_columns
from relive._storage.footprint import warn_if_too_large
from relive._storage.kernel_backed import KernelBacked, NumpyBatches, undoing_on_error
from relive._storage.layout import Layout
from relive._storage.memory import Files
from relive._storage.protocol import (
    Dictionaries,
    Output,
    OutputKind,
    Read,
    RowSet,
    SavedSteps,
    SeparateFrames,
    StorageWriter,
    View,
)
from relive._storage.settings import Settings
from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.schema import Schema

# How well frames compress is known only once some are stored.
STEPS_BEFORE_SIZE_CHECK = 1000


class CompressedStorage(KernelBacked, NumpyBatches):
    def __init__(self, schema: Schema, settings: Settings, layout: Layout, files: Files) -> None:
        super().__init__(schema, settings, layout, files)
        self._codecs = {
            framed: AdaptiveCodec(self._store, number, framed.stack.frame_bytes)
            for number, framed in enumerate(self.frame_fields)
        }
        self._size_checked = False

    def writer(self, streams: _kernel.Streams) -> StorageWriter:
        return _CompressingWriter(self, streams)

    def dictionaries(self) -> Dictionaries:
        found = {}
        for number, framed in enumerate(self.frame_fields):
            content, size = self._store.dictionary(number), framed.stack.frame_bytes
            found[framed] = [content[at : at + size] for at in range(0, len(content), size)]
        return found

    def begin_restore(
        self, first_id: int, first_slot: int, dictionaries: Dictionaries
    ) -> _kernel.Restorer:
        for number, framed in enumerate(self.frame_fields):
            for frame in reversed(dictionaries.get(framed, [])):
                self._store.prepend_to_dictionary(number, frame)
        return super().begin_restore(first_id, first_slot, dictionaries)

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None:
        is_compressed = isinstance(steps.values[self.frame_fields[0].obs], SeparateFrames)
        restore_columns(
            restorer, self._layout, steps, None if is_compressed else self._compressor()
        )
        self._check_size()

    def _prepare(self, plan: Nest, deliver: bool) -> Read:
        frame_field_of, codecs = self._layout.frame_field_of, self._codecs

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
        read_kernel = prepare_read(
            self._store, self._layout, (map_leaves(as_numbers, plan), tables)
        )

        def read(steps: int | Array, n_step: int, gamma: float, beta: float, view: View) -> Nest:
            values, tables = read_kernel(steps, n_step, gamma, beta, view)
            frames = {
                framed: (
                    codecs[framed].decode(data, len(sizes)) if len(sizes) else data,
                    len(sizes),
                )
                for framed, (data, sizes) in tables.items()
            }

            def stacked(output: Output, numbers: Array) -> Any:
                if (framed := frame_field_of.get(output.what)) is None:
                    return numbers
                joined = _kernel.join_frames(*frames[framed], numbers, *framed.stack)
                return joined.view(framed.obs.dtype).reshape(numbers.shape[:-1] + framed.obs.shape)

            return map_leaves(stacked, plan, values)

        return undoing_on_error(self._store, read)

    def _compressor(self) -> _kernel.FrameCompressor:
        codecs = list(self._codecs.values())
        return _kernel.FrameCompressor(
            lambda field, frame: codecs[field].encode(frame),
            lambda field, data: codecs[field].decode(data, 1).tobytes(),
        )

    def _check_size(self) -> None:
        if not self._size_checked and (size := self.size()) >= STEPS_BEFORE_SIZE_CHECK:
            self._size_checked = True
            warn_if_too_large(self._layout, self.settings, self.frame_bytes() / size)


class _CompressingWriter:
    def __init__(self, storage: CompressedStorage, streams: _kernel.Streams) -> None:
        self._storage, self._streams, self._compressor = storage, streams, storage._compressor()
        self.fast_path = fast_writer(storage._layout, streams, self._compressor)

    def write(
        self, step: Mapping[str, Any], rows: tuple[int, ...], streams: Array, priorities: Any
    ) -> int:
        storage = self._storage
        arrays = storage._layout.in_write_order(convert_step(storage.fields, step, rows))
        first = _kernel.write(
            self._streams, math.prod(rows), arrays, streams, priorities, None, self._compressor
        )
        storage._check_size()
        return first
