"""A folder's manifest, which lists the other files and alone is ever replaced."""

import json
import re
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from relive._checkpoint.manifest import check_format, naming_inconsistencies, parse_json
from relive._util import arguments
from relive.errors import CheckpointError

NAME = "relive-manifest.json"
FORMAT, VERSION = "relive checkpoint folder", 2
# A save's files begin with its token. Nothing else in a folder is ever touched.
PART_NAME = re.compile(r"[0-9a-f]{16}-[0-9]+\.relive-(steps|patch|state)")
CLAIM_NAME = re.compile(r"[0-9a-f]{16}\.relive-claim")
MAX_PARTS, MAX_STREAM_NAMES = 1000, 1 << 28


class Part(NamedTuple):
    """A file, with values of some or all of the steps from `first` to `end`."""

    name: str
    first: int
    end: int
    runs: int
    size: int
    checksum: int  # of the file's table of pieces


@dataclass
class FolderManifest:
    save: str  # a random token
    buffer: Any  # the manifest that a single file would have
    streams: int  # how many names have been given to streams
    segments: list[Part]  # the steps, in order
    patches: list[Part]  # what was rewritten after a step was first saved, oldest first
    state: Part | None  # own streams, priorities and dictionaries. None if there is no schema

    @property
    def parts(self) -> list[Part]:
        return [*self.segments, *self.patches, *([self.state] if self.state else [])]

    def to_json(self) -> bytes:
        document = {"format": FORMAT, "version": VERSION, **vars(self)}
        return json.dumps(document | {"checksum": checksum_of(document)}).encode()

    @classmethod
    def from_json(cls, text: bytes) -> "FolderManifest":
        if (document := parse_json(text)) is None:
            raise CheckpointError(f"the file is damaged: {NAME} is cut short, or isn't JSON")
        check_format(document, FORMAT, VERSION)
        with naming_inconsistencies():
            if document.pop("checksum") != checksum_of(document):
                raise CheckpointError(
                    f"the file has been altered: the checksum of {NAME} doesn't match"
                )
            arguments.integer("version", document["version"])
            manifest = cls(
                str(document["save"]),
                document["buffer"],
                arguments.integer("streams", document["streams"], 0, MAX_STREAM_NAMES),
                [_part(*entry) for entry in document["segments"]],
                [_part(*entry) for entry in document["patches"]],
                None if document["state"] is None else _part(*document["state"]),
            )
            arguments.integer("the number of files", len(manifest.parts), 0, MAX_PARTS)
        return manifest


def checksum_of(document: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(document, sort_keys=True).encode())


def _part(name: str, *numbers: int) -> Part:
    if not PART_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is no name for a checkpoint's file")
    return Part(name, *(arguments.integer(name, number, 0, 2**62) for number in numbers))
