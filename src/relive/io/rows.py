"""What a layout returns: the rows that it found, and where their episodes end."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from relive._util.casting import Array
from relive.io.columns import Found
from relive.io.ends import Ends
from relive.io.others import Others


@dataclass(frozen=True)
class Rows:
    """N rows, of one episode or of many end to end. Only the flags need be in memory.

    Without a `next_obs` column, a row's successor is the row after it. An episode's last row then
    has none. If that row terminated it takes its own observation. Otherwise it is dropped, and the
    row before it is truncated.
    """

    found: Found  # `obs`, `action`, and any other role that has a column
    ends: Ends
    others: Others
    place: str = ""  # the file or the episode, for messages
    has_final_obs: bool = False  # the rows are one episode, and `obs` has N + 1 of them
    ends_with_obs: bool = False  # each last row holds the final observation, and is no step
    notes: Sequence[str] = ()

    @property
    def has_successors(self) -> bool:
        """Whether the next observation of a last row is in the data."""
        return self.has_final_obs or "next_obs" in self.found

    @property
    def is_dropped(self) -> Array:
        if self.ends_with_obs:
            return self.ends.is_last
        dropped: Array = self.ends.is_last & ~self.ends.terminated & (not self.has_successors)
        return dropped


@dataclass(frozen=True)
class Dataset:
    ends: str  # how the episodes' ends are decided, for the report
    parts: Callable[[], Iterable[Rows]]
    notes: Sequence[str] = ()
    steps: int | None = None  # if None, `parts` is called one more time, to count the steps
