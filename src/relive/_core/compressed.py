"""Storage whose frames are compressed. The codec runs outside the kernel's lock."""

from relive import _kernel
from relive._core.codec import AdaptiveCodec
from relive._core.columns import restore_columns
from relive._core.footprint import warn_if_too_large
from relive._core.frame_reads import prepare_decoding_read
from relive._core.memory import Files
from relive._core.outputs import Read
from relive._core.row_format import RowFormat
from relive._core.saved import Dictionaries, SavedSteps, SeparateFrames
from relive._core.settings import Settings
from relive._core.storage import NewSteps, RowWriter, Storage, StorageWriter
from relive._util.nests import Nest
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
        decoders = {framed: codec.decode for framed, codec in self._codecs.items()}
        return prepare_decoding_read(self.store, self.row_format, plan, needs_next_obs, decoders)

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
