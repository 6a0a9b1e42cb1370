"""Where each field of a step lies in a row of the ring."""

from relive import _kernel
from relive.nests import leaves
from relive.schema import Field, Schema

CACHE_LINE = 64


class Layout:
    """A row is a header, then the reward, then what a window takes from its first step, and last
    what it takes from its last step. So each end of a window is one run of cache lines.
    """

    def __init__(self, schema: Schema) -> None:
        fields = schema.fields
        names = ["reward", "obs", "action", *schema.extras, "next_obs"]
        self.fields: list[Field] = [field for name in names for field in leaves(fields[name])]
        self.column_of = {field: column for column, field in enumerate(self.fields)}
        self.continuity = [
            (self.column_of[obs], self.column_of[next_obs])
            for obs, next_obs in zip(leaves(fields["obs"]), leaves(fields["next_obs"]), strict=True)
        ]

        self.columns: list[tuple[int, int]] = []  # (offset, bytes)
        end = _kernel.HEADER_BYTES
        for field in self.fields:
            self.columns.append((end, field.nbytes))
            end += field.nbytes
        # Whole cache lines save a miss on most reads, which is worth a little padding.
        padding = -end % CACHE_LINE
        self.row_bytes = end + (padding if padding <= end // 16 else -end % 8)
