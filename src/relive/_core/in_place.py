"""Storage whose frames stay in a checkpoint's file. The kernel keeps each frame's number there."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from relive import _kernel
from relive._core.frame_reads import prepare_decoding_read
from relive._core.memory import Files
from relive._core.outputs import Read
from relive._core.row_format import FrameField, RowFormat
from relive._core.saved import Dictionaries, FramesInFile
from relive._core.settings import Settings
from relive._core.storage import Storage
from relive._util.nests import Nest
from relive.schema import Schema


def in_place_format(schema: Schema, settings: Settings) -> RowFormat:
    """To the kernel, a number is just a frame that has been compressed very well.

    A leaf that is too small to compress is also too small to leave in the file.
    """
    return RowFormat(schema, replace(settings, compress=True))


class InPlaceStorage(Storage):
    def __init__(
        self,
        schema: Schema,
        settings: Settings,
        row_format: RowFormat,
        files: Files,
        frames: Mapping[FrameField, FramesInFile],
    ) -> None:
        super().__init__(schema, settings, row_format, files)
        self.frames_in_file = frames

    def writer(self, streams: _kernel.Streams) -> NoReturn:
        raise ValueError(
            "this buffer was opened with in_place=True, and so takes no adds. Load it without "
            "that, or add to another buffer and draw from both with a Mixture"
        )

    def dictionaries(self) -> Dictionaries:
        stored = self.frames_in_file.items() if self.settings.compress else ()
        return {framed: frames.dictionary for framed, frames in stored}

    def close(self) -> None:
        super().close()
        for frames in self.frames_in_file.values():
            frames.close()

    def _prepare_read(self, plan: Nest, deliver: bool, needs_next_obs: bool) -> Read:
        decoders = {framed: frames.decode for framed, frames in self.frames_in_file.items()}
        return prepare_decoding_read(self.store, self.row_format, plan, needs_next_obs, decoders)
