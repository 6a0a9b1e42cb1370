"""The arrays that a checkpoint has, in the order in which the kernel gives them."""

from typing import NamedTuple

from relive._core.row_format import FrameField, ItemField
from relive._util.casting import BOOL, FLOAT64, UINT32
from relive._util.nests import encode_path
from relive.schema import STEP_KEYS, Field

IS_CUT = "is_cut"  # a file has this column only if its manifest says `has_cut_column`
FLAGS = ("terminated", "truncated", "is_first", "is_last", IS_CUT)
LINKS = {"stream": UINT32, **dict.fromkeys(FLAGS, BOOL)}
PRIORITIES = {"priority": FLOAT64, "priority_is_explicit": BOOL}
MARKS = {"uses": UINT32, "is_retired": BOOL, "lacks_next_obs": BOOL}  # only under `has_marks`


class Log(NamedTuple):
    """The frames or the items of one field."""

    name: str
    depth: int  # the entries in one value, such as the frames of a stack
    entry_bytes: int | None  # None if the entries' sizes vary. Only then is there an `ends`

    @property
    def parts(self) -> list[str]:
        """The names of the three arrays that the kernel gives for a log."""
        return [f"{self.name}/{part}" for part in ("references", "ends", "data")]

    @property
    def members(self) -> list[str]:
        references, _, data = self.parts
        return self.parts if self.entry_bytes is None else [references, data]


def column_name(field: Field) -> str:
    return ("" if field.path[0] in STEP_KEYS else "extras/") + encode_path(field.path)


def log_name(field: FrameField | ItemField) -> str:
    return f"{'frames' if isinstance(field, FrameField) else 'items'}/{column_name(field.obs)}"


def dictionary_name(framed: FrameField) -> str:
    return f"{log_name(framed)}/dictionary"
