"""Where each field of a step lies in a row of the ring."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from relive import _kernel
from relive._core.settings import Settings
from relive._core.stacks import StackShape, choose_stacks
from relive._schema.fields import unit_bytes
from relive._schema.items import as_bytes
from relive._util.nests import leaves
from relive.schema import Field, Schema

CACHE_LINE = 64


class FrameField(NamedTuple):
    """A leaf of the observation that lives in the frame log."""

    obs: Field
    next_obs: Field
    stack: StackShape


class ItemField(NamedTuple):
    """A ragged field, which lives in the item log. Outside the observation, both are the same."""

    obs: Field
    next_obs: Field


def item_fields_of(schema: Schema) -> list[ItemField]:
    fields = schema.fields
    pairs = [*zip(leaves(fields["obs"]), leaves(fields["next_obs"]), strict=True)]
    pairs += [(one, one) for name in ("action", *schema.extras) for one in leaves(fields[name])]
    return [ItemField(*pair) for pair in pairs if pair[0].ragged]


class RowFormat:
    """Orders the fields in a row, and gives each a column's number.

    First come the header, the reward and the references to frames and items. Then come the fields
    that a window takes from its first step, and last those that it takes from its last. So the
    read of either end of a window touches one run of cache lines.
    """

    def __init__(self, schema: Schema, settings: Settings) -> None:
        self.fields = fields = schema.fields
        pairs = dict(zip(leaves(fields["obs"]), leaves(fields["next_obs"]), strict=True))
        pairs = {obs: next_obs for obs, next_obs in pairs.items() if not obs.ragged}
        self.item_fields = item_fields_of(schema)
        stacks = choose_stacks(
            fields["obs"], settings.frame_stack, settings.stack_axis, settings.compress
        )
        self.frame_fields = [
            FrameField(obs, pairs.pop(obs), stack) for obs, stack in stacks.items()
        ]
        self.frame_field_of: dict[object, FrameField] = {
            field: framed for framed in self.frame_fields for field in framed[:2]
        }

        sizes = {fields["reward"]: fields["reward"].nbytes}
        for field, framed in self.frame_field_of.items():
            sizes[field] = framed.stack.frames * _kernel.FRAME_REFERENCE_BYTES
        sizes |= {f: _kernel.FRAME_REFERENCE_BYTES for pair in self.item_fields for f in pair}
        for name in ("obs", "action", *schema.extras, "next_obs"):
            sizes |= {field: field.nbytes for field in leaves(fields[name]) if field not in sizes}
        self.column_of: dict[Field, int] = {field: column for column, field in enumerate(sizes)}
        self.write_order: list[Field] = [*sizes, fields["terminated"], fields["truncated"]]

        *offsets, end = accumulate(sizes.values(), initial=_kernel.HEADER_BYTES)
        # Whole cache lines save a miss on most reads, which is worth a little padding.
        padding = -end % CACHE_LINE
        self.row_bytes = end + (padding if padding <= end // 16 else -end % 8)

        column = self.column_of
        self.for_kernel = _kernel.RowFormat(
            self.row_bytes,
            list(zip(offsets, sizes.values(), strict=True)),
            [(column[obs], column[next_obs]) for obs, next_obs in pairs.items()],
            [(column[obs], column[next_obs], *stack) for obs, next_obs, stack in self.frame_fields],
            settings.compress,
            settings.check_continuity,
            [(column[obs], column[later], unit_bytes(obs)) for obs, later in self.item_fields],
        )

    def in_write_order(self, values: Mapping[Field, Any]) -> tuple[Any, ...]:
        """The values of a write, as the kernel takes them."""
        given = ((field, values[field]) for field in self.write_order)
        return tuple(as_bytes(v) if f.ragged and not isinstance(v, tuple) else v for f, v in given)
