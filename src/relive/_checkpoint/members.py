"""The arrays that a checkpoint has, in the order in which the kernel gives them."""

from typing import NamedTuple

from relive._checkpoint.manifest import Manifest, column_name
from relive._core.row_format import FrameField, ItemField
from relive._util.casting import BOOL, FLOAT64, UINT32
from relive.schema import STEP_KEYS, Field

IS_CUT = "is_cut"  # a column that only files whose manifest says so have
FLAGS = ("terminated", "truncated", "is_first", "is_last", IS_CUT)
LINKS = {"stream": UINT32, **dict.fromkeys(FLAGS, BOOL)}
PRIORITIES = {"priority": FLOAT64, "priority_is_explicit": BOOL}
LOG_PARTS = ("references", "ends", "data")


class Log(NamedTuple):
    """The frames or the items of one field."""

    name: str
    depth: int  # entries in one value
    entry_bytes: int | None  # if all have the same, and so there is no `ends`

    @property
    def members(self) -> list[str]:
        parts = (part for part in LOG_PARTS if part != "ends" or self.entry_bytes is None)
        return [f"{self.name}/{part}" for part in parts]


def log_name(field: FrameField | ItemField) -> str:
    return f"{'frames' if isinstance(field, FrameField) else 'items'}/{column_name(field.obs)}"


def dictionary_name(framed: FrameField) -> str:
    return f"{log_name(framed)}/dictionary"


def logs_of(manifest: Manifest) -> list[Log]:
    return [
        Log(log_name(f), f.stack.frames, None if manifest.compressed else f.stack.frame_bytes)
        for f in manifest.frame_fields
    ] + [Log(log_name(items), 1, None) for items in manifest.item_fields]


def rewritable_fields(manifest: Manifest) -> list[Field]:
    """Those that `update` takes."""
    fixed = set(STEP_KEYS) - {"reward"}
    return [field for field in manifest.plain_fields if field.path[0] not in fixed]
