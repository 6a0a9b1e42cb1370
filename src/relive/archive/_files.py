"""What an archive's file has beside its ring."""

import json
from typing import Any

import numpy as np

from relive._checkpoint.container import Container
from relive._checkpoint.manifest import parse_json
from relive._checkpoint.pieces import require
from relive._checkpoint.zip_file import ZipReader
from relive._util.casting import FLOAT64, INT64, UINT8, Array
from relive.archive._shelf import Pieces
from relive.errors import CheckpointError

DTYPES: dict[str, np.dtype[Any]] = {
    "scores": FLOAT64,
    "firsts": INT64,
    "lengths": INT64,
    "settings": UINT8,
}


def attachments(pieces: Pieces, settings: dict[str, Any]) -> dict[str, Array]:
    text = np.frombuffer(json.dumps(settings).encode(), UINT8)
    return {f"archive/{name}": array for name, array in zip(DTYPES, (*pieces, text), strict=True)}


def read_attachments(container: Container) -> tuple[Pieces, Any]:
    if not container.manifest.is_archive or not isinstance(container, ZipReader):
        raise CheckpointError("this is a buffer's checkpoint: use relive.Buffer.load")
    columns = (container.column(f"archive/{name}", dtype, None) for name, dtype in DTYPES.items())
    *arrays, text = (column.read(column.rows) for column in columns)
    pieces = Pieces(*arrays)
    fit = pieces.lengths.sum(dtype=float) <= container.manifest.options["capacity"] // 2
    require(fit, "the archive keeps more steps than its capacity")
    return pieces, parse_json(text.tobytes())
