"""Refuses windows and sequences from a buffer whose steps don't continue one another."""

from contextlib import suppress

import numpy as np

from relive._core.outputs import Output, OutputKind, RowSet
from relive._core.storage import Storage
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.errors import NotStored, SchemaError, warn

MIN_STEPS = 250  # that must have been added before a read is refused, and that one look reads

_CURES = (
    "Give each environment its own stream. In a game, next_obs is what the player sees at its next "
    "turn. If observations change between steps on purpose, pass check_continuity=False to trust "
    "the flags alone"
)
MOSTLY_BREAKS = (
    "most steps begin a new episode, because their obs isn't the next_obs of their stream's last "
    f"step, so their windows hold a single step. {_CURES}"
)
ONLY_BREAKS = (
    "this read needs steps that continue one another, but nearly every stored step begins a new "
    f"episode, because its obs isn't the next_obs of its stream's last step. {_CURES}. The steps "
    "that are stored stay apart, so collect them anew. If they are meant to be single transitions, "
    "pass check_collection=False to the buffer"
)


class BreakCheck:
    """Judges a buffer in which more than half of all the steps ever added were breaks."""

    def __init__(self) -> None:
        self._has_warned, self._next_look = False, MIN_STEPS

    def before_read(self, storage: Storage) -> None:
        oldest = storage.store.oldest_id()
        end = oldest + storage.store.size()
        if end >= self._next_look and end > oldest and storage.settings.check_collection:
            spread = np.linspace(oldest, end - 1, MIN_STEPS).astype(np.int64)
            newest = np.arange(max(oldest, end - MIN_STEPS), end, dtype=np.int64)
            with suppress(NotStored):  # a writer has evicted them meanwhile
                if _stand_alone(storage, newest) and _stand_alone(storage, spread):
                    raise SchemaError(ONLY_BREAKS)
            self._next_look = end + max(end // 4, MIN_STEPS)
        if not self._has_warned:
            self._has_warned = True
            warn(MOSTLY_BREAKS)


def _stand_alone(storage: Storage, ids: Array) -> bool:
    """Whether nearly all of these steps begin an episode, though most have no flag."""
    is_first, terminated, truncated = storage.to_host(storage.reader(_plan)(ids, 1, 0.0, 0.0, None))
    return bool(is_first.mean() > 0.9 and (terminated | truncated).mean() < 0.5)


def _plan(storage: Storage) -> Nest:
    kinds = OutputKind.IS_FIRST, OutputKind.TERMINATED, OutputKind.TRUNCATED
    return tuple(Output(RowSet.FIRST, kind) for kind in kinds)
