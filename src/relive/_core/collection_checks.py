"""Looks through the newest steps for two bugs of a collection loop, which no single add shows.

Each check returns whether the bug is there, or None if the steps can't tell yet.
"""

from contextlib import suppress
from functools import partial
from math import comb
from typing import Any, NamedTuple

import numpy as np

from relive import _kernel
from relive._core.outputs import Output, OutputKind, RowSet
from relive._core.storage import Storage
from relive._schema.fields import match_fields
from relive._util.casting import Array, equal_or_nan, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import NotStored, warn

FIRST_CHECK = 250  # a writer's steps are looked over after so many, and each time they double
MIN_EXAMPLES, MAX_EXAMPLES, MIN_JUMPS = 8, 32, 4
CHANCE = 1e-4  # below which a sign isn't taken for an accident
USUAL_BYTES, MAX_BYTES = 2 << 20, 64 << 20  # of the observations that one check reads
SCAN_STEPS = 1 << 16

RESET_ROWS = (
    "steps that only reset an env seem to be stored as experience: after each episode's end comes "
    "a row with the final observation as obs, and no reward. That is Gymnasium's next-step "
    "autoreset. Use relive.integrations.gymnasium.record, or leave those rows out and pass streams="
)
ALIASED = (
    "obs and next_obs are equal in each step, and yet change from step to step. They seem to be "
    "one array, which the env overwrites: copy obs before the step. If that is meant, pass "
    "check_continuity=False"
)


class _Examples(NamedTuple):
    """Each array's second axis has the stream's step before, the step itself, and the one after."""

    obs: list[Array]
    next_obs: list[Array]
    reward: Array
    flagged: Array
    valid: Array


class CollectionChecks:
    """Those of one writer. `given` holds the buffer's warnings, none of which is repeated."""

    def __init__(self, given: set[str]) -> None:
        self._given, self._cleared = given, set[str]()
        self._watched: list[tuple[Any, Array]] = []  # leaves of the last add, and what they held

    def after_add(self, storage: Storage, streams: _kernel.Streams, next_obs: Nest) -> None:
        if streams.steps_written < streams.pause_at:
            return
        streams.pause_at = 2 * streams.steps_written
        counts = storage.counts()
        newest = range(
            counts["added"] - min(counts["size"], streams.steps_written), counts["added"]
        )
        checks = {
            RESET_ROWS: partial(_has_reset_rows, storage, newest),
            ALIASED: partial(self._is_aliased, storage, newest, next_obs),
        }
        for message, check in checks.items():
            if message not in self._given | self._cleared:
                with suppress(NotStored):  # another writer has evicted them meanwhile
                    if found := check():
                        self._given.add(message)
                        warn(message)
                    elif found is not None:
                        self._cleared.add(message)
        if self._watched:
            streams.pause_at = streams.steps_written

    def _is_aliased(self, storage: Storage, newest: range, next_obs: Nest) -> bool | None:
        """Observations never change within a step, and yet do between one step and the next."""
        if watched := self._watched:
            self._watched = []
            return any(_content(leaf).tobytes() != old.tobytes() for leaf, old in watched) or None
        if not storage.settings.check_continuity:
            return False
        steps = _read_examples(storage, np.array(newest[-MAX_EXAMPLES:], np.int64))
        if steps is None:
            return False
        rows = steps.valid[:, 0] & ~steps.flagged[:, 0] & ~steps.flagged[:, 1]
        if rows.sum() < MIN_EXAMPLES:
            return None
        pairs = [(o[rows], n[rows]) for o, n in zip(steps.obs, steps.next_obs, strict=True)]
        stands_still = [_equal(o[:, 1], n[:, 1]).all() for o, n in pairs]
        jumps = [np.sum(~_equal(n[:, 0], o[:, 1])) >= MIN_JUMPS for o, n in pairs]
        if all(stands_still):
            return any(jumps) or None
        # A goal that was relabelled by hand looks the same. So see whether it is overwritten.
        given = match_fields(storage.fields["next_obs"], next_obs, ("next_obs",))
        given = (pair for pair in given if not pair[0].ragged)
        self._watched = [
            (leaf, _content(leaf))
            for (_, leaf), still, jump in zip(given, stands_still, jumps, strict=True)
            if still and jump
        ]
        return None if self._watched else False


def _content(leaf: Any) -> Array:
    return to_array("next_obs", leaf).copy()


def _has_reset_rows(storage: Storage, newest: range) -> bool | None:
    """Every episode that follows a flagged end begins where that one ended, and with no reward."""
    steps = _read_examples(storage, _episode_starts(storage, newest))
    if steps is None:
        return False
    rows = steps.flagged[:, 0] & steps.valid.all(axis=1)
    pairs = [(o[rows], n[rows]) for o, n in zip(steps.obs, steps.next_obs, strict=True)]
    moves = np.any([~_equal(o[:, 1], n[:, 1]) for o, n in pairs], axis=0)
    pays: Any = steps.reward[rows][moves].any(axis=2)
    follows = all(_equal(n[moves, 0], o[moves, 1]).all() for o, n in pairs)
    if not follows or pays[:, 1].any() or steps.flagged[rows, 1][moves].any():
        return False
    if len(pays) < MIN_EXAMPLES:
        return None
    # An env that goes on after a lost life or a time limit can look the same. But a reset stands
    # out from the steps around it: it alone pays nothing, or it moves the observation much further.
    if (1 - pays[:, ::2].mean(axis=0).min()) ** len(pays) < CHANCE:
        return True
    with np.errstate(all="ignore"):
        distances = (np.abs(n.astype(float) - o).mean(axis=2) for o, n in pairs if o.size)
        return any(map(_middle_stands_out, distances)) or None


def _middle_stands_out(distances: Array) -> bool:
    """Of three steps in a row, any is the longest a third of the time by chance."""
    count, means = len(distances), distances.mean(axis=0)
    longest = int(np.sum(distances[:, 1] > distances[:, ::2].max(axis=1)))
    by_chance = sum(comb(count, k) * 2 ** (count - k) for k in range(longest, count + 1)) / 3**count
    return bool(
        means[1] > 2 * means[::2].max() > 0 and longest >= 0.75 * count and by_chance < CHANCE
    )


def _episode_starts(storage: Storage, newest: range) -> Array:
    read, found = storage.reader(_plan_of_starts), np.empty(0, np.int64)
    for end in range(newest.stop, newest.start, -SCAN_STEPS):
        ids = np.arange(max(end - SCAN_STEPS, newest.start), end, dtype=np.int64)
        found = np.concatenate([ids[read(ids, 1, 0.0, 0.0, None)], found])
        if len(found) >= 2 * MAX_EXAMPLES:
            break
    # The very newest may have no step after them yet.
    return found[:: len(found) // MAX_EXAMPLES + 1].copy()


def _read_examples(storage: Storage, ids: Array) -> _Examples | None:
    """None if the observations are too large to be looked at, or there are none."""
    size = sum(field.nbytes for field in leaves(storage.fields["obs"]))
    ids = ids[: max(USUAL_BYTES // (6 * size + 1), 2 * MIN_EXAMPLES)]
    if not size or 6 * size * len(ids) > MAX_BYTES:
        return None
    around = _kernel.SequenceShape(1, 2, True, True, False)
    values = storage.to_host(storage.reader(_plan_of_examples)(ids, 1, 0.0, 0.0, around))
    obs, next_obs, reward, terminated, truncated, valid = values

    def flat(array: Array) -> Array:
        return array.reshape(len(ids), 3, int(np.prod(array.shape[2:])))

    observations = ([flat(leaf) for leaf in leaves(nest)] for nest in (obs, next_obs))
    return _Examples(
        next(observations), next(observations), flat(reward), terminated | truncated, valid
    )


def _equal(a: Array, b: Array) -> Any:
    return equal_or_nan(a, b).all(axis=1)


def _plan_of_starts(storage: Storage) -> Nest:
    return Output(RowSet.FIRST, OutputKind.IS_FIRST)


def _plan_of_examples(storage: Storage) -> Nest:
    fields = storage.fields
    flags = OutputKind.TERMINATED, OutputKind.TRUNCATED, OutputKind.VALID
    fixed = (tuple(f for f in leaves(fields[name]) if not f.ragged) for name in ("obs", "next_obs"))
    wanted = *fixed, fields["reward"], *flags
    return map_leaves(lambda what: Output(RowSet.FIRST, what), wanted)
