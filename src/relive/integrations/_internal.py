"""What an integration may use of a buffer's insides.

It is not public. Beside it and the public API, an integration may import the helpers that know
nothing of buffers (`_util`, `_combine`, `ragged`), and the bases of sources, writers and views.
`make lint` refuses any other import, so a change to the core has only this file to keep working.
"""

from pathlib import Path
from typing import Any

import numpy as np

from relive import _kernel
from relive._checkpoint.loading import Loader
from relive._checkpoint.reading import opened
from relive._core.copying import read_stored
from relive._core.footprint import index_bytes
from relive._core.outputs import Output, OutputKind, RowSet
from relive._core.row_format import RowFormat
from relive._schema.fields import convert_step, match_fields
from relive._schema.items import is_text, to_texts
from relive._util.casting import Array
from relive.buffer import Buffer
from relive.schema import STEP_KEYS, Schema
from relive.writer import Writer

__all__ = [
    "STEP_KEYS",
    "add_in_mid_episode",
    "bytes_when_full",
    "convert_step",
    "count_drawable",
    "draw_goal_ids",
    "is_text",
    "match_fields",
    "options_of",
    "options_of_checkpoint",
    "settle_schema",
    "steps_as_added",
    "to_texts",
    "try_add_where",
    "wait_for_saves",
]


def options_of(buffer: Buffer) -> dict[str, Any]:
    """The constructor's arguments for an empty buffer like this one, but for the schema."""
    return dict(vars(buffer._core.settings))


def options_of_checkpoint(path: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments for the buffer that `Buffer.load` would give."""
    with opened(path) as container:
        return Loader(container, overrides).options


def bytes_when_full(options: dict[str, Any]) -> int:
    """The memory that `Buffer(**options)` is known to need, with one new frame for each step.

    Compressed frames count for nothing, since their size isn't known. Nor do steps on a disk.
    """
    schema = options.get("schema")
    if not isinstance(schema, Schema) or options.get("scratch_dir") is not None:
        return 0
    unbuilt: dict[str, Any] = options | {"schema": None, "compress": False}
    settings = Buffer(**unbuilt)._core.settings
    settings.compress = bool(options.get("compress"))
    row = RowFormat(schema, settings)
    frames = 0 if settings.compress else sum(f.stack.frame_bytes for f in row.frame_fields)
    return settings.capacity * (row.row_bytes + frames + index_bytes(settings))


def settle_schema(buffer: Buffer, schema: Schema, steps: dict[str, Any], count: int) -> None:
    """Gives a buffer its schema late. The first `count` steps serve its warnings as an example."""
    buffer._core.storage = buffer._core.build(schema, convert_step(schema.fields, steps, (count,)))


def try_add_where(writer: Any, step: tuple[Any, ...], extras: dict[str, Any], mask: Array) -> bool:
    """`add_batch` of the rows that `mask` selects, each on the stream of its number.

    Returns False, having done nothing, unless the kernel takes the values as they are.
    """
    return (
        type(writer) is Writer
        and writer._writer.fast_path.try_add_where(*step, extras, mask, None) is not None
    )


def add_in_mid_episode(writer: Any, step: tuple[Any, ...], extras: dict[str, Any]) -> None:
    """`add` of a step whose flag stops windows, and doesn't end its episode."""
    writer._writer.write("add", step, extras, 0, None, np.zeros(1, np.uint8))


def steps_as_added(buffer: Buffer, ids: Array) -> tuple[dict[str, Any], Array | None]:
    """The steps' fields, and the `ends` with which to write them if their flags don't tell all."""
    values, ends = read_stored(buffer._core.require(), ids)
    is_flagged = values["terminated"] | values["truncated"]
    ends = np.where(is_flagged, ends & (_kernel.IS_LAST | _kernel.LACKS_NEXT_OBS), np.uint8(0))
    return values, ends if (ends[is_flagged] != _kernel.IS_LAST).any() else None


def count_drawable(buffer: Buffer, needs_next_obs: bool, episodes: bool) -> int:
    storage = buffer._core.if_built()
    return storage.store.count_drawable(needs_next_obs, episodes) if storage else 0


def draw_goal_ids(buffer: Buffer, ids: Array, strategy: str) -> Array:
    """For each step, the one whose outcome `Hindsight` would take as its goal."""
    rule = _kernel.GoalRule(_kernel.GoalStrategy[strategy], 1)
    goals: Array = buffer._core.require().reader(_goal_ids)(ids, 1, 0.0, 0.0, rule)
    return goals


def _goal_ids(storage: object) -> Output:
    return Output(RowSet.GOAL, OutputKind.ID)


def wait_for_saves(buffer: Buffer) -> None:
    with buffer._core.turn:
        pass
