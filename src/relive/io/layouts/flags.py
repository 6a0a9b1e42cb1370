"""Combines the flags of flat data, in whatever way the data marks its episodes' ends."""

import math

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.columns import Columns, Found, plain, require_rows
from relive.io.layouts.order import Order
from relive.io.layouts.walks import goes_past_terminals, jumps
from relive.io.options import Options
from relive.io.rows import Ends
from relive.io.time_limits import by_limit, lengths_so_far, only_ended, timed_out

MEANINGS = {"terminated": "terminations", "continues": "terminations", "truncated": "timeouts"}


def find_flags(columns: Columns, count: int) -> Found:
    found = columns.flags("terminated", "truncated", "done", "start", "success")
    found |= columns.find("continues")
    require_rows(found.values(), count, "the rest")
    if "continues" in found and "terminated" in found and "done" not in found:
        # `continues` has the terminations, so the `terminated` column only says "ended".
        found["done"] = found.pop("terminated")
    return found


def decide_ends(found: Found, count: int, order: Order, options: Options) -> tuple[Ends, list[str]]:
    """Returns each row's flags, and the reasons for them that the report gives."""
    never = np.zeros(count, bool)
    terminated = found["terminated"].values if "terminated" in found else never
    if "continues" in found:
        terminated = found["continues"].per_row() == 0
    truncated = found["truncated"].values if "truncated" in found else never
    has_terminated = "terminated" in found or "continues" in found
    has_truncated = "truncated" in found
    reasons = [f"{found[role].name} marks {m}" for role, m in MEANINGS.items() if role in found]

    # `done` says that an episode ended, but not how. `stops` are the ends that show in other ways:
    # the next row is of another episode, comes after a gap, or is marked as a start.
    name, done = (found["done"].name, found["done"].values) if "done" in found else ("", None)
    stops = never | order.stops
    if "start" in found and not has_terminated and done is None:
        # The starts are the only sign of the ends, and the last episode is taken to be complete.
        name, done = found["start"].name, np.append(found["start"].values[1:], True)
    elif "start" in found:
        stops |= np.append(found["start"].values[1:], False)
    if done is not None and has_terminated and not (done & ~terminated).any():
        done = None  # a mere copy of the terminations doesn't show that there were no timeouts
    successes = found["success"].values if "success" in found else never
    if "success" in found:
        reasons.append(f"{found['success'].name} stops bootstrapping, and ends no episode")
    elif "terminated" in found and "terminated" not in options.keys:
        others = truncated | stops | (never if done is None else done)
        if goes_past_terminals(found, terminated, others, options.limit):
            successes, terminated = terminated, terminated & others
            reasons.append("an episode goes on past a termination")
    may_hold_timeouts = done is None and not has_truncated and "terminated" not in options.keys
    if may_hold_timeouts and _terminals_hold_timeouts(found, terminated, stops, options):
        name, done, has_terminated, reasons = found["terminated"].name, terminated, False, []

    uses_limit = False
    if done is not None and not has_terminated and not has_truncated:
        truncated, uses_limit = never.copy(), True
        lengths = _lengths(found, name, done, stops, order, options)
        truncated[done] = timed_out(name, lengths, options)
        terminated = done & ~truncated
        reasons.append(by_limit(name, options))
    elif done is not None:
        unexplained = done & ~terminated & ~truncated
        if not has_terminated:
            terminated = unexplained
            reasons.append(f"any other end in {name} is a termination")
        elif not has_truncated or "done" in options.keys:
            truncated = truncated | unexplained
            reasons.append(f"any other end in {name} is a truncation")
        elif unexplained.any():
            raise SchemaError(
                f"{name} ends an episode in row {unexplained.argmax()}, where neither flag is set. "
                f"To count that as a truncation, pass keys={{'done': {name!r}}}"
            )
    if (unflagged := stops & ~terminated & ~truncated).any():
        truncated = truncated | unflagged
        reasons.append(f"{unflagged.sum():,} episodes stop with no flag, and count as truncated")

    if not (has_truncated or done is not None or "start" in found or order.has_all_ends):
        timeouts, more_reasons = _count_timeouts(found, terminated | truncated, options)
        truncated, reasons = truncated | timeouts, reasons + more_reasons
    elif not uses_limit:
        options.refuse_limit("this says where each episode ends")
    is_last = terminated | truncated
    # Data with no flag at all can't show that its last episode is unfinished.
    is_unfinished = not is_last[-1] and bool(found.keys() & {*MEANINGS, "done", "start", "success"})
    return Ends(terminated | successes, truncated, is_last, is_unfinished), reasons


def _lengths(
    found: Found, name: str, done: Array, stops: Array, order: Order, options: Options
) -> Array:
    """Counts the steps of each episode that `done` ends. Refuses if its start may be missing."""
    # A `done` in mid-count would show that the count isn't that of its episodes.
    if order.counts is not None and not (done & ~stops)[:-1].any():
        return np.asarray(order.counts[done])
    limit = options.limit
    spans = np.asarray(lengths_so_far(done | stops)[done])
    has_starts = "start" in found and "done" not in found
    if limit is None or limit == math.inf or has_starts or (spans == limit).all():
        return spans
    breaks = (jumps(found, len(done)) if "next_obs" in found else np.zeros_like(done)) & ~stops
    lengths = np.asarray(lengths_so_far(done | stops | breaks)[done])
    if ((lengths < spans) & (lengths < limit)).any():
        cause = (
            "the observations jump in mid-episode. If several envs take turns, add a column "
            "named env"
        )
    elif len(lengths) > 2 and lengths[0] < limit and (lengths[1:] == limit).all():
        cause = (
            "all time out but the first, whose start may be missing. If it did terminate, add a "
            "column named timeouts"
        )
    else:
        return lengths
    raise SchemaError(
        f"{name}: the episodes' steps can't be counted, since {cause}. If every end is a timeout, "
        f"pass keys={{'truncated': {name!r}}} and no max_episode_steps. If none is, pass "
        f"keys={{'terminated': {name!r}}}"
    )


def _terminals_hold_timeouts(found: Found, flags: Array, stops: Array, options: Options) -> bool:
    """Tells whether `terminals` marks timeouts too. The sign: all episodes have one length."""
    name = found["terminated"].name if "terminated" in found else ""
    if plain(name) not in ("terminals", "terminal"):
        return False
    so_far = lengths_so_far(flags | stops)
    lengths = so_far[flags]
    lengths = lengths[1:] if len(lengths) > 2 else lengths  # a log may begin in mid-episode
    if len(lengths) < 2 or lengths.min() != so_far.max():
        return False
    if options.limit is None:
        raise SchemaError(f"all episodes have {lengths[0]:,} steps, so {only_ended(name)}")
    return bool(options.limit >= lengths[0])


def _count_timeouts(found: Found, ended: Array, options: Options) -> tuple[Array, list[str]]:
    """Finds the timeouts of data that doesn't mark them, by counting each episode's steps."""
    limit, reasons = options.limit, []
    if "next_obs" in found:
        reasons.append("a jump in the observations ends an episode")
    elif limit is None and options.keys.get("terminated"):
        reasons.append("no episode ends in any other way, since there is no max_episode_steps")
    elif limit is None:
        raise ValueError(
            "the data has neither timeouts nor next_observations, so nothing shows where a "
            "time limit reset the env. Give max_episode_steps: the env's limit, or inf if it "
            "has none"
        )
    if limit is None or limit == math.inf:
        return np.zeros_like(ended), reasons
    if "next_obs" in found:
        ended = ended | jumps(found, len(ended))
    reasons.append(f"timeouts are counted, every {limit} steps")
    return lengths_so_far(ended) % int(limit) == 0, reasons
