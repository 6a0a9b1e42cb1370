"""Storage whose frames are compressed. The codec runs outside the kernel's lock."""

from dataclasses import replace
from typing import Any

from relive import _kernel
from relive._core.codec import AdaptiveCodec
from relive._core.columns import prepare_read, restore_columns
from relive._core.footprint import warn_if_too_large
from relive._core.memory import Files
from relive._core.outputs import AnyRows, Output, OutputKind, Read, RowRule, RowSet
from relive._core.row_format import RowFormat
from relive._core.saved import Dictionaries, SavedSteps, SeparateFrames
from relive._core.settings import Settings
from relive._core.storage import NewSteps, RowWriter, Storage, StorageWriter, undoing_on_error
from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.schema import Schema

# How well frames compress is known only once some are stored.
STEPS_BEFORE_SIZE_CHECK = 1000


class CompressedStorage(Storage):
    def __init__(
        self, schema: Schema, settings: Settings, row_format: RowFormat, files: Files
    ) -> None:
        super().__init__(schema, settings, row_format, files)
        self._codecs = {
            framed: AdaptiveCodec(self.store, number, framed.stack.frame_bytes)
            for number, framed in enumerate(self.row_format.frame_fields)
        }
        self._size_checked, self._cache = False, _kernel.FrameCache()

    def writer(self, streams: _kernel.Streams) -> StorageWriter:
        return _CompressingWriter(self, streams)

    def counts(self) -> dict[str, int]:
        counts = super().counts()
        counts["nbytes"] += self._cache.nbytes
        return counts

    def dictionaries(self) -> Dictionaries:
        found = {}
        for number, framed in enumerate(self.row_format.frame_fields):
            content, size = self.store.dictionary(number), framed.stack.frame_bytes
            found[framed] = [content[at : at + size] for at in range(0, len(content), size)]
        return found

    def begin_restore(
        self, first_id: int, first_slot: int, dictionaries: Dictionaries
    ) -> _kernel.Restorer:
        for number, framed in enumerate(self.row_format.frame_fields):
            for frame in reversed(dictionaries.get(framed, [])):
                self.store.prepend_to_dictionary(number, frame)
        return super().begin_restore(first_id, first_slot, dictionaries)

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None:
        is_compressed = isinstance(
            steps.values[self.row_format.frame_fields[0].obs], SeparateFrames
        )
        restore_columns(
            restorer, self.row_format, steps, None if is_compressed else self._compressor()
        )
        self._check_size()

    def _prepare_read(self, plan: Nest, deliver: bool, needs_next_obs: bool) -> Read:
        frame_field_of, codecs = self.row_format.frame_field_of, self._codecs

        def as_numbers(output: Output) -> Output:
            if output.what not in frame_field_of:
                return output
            return replace(output, form=OutputKind.FRAME_NUMBERS)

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
            self.store, self.row_format, (map_leaves(as_numbers, plan), tables), needs_next_obs
        )

        def read(steps: AnyRows, n_step: int, gamma: float, beta: float, rule: RowRule) -> Nest:
            values, tables = read_kernel(steps, n_step, gamma, beta, rule)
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

        return undoing_on_error(self.store, read)

    def _compressor(self) -> _kernel.FrameCompressor:
        codecs = list(self._codecs.values())
        return _kernel.FrameCompressor(
            lambda field, frame: codecs[field].encode(frame),
            lambda field, data: codecs[field].decode(data, 1).tobytes(),
            self._cache,
        )

    def _check_size(self) -> None:
        if not self._size_checked and (size := self.store.size()) >= STEPS_BEFORE_SIZE_CHECK:
            self._size_checked = True
            warn_if_too_large(self.row_format, self.settings, self.store.frame_bytes() / size)


class _CompressingWriter(RowWriter):
    def __init__(self, storage: CompressedStorage, streams: _kernel.Streams) -> None:
        super().__init__(storage.row_format, streams, storage._compressor())
        self._storage = storage

    def write(self, steps: NewSteps) -> int:
        first = super().write(steps)
        self._storage._check_size()
        return first
