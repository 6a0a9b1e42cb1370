"""Tells whether an env was reset within a step that is stored as an ordinary one.

Next-step autoreset hides the reset in the step after a flag, and same-step autoreset in the flagged
step itself. Either way, each episode begins with the last one's `next_obs`. But so it does after a
lost life, or where a continuing task is truncated. What marks a reset is that the env forgets its
whole state, which it doesn't in the step before. Any sign that something carries on acquits.

A path is the four observations around three steps in a row, of which the middle one is suspected.
An array of paths has the shape `(paths, 4, numbers in an observation)`.
"""

from math import comb, exp, log, sqrt

import numpy as np

from relive._core.recent_steps import RecentSteps
from relive._util.casting import Array, equal_or_nan

MIN_PATHS, MAX_PATHS = 16, 64
FIRST_READ = 4  # so many ends nearly always acquit a right loop
LEAP = 1.5  # a reset is at least so many times as long as the steps around it
CHANCE, CHANCE_FOR_EACH = 1e-6, 1e-4  # of single tests, all of which must agree


def paths_after_flags(steps: RecentSteps, most: int) -> Array | None:
    """The newest paths whose middle step follows a flag. None if one of those is plainly real."""
    flagged = steps.terminated | steps.truncated
    rows = np.flatnonzero(flagged[:-2] & steps.follows[1:-1] & steps.follows[2:]) + 1
    return None if flagged[rows].any() else _read_paths(steps, rows, most, may_pay=False)


def paths_at_timeouts(steps: RecentSteps, most: int) -> Array | None:
    """The newest paths whose middle step is a timeout. None if a reset has followed one."""
    flagged, timeouts = steps.terminated | steps.truncated, steps.truncated & ~steps.terminated
    has_neighbours = ~flagged[:-2] & steps.follows[1:-1] & steps.follows[2:] & ~flagged[2:]
    rows = np.flatnonzero(timeouts[1:-1] & has_neighbours) + 1
    return _read_paths(steps, rows, most, may_pay=True)


def _read_paths(steps: RecentSteps, rows: Array, most: int, may_pay: bool) -> Array | None:
    paths = np.empty((0, 4, 0))
    if not len(rows):
        return paths
    for middles in (rows[-FIRST_READ:], rows[-most:]):
        values = steps.read((middles[:, None] + np.arange(-1, 2)).ravel())
        if not may_pay and values.reward[1::3].any():
            return None
        obs, next_obs = (np.hstack(parts).reshape(len(middles), 3, -1) for parts in values[:2])
        if not equal_or_nan(next_obs[:, :2], obs[:, 1:]).all():
            return None
        paths = np.concatenate([obs, next_obs[:, 2:]], axis=1)
    return paths


def distinct(paths: Array) -> Array:
    """Envs with one seed, and those that repeat themselves, give no further evidence."""
    return paths[list({path.tobytes(): row for row, path in enumerate(paths)}.values())]


def hides_a_reset(paths: Array, at_timeouts: bool) -> bool:
    """Whether the middle steps of these distinct paths can only be resets."""
    if len(paths) < MIN_PATHS or _has_a_clock(paths):
        return False
    # After a flag, a leap to a single observation is a reset even from states that lead only there.
    if (at_timeouts or (paths[:, 2] != paths[0, 2]).any()) and _may_be_a_cycle(paths):
        return False
    paths = paths[:, :, (paths != paths[0, 0]).any(axis=(0, 1))].astype(float)
    if not paths.size or not np.isfinite(paths).all():
        return False
    with np.errstate(all="ignore"):
        paths /= np.abs(paths).max(axis=(0, 1))
        return _forgets_everything(paths)


def _is_lively(paths: Array) -> Array:
    """Which numbers often change in an ordinary step, unlike a goal or a task's number."""
    is_lively: Array = (paths[:, 0] != paths[:, 1]).mean(axis=0) >= 0.25
    return is_lively


def _has_a_clock(paths: Array) -> bool:
    """A number that counts alike from each start: its wrap may be the task's own rule."""
    is_alike = (paths[:, 2:] == paths[0, 2:]).all(axis=(0, 1))
    return bool((is_alike & (paths[0, 2] != paths[0, 3])).any())


def _may_be_a_cycle(paths: Array) -> bool:
    """A task may return to one state by itself, if it does so from states seen at no other time."""
    if (paths[:, 2] != paths[0, 2])[:, _is_lively(paths)].any():
        return False
    ordinary = {obs.tobytes() for obs in paths[:, 0]}
    return 2 * sum(obs.tobytes() in ordinary for obs in paths[:, 1]) < len(paths)


def _forgets_everything(paths: Array) -> bool:
    count, _, numbers = paths.shape
    moves = np.abs(np.diff(paths, axis=1))
    is_lively = _is_lively(paths)

    # Each number that moves at all often must plainly leap, or be drawn into a narrow range.
    is_upset = _chance_of_leaps(moves) < CHANCE_FOR_EACH
    if (is_lively & ~is_upset & ~_narrows(paths[:, 1], paths[:, 2])).any():
        return False

    # No number may depend on its last value by more than the luckiest of so many would by chance.
    ranks = [_unit_ranks(paths[:, time]) for time in range(3)]
    memory, memory_across = (np.abs((ranks[t] * ranks[t + 1]).sum(axis=0)) for t in range(2))
    if memory_across.max() > min(sqrt(2 * log(4 * numbers) / count), 0.6):
        return False

    # Some must do so in the step before, and these must leap.
    # Where all paths meet in one state, less memory will do, since the meeting is no accident.
    least = 0.5 if (paths[:, 2] == paths[0, 2]).all() else max(3.5 / sqrt(count), 0.5)
    is_state = is_lively & (memory > least)
    scale = moves[:, :, is_state].mean(axis=(0, 1))
    lengths = (moves[:, :, is_state] / scale).sum(axis=2, keepdims=True)
    before, leap, after = lengths.mean(axis=(0, 2))
    return bool(leap > LEAP * max(before, after) and _chance_of_leaps(lengths)[0] < CHANCE)


def _narrows(before: Array, after: Array) -> Array:
    """For each column, by two measures, since outliers sway the one and ties the other."""
    wide, narrow = (
        np.stack([values.std(axis=0), np.ptp(np.quantile(values, [0.25, 0.75], axis=0), axis=0)])
        for values in (before, after)
    )
    factor = exp(5.5 / sqrt(len(before)))  # 4 for the fewest paths, and 2 for the most
    narrows: Array = (narrow <= wide / factor).all(axis=0)
    return narrows


def _unit_ranks(values: Array) -> Array:
    """Each column's ranks, with mean 0 and length 1. The sum of a product is then a correlation."""
    order = np.argsort(values, axis=0)
    rises = np.diff(np.take_along_axis(values, order, axis=0), axis=0) > 0
    places, last = np.arange(len(values))[:, None], len(values) - 1
    # Equal values share the middle of their places.
    lowest, highest = np.zeros(values.shape), np.full(values.shape, last)
    lowest[1:] = np.maximum.accumulate(np.where(rises, places[1:], 0))
    highest[:-1] = np.minimum.accumulate(np.where(rises, places[:-1], last)[::-1])[::-1]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, lowest + highest - last, axis=0)
    unit: Array = ranks / np.maximum(np.linalg.norm(ranks, axis=0), 1)
    return unit


def _chance_of_leaps(lengths: Array) -> Array:
    """For each column, that the middle step is so often the longest, where any of three may be."""
    count = len(lengths)
    chances = [comb(count, k) * 2 ** (count - k) / 3**count for k in range(count, -1, -1)]
    longest = np.sum(lengths[:, 1] > lengths[:, ::2].max(axis=1), axis=0)
    tails: Array = np.cumsum(chances)[count - longest]
    return tails
