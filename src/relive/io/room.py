"""Refuses a read whose steps can't fit, before any is stored."""

from typing import Any

from relive._core import memory
from relive._core.footprint import index_bytes
from relive._core.row_format import RowFormat
from relive.buffer import Buffer
from relive.io.pictures import has_pictures
from relive.schema import STEP_KEYS, infer_schema


def require_room(buffer: Buffer, total: int, first_steps: dict[str, Any]) -> None:
    """Counts the least that `total` steps can take. Compressed frames have no known size."""
    settings, storage = buffer._core.settings, buffer._core.storage
    if settings.device is not None:  # a device fails at once, as it takes all that it needs
        return
    examples = {key: value for key, value in first_steps.items() if key not in STEP_KEYS[3:]}
    schema = storage.schema if storage else infer_schema(examples, True, settings.ragged)
    row = RowFormat(schema, settings)
    frames = 0 if settings.compress else sum(f.stack.frame_bytes for f in row.frame_fields)
    step_bytes = row.row_bytes + frames + (0 if settings.scratch_dir else index_bytes(settings))
    count = min(total, settings.capacity)
    room, where = memory.available_bytes(settings.scratch_dir)
    if count * step_bytes <= room:
        return
    remedies = ["scratch_dir= with a folder on a disk that has the room"]
    if has_pictures(examples):
        remedies.insert(0, "a smaller image_size=(height, width)")
    raise ValueError(
        f"these {count:,} steps need {count * step_bytes / 1e9:,.1f} GB, and there is "
        f"{room / 1e9:,.1f} GB {where}. Pass {', or '.join(remedies)}, or keys= with only the "
        "columns that you need"
    )
