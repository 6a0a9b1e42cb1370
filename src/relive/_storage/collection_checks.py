"""Looks through the newest steps for two bugs of a collection loop, which no single add shows.

Each check returns whether the bug is there, or None if the steps can't tell yet.
"""

from typing import Any, NamedTuple

import numpy as np

from relive import _kernel
from relive._storage.protocol import Output, OutputKind, RowSet, Storage
from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves

MIN_EXAMPLES, MAX_EXAMPLES = 8, 32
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


def has_reset_rows(storage: Storage, newest: range) -> bool | None:
    """Every episode that follows a flagged end begins where that one ended, and with no reward."""
    steps = _read_examples(storage, _episode_starts(storage, newest))
    if steps is None:
        return False
    moves = [~_equal(o[:, 1], n[:, 1]) for o, n in zip(steps.obs, steps.next_obs, strict=True)]
    rows = steps.flagged[:, 0] & steps.valid.all(axis=1) & np.any(moves, axis=0)
    pays = steps.reward[rows].any(axis=2)
    pairs = [(o[rows], n[rows]) for o, n in zip(steps.obs, steps.next_obs, strict=True)]
    follows = all(_equal(next_obs[:, 0], obs[:, 1]).all() for obs, next_obs in pairs)
    if not follows or pays[:, 1].any() or steps.flagged[rows, 1].any():
        return False
    if len(pays) < MIN_EXAMPLES:
        return None
    # An env that goes on after a lost life or a time limit can look the same. But a reset stands
    # out from the steps around it: it alone pays nothing, or it moves the observation much further.
    with np.errstate(all="ignore"):
        distances = [np.abs(n.astype(float) - o).mean(axis=(0, 2)) for o, n in pairs if o.size]
    return bool(pays[:, ::2].all()) or any(d[1] > 2 * max(d[0], d[2]) > 0 for d in distances)


def has_aliased_observations(storage: Storage, newest: range) -> bool | None:
    """Some leaf never changes within a step, but mostly does between one step and the next."""
    if not storage.settings.check_continuity:
        return False
    steps = _read_examples(storage, np.array(newest[-MAX_EXAMPLES:]))
    if steps is None:
        return False
    rows = steps.valid[:, 0] & ~steps.flagged[:, 0] & ~steps.flagged[:, 1]
    if rows.sum() < MIN_EXAMPLES:
        return None
    return any(
        _equal(obs[rows, 1], next_obs[rows, 1]).all()
        and _equal(next_obs[rows, 0], obs[rows, 1]).mean() <= 0.5
        for obs, next_obs in zip(steps.obs, steps.next_obs, strict=True)
    )


CHECKS = {RESET_ROWS: has_reset_rows, ALIASED: has_aliased_observations}


def _episode_starts(storage: Storage, newest: range) -> Array:
    read, found = storage.reader(_plan_of_starts), np.empty(0, np.int64)
    for end in range(newest.stop, newest.start, -SCAN_STEPS):
        ids = np.arange(max(end - SCAN_STEPS, newest.start), end)
        found = np.concatenate([ids[read(ids, 1, 0.0, 0.0, None)], found])
        if len(found) >= 2 * MAX_EXAMPLES:
            break
    # The very newest may have no step after them yet.
    return found[:: len(found) // MAX_EXAMPLES + 1].copy()


def _read_examples(storage: Storage, ids: Array) -> _Examples | None:
    """None if the observations are too large to be looked at, or there are none."""
    size = sum(field.nbytes for field in leaves(storage.fields["obs"]))
    ids = ids[: max(USUAL_BYTES // (6 * size + 1), MIN_EXAMPLES + 4)]
    if not size or 6 * size * len(ids) > MAX_BYTES:
        return None
    around = _kernel.SequenceShape(1, 2, True, True)
    values = storage.to_host(storage.reader(_plan_of_examples)(ids, 1, 0.0, 0.0, around))
    obs, next_obs, reward, terminated, truncated, valid = values

    def flat(array: Array) -> Array:
        return array.reshape(len(ids), 3, int(np.prod(array.shape[2:])))

    observations = ([flat(leaf) for leaf in leaves(nest)] for nest in (obs, next_obs))
    return _Examples(
        next(observations), next(observations), flat(reward), terminated | truncated, valid
    )


def _equal(a: Array, b: Array) -> Any:
    return ((a == b) | ((a != a) & (b != b))).all(axis=1)


def _plan_of_starts(storage: Storage) -> Nest:
    return Output(RowSet.FIRST, OutputKind.IS_FIRST)


def _plan_of_examples(storage: Storage) -> Nest:
    fields = storage.fields
    flags = OutputKind.TERMINATED, OutputKind.TRUNCATED, OutputKind.VALID
    wanted = fields["obs"], fields["next_obs"], fields["reward"], *flags
    return map_leaves(lambda what: Output(RowSet.FIRST, what), wanted)
