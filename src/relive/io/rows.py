"""The rows that a layout has found, and where their episodes end."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from relive._util.casting import Array
from relive.io.columns import Column, Columns, Found


@dataclass
class Ends:
    """Where episodes end, as three arrays with a bool for each row.

    A flag stops a target from bootstrapping. Only `is_last` ends an episode.
    """

    terminated: Array
    truncated: Array
    is_last: Array  # the row after this one isn't its successor
    is_unfinished: bool = False  # the data stops in mid-episode, so its last episode isn't whole

    def __post_init__(self) -> None:
        self.is_last = self.is_last.copy()
        self.is_last[-1] = True

    @classmethod
    def at(cls, is_last: Array, terminated: Array) -> "Ends":
        """Makes every end that isn't a termination a truncation."""
        return cls(terminated, is_last & ~terminated, is_last, not is_last[-1])

    @classmethod
    def of_episode(cls, count: int, has_terminated: bool) -> "Ends":
        is_last = np.arange(count) == count - 1
        return cls.at(is_last, is_last & has_terminated)


@dataclass(frozen=True)
class Rows:
    """N rows, of one episode or of many end to end. Only the flags need be in memory.

    Without a `next_obs` column, a row's successor is the row after it. An episode's last row then
    has none. If that row terminated it takes its own observation. Otherwise `last_rows=` decides:
    it is kept as a step that is no transition, or it is dropped and the row before is truncated.
    """

    columns: Columns  # of the whole file or group, so that unused ones can be checked and listed
    found: Found  # `obs`, `action`, and any other role that has a column
    extras: Sequence[Column]
    ends: Ends
    place: str = ""  # the file or the episode, for messages
    has_final_obs: bool = False  # the rows are one episode, and `obs` has N + 1. Extras may too
    ends_with_obs: bool | Array = False  # for all or each: a last row is the final obs, and no step
    trusts_ends: bool = False  # unused columns need not agree with the ends
    notes: Sequence[str] = ()
    keeps_last_rows: bool = False  # the layout's default for `last_rows=`
    roles: Sequence[str] = ()  # those that a refusal may suggest for an unused column

    @property
    def unused(self) -> list[str]:
        return self.columns.unused([*self.found.values(), *self.extras])

    @property
    def has_successors(self) -> bool:
        """Whether the next observation of a last row is in the data."""
        return self.has_final_obs or "next_obs" in self.found

    @property
    def lacks_next_obs(self) -> Array:
        if self.has_successors:
            return np.zeros(len(self.ends.is_last), bool)
        return self.ends.is_last & ~self._is_only_an_obs

    @property
    def _is_only_an_obs(self) -> Array:
        # NumPy joins two arrays of bools many times faster than an array and a single bool.
        return np.asarray(self.ends.is_last & np.full(len(self.ends.is_last), self.ends_with_obs))

    @property
    def is_no_transition(self) -> Array:
        """The last rows that lack a next observation and didn't terminate: see `last_rows=`."""
        return np.asarray(self.lacks_next_obs & ~self.ends.terminated)

    @property
    def is_dropped(self) -> Array:
        choice = self.columns.options.last_rows
        keeps = self.keeps_last_rows if choice is None else choice != "drop"
        return self._is_only_an_obs if keeps else self._is_only_an_obs | self.is_no_transition

    def shifted(self) -> "Rows | None":
        """Aligns one episode whose rows hold the action, reward and flag that led to them.

        Returns None if it has only its first observation.
        """
        if len(self.ends.is_last) == 1:
            return None
        late = {role: self.found[role] for role in ("action", "reward") if role in self.found}
        return replace(
            self,
            found=self.found | {role: column.without_first_row() for role, column in late.items()},
            extras=[column.without_first_row() for column in self.extras],
            ends=Ends.at(self.ends.is_last[1:], self.ends.terminated[1:]),
            has_final_obs=True,
        )


@dataclass(frozen=True)
class Dataset:
    """What a layout returns: its `Rows`, in one part or in a part for each file or episode."""

    ends: str  # how the episodes' ends are decided, for the report
    parts: Callable[[], Iterable[Rows]]
    notes: Sequence[str] = ()
    # `parts` is called twice, first to count the steps. A layout that loads each part whole gives
    # the count here instead, since the extra pass would double its time.
    steps: int | None = None
