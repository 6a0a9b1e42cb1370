"""All that an integration may use of the core, beyond the public API.

It is not public itself. `make lint` refuses any other import of the core's private parts, so a
change to those has only this file to keep working.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from relive._checkpoint.atomic import replace_file
from relive._checkpoint.loading import Loader
from relive._checkpoint.reading import opened
from relive._kernel import CAN_SHARE, copy_array, neither, replace_rows
from relive._schema.fields import convert_step, match_fields
from relive._schema.items import is_text, to_texts
from relive._storage.collection_checks import ALIASED, RESET_ROWS
from relive._storage.footprint import index_bytes
from relive._storage.layout import Layout
from relive._util import arguments
from relive._util.background import in_background
from relive._util.casting import (
    Array,
    natural_dtype,
    same_but_for_unit_axes,
    to_array,
    to_dtype,
    to_flags,
    to_floats,
    to_ids,
)
from relive._util.nests import format_path, leaves, map_leaves
from relive._util.prefetch import Batches, draw_ahead
from relive._util.shares import split_by_shares
from relive._util.system import on_fork, sync_file, sync_folder
from relive.buffer import Buffer
from relive.ragged import concatenate, spread, take_rows
from relive.samplers.base import resolve_beta
from relive.schema import STEP_KEYS, Schema
from relive.views.episodes import padded_length
from relive.views.nstep import RewardTransform
from relive.views.plans import check_batch_size, field_names
from relive.writer import Writer

__all__ = [
    "CAN_SHARE",
    "STEP_KEYS",
    "Array",
    "Batches",
    "RewardTransform",
    "arguments",
    "bytes_when_full",
    "check_batch_size",
    "check_terminations",
    "concatenate",
    "convert_step",
    "copy_array",
    "draw_ahead",
    "field_names",
    "format_path",
    "in_background",
    "is_text",
    "leaves",
    "map_leaves",
    "mark_draws",
    "match_fields",
    "natural_dtype",
    "neither",
    "on_fork",
    "options_of",
    "options_of_checkpoint",
    "padded_length",
    "replace_file",
    "replace_rows",
    "resolve_beta",
    "same_but_for_unit_axes",
    "settle_schema",
    "skip_check_for_reset_rows",
    "skip_collection_checks",
    "split_by_shares",
    "spread",
    "sync_file",
    "sync_folder",
    "take_rows",
    "to_array",
    "to_dtype",
    "to_flags",
    "to_floats",
    "to_ids",
    "to_texts",
    "try_add_where",
    "wait_for_saves",
]


def options_of(buffer: Buffer) -> dict[str, Any]:
    """The constructor's arguments for an empty buffer like this one, but for the schema."""
    return dict(vars(buffer._lazy.settings))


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
    settings = Buffer(**unbuilt)._lazy.settings
    layout = Layout(schema, settings)
    frames = 0 if options.get("compress") else sum(f.stack.frame_bytes for f in layout.frame_fields)
    return settings.capacity * (layout.row_bytes + frames + index_bytes(settings))


def settle_schema(buffer: Buffer, schema: Schema, steps: dict[str, Any], count: int) -> None:
    """Gives a buffer its schema late. The first `count` steps serve its warnings as an example."""
    buffer._lazy.storage = buffer._lazy.build(schema, convert_step(schema.fields, steps, (count,)))


def skip_collection_checks(buffer: Buffer) -> None:
    """For a buffer whose steps go on to another, which will look them over."""
    buffer._lazy.warnings |= {ALIASED, RESET_ROWS}


def skip_check_for_reset_rows(buffer: Buffer) -> None:
    """For an adapter that has warned of them itself, with the remedy that suits its host."""
    buffer._lazy.warnings.add(RESET_ROWS)


def try_add_where(writer: Any, step: tuple[Any, ...], extras: dict[str, Any], mask: Array) -> bool:
    """`add_batch` of the rows that `mask` selects, each on the stream of its number.

    Returns False, having done nothing, unless the kernel takes the values as they are.
    """
    return (
        type(writer) is Writer
        and writer._writer.fast_path.try_add_where(*step, extras, mask, None) is not None
    )


def check_terminations(buffer: Buffer, ids: Array, terminated: Array) -> None:
    """Raises if `buffer.update` would refuse these flags, one for each id."""
    if storage := buffer._lazy.if_built():
        storage.check_terminations(ids, terminated)


def wait_for_saves(buffer: Buffer) -> None:
    with buffer._saver.turn:
        pass


def mark_draws(buffer: Buffer) -> Callable[[], None]:
    """Returns a function that puts the random state and the sampler back as they are now."""
    if (storage := buffer._lazy.storage) is None:
        return lambda: None
    saved = storage.save_draw_state()
    return lambda: storage.restore_draw_state(saved)
