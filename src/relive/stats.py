"""A buffer's counters."""

from dataclasses import dataclass
from typing import Any

from relive._migrations import stats as migrated


@dataclass(frozen=True)
class Stats:
    """A buffer's counters. All but `size`, `drawable` and `nbytes` cover its whole life.

    Attributes:
        size: Steps stored now.
        added: Steps ever added.
        sampled: Steps returned by draws. `get` doesn't count.
        replay_ratio: `sampled / added`.
        episodes: Episodes that have ended, in whatever way.
        breaks: Episodes that ended unflagged, because `obs` wasn't the last `next_obs`.
        stale_updates: Entries of updates that were skipped because their step had been evicted.
        nbytes: Bytes held now.
        repairs: Times that a shared buffer was mended, after a process had died inside a call.
        drawable: Steps stored now that aren't retired.
        early_evictions: Steps that a lockstep buffer evicted before it was full, for want of room
            under `max_episodes`.
    """

    size: int = 0
    added: int = 0
    sampled: int = 0
    replay_ratio: float = 0.0
    episodes: int = 0
    breaks: int = 0
    stale_updates: int = 0
    nbytes: int = 0
    repairs: int = 0
    drawable: int = 0
    early_evictions: int = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrated(state))
