"""Counts what a read keeps, drops and notices, for its report."""

from collections import Counter

import numpy as np

from relive.buffer import Buffer
from relive.errors import SchemaError
from relive.io.messages import ALLOW, listed
from relive.io.report import Report
from relive.io.rows import Dataset, Rows

NO_SUCCESSOR = "whose next observation isn't in the data"


class Tally:
    def __init__(self) -> None:
        self.steps = 0
        self.timeouts = 0  # the timeouts that have both a `next_obs` and a row after them
        self.leaks = 0  # the timeouts whose `next_obs` is the next episode's first observation
        self._dropped: Counter[str] = Counter()
        self._names: dict[str, str] = {}  # of the columns, by role
        self._unused: dict[str, None] = {}  # this and `_notes` are sets that keep their order
        self._notes: dict[str, None] = {}
        self._placeholders = 0  # terminal rows that get their own observation as `next_obs`
        self._inner_flags = 0  # terminal rows after which the episode goes on
        self._kept = 0  # last rows that are stored, and are no transitions
        self._terminates_last_rows = False

    def count(self, rows: Rows) -> None:
        self._names |= {role: column.name for role, column in rows.found.items()}
        self._unused |= dict.fromkeys(rows.unused)
        self._notes |= dict.fromkeys(rows.notes)
        if "reward" not in rows.found:
            self._notes["there are no rewards, so each is 0"] = None
        self._terminates_last_rows = rows.columns.options.last_rows == "terminate"
        ends, is_dropped = rows.ends, rows.is_dropped
        self.steps += int((~is_dropped).sum())
        goes_on = ~ends.is_last & np.append(~is_dropped[1:], False)
        self._inner_flags += int((ends.terminated & goes_on).sum())
        self._kept += int((rows.is_no_transition & ~is_dropped).sum())
        self._placeholders += int((rows.lacks_next_obs & ends.terminated).sum())
        lost = rows.is_no_transition & is_dropped
        unfinished = int(lost[-1] and not ends.truncated[-1])
        self._dropped[f"timeout rows, {NO_SUCCESSOR}"] += int(lost.sum()) - unfinished
        self._dropped[f"the last row, {NO_SUCCESSOR}"] += unfinished
        if rows.ends_with_obs is not True:  # where every episode has one, such a row is no loss
            self._dropped["rows after their episode's end"] += int((is_dropped & ~lost).sum())
        if ends.is_unfinished:
            self._notes["the data stops in mid-episode, so its last episode isn't whole"] = None

    def refuse_leaks(self) -> None:
        if self.leaks and self.leaks == self.timeouts:
            raise SchemaError(
                f"the next_obs of all {self.leaks:,} timeouts is the next episode's start. If the "
                "env was reset there, pass keys={'next_obs': None}, which drops those steps. If "
                f"the task went on, pass {ALLOW}"
            )

    def report(self, layout: str, dataset: Dataset, buffer: Buffer) -> Report:
        stats = buffer.stats()
        overflow = {"the oldest steps, which the capacity doesn't hold": self.steps - len(buffer)}
        dropped = {reason: n for reason, n in {**self._dropped, **overflow}.items() if n}
        counts = {
            "terminal rows have their own observation as next_obs": self._placeholders,
            "terminal rows are in mid-episode, and only stop bootstrapping": self._inner_flags,
            "last rows have no next observation, so a draw of next_obs skips them": self._kept,
            "episodes end where the observations jump, with no flag": stats.breaks,
        }
        notes = [*dataset.notes, *(f"{n:,} {what}" for what, n in counts.items() if n)]
        notes += self._notes
        if self._unused:
            notes.append(f"not imported: {listed(self._unused)}")
        episodes = stats.episodes
        if stats.added > len(buffer):
            # The buffer was filled an episode at a time, so only the oldest can lack its start.
            oldest = buffer.get_sequences([stats.added - len(buffer)], 1, fields=())
            episodes = buffer.num_episodes + (not oldest.is_first.any())
        columns = tuple(self._names.items())
        ends = dataset.ends
        if self._terminates_last_rows:
            ends += ", but a last row with a reward and no next observation terminates"
        return Report(len(buffer), episodes, dropped, tuple(notes), layout, columns, ends)
