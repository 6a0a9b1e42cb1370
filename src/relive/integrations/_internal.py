"""All that an integration may use of the core, beyond the public API.

It is not public itself. `make lint` refuses any other import of the core's private parts, so a
change to those has only this file to keep working.
"""

from typing import Any

from relive._checkpoint.atomic import sync_folder
from relive._util import arguments
from relive._util.casting import Array, cast, to_array, to_floats, to_ids
from relive._util.nests import leaves, map_leaves
from relive._util.prefetch import Batches, draw_ahead
from relive._util.shares import split_by_shares
from relive.buffer import Buffer
from relive.samplers.base import resolve_beta
from relive.schema import STEP_KEYS
from relive.views.nstep import RewardTransform
from relive.views.plans import field_names

__all__ = [
    "STEP_KEYS",
    "Array",
    "Batches",
    "RewardTransform",
    "arguments",
    "cast",
    "draw_ahead",
    "field_names",
    "leaves",
    "map_leaves",
    "options_of",
    "resolve_beta",
    "split_by_shares",
    "sync_folder",
    "to_array",
    "to_floats",
    "to_ids",
]


def options_of(buffer: Buffer) -> dict[str, Any]:
    """The constructor's arguments for an empty buffer like this one, but for the schema."""
    return dict(vars(buffer._lazy.settings))
