"""Combines the flags of flat data, in whatever way it marks its episodes' ends."""

import math

import numpy as np

from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.io.columns import Columns, per_row, plain, require_rows
from relive.io.ends import by_limit, lengths_so_far, only_ended, timed_out
from relive.io.layouts.order import Cuts
from relive.io.lazy import window
from relive.io.steps import RUN_BYTES, follows


class Flags:
    """`terminated` and `truncated` for each row, and the `reasons` for them."""

    def __init__(self, columns: Columns, count: int, cuts: Cuts | None) -> None:
        self._options, self._names = columns.options, columns.roles
        self._cuts = np.zeros(count, bool) if cuts is None else cuts.after
        self._used_limit = False
        terminated, truncated, done, start = _read_flags(columns, count)
        self.terminated = np.zeros(count, bool) if terminated is None else terminated
        self.truncated = np.zeros(count, bool) if truncated is None else truncated
        meanings = {
            "terminated": "terminations",
            "continues": "terminations",
            "truncated": "timeouts",
        }
        self.reasons = [
            f"{self._names[r]} marks {m}" for r, m in meanings.items() if r in self._names
        ]

        name = self._names.get("done") or self._names.get("start", "")
        if start is not None and terminated is None and done is None:
            done = np.append(start[1:], True)  # the last episode is complete
        elif start is not None:
            self._cuts = self._cuts | np.append(start[1:], False)
        if done is not None and terminated is not None and not (done & ~terminated).any():
            done = None  # a mere copy doesn't show that there were no timeouts
        self._knows_timeouts = any(flag is not None for flag in (truncated, done, start))
        self._knows_timeouts |= cuts is not None and cuts.are_all_ends

        if done is not None:
            self._explain(name, done, terminated is not None, truncated is not None)
        elif truncated is None and "terminated" not in self._options.keys:
            self._doubt_terminals()
        if (unflagged := self._cuts & ~self.terminated & ~self.truncated).any():
            self.truncated |= unflagged
            self.reasons.append(f"{unflagged.sum():,} episodes stop with no flag, and count as cut")

    def apply_limit(self, obs: Nest, next_obs: Nest) -> None:
        """Counts the timeouts if nothing marks them, and otherwise refuses a needless limit."""
        options, limit = self._options, self._options.limit
        if self._knows_timeouts:
            if limit is not None and self._names.get("truncated") in ("timeouts", "truncations"):
                raise ValueError(
                    "max_episode_steps is for data without timeouts, and this has them"
                )
            if not self._used_limit:
                options.refuse_limit("this says where each episode ends")
            return
        if next_obs is not None:
            self.reasons.append("a jump in the observations ends an episode")
        elif limit is None and options.keys.get("terminated"):
            self.reasons.append(
                "no episode ends in any other way, since there is no max_episode_steps"
            )
        elif limit is None:
            raise ValueError(
                "the data has neither timeouts nor next_observations, so nothing shows where a "
                "time limit reset the env. Give max_episode_steps: the env's limit, or inf if it "
                "has none"
            )
        if limit is not None and limit != math.inf:
            ended = self.terminated | self.truncated
            if next_obs is not None:
                ended[:-1] |= _jumps(obs, next_obs, len(ended))
            self.truncated |= lengths_so_far(ended) % int(limit) == 0
            self.reasons.append(f"timeouts are counted, every {limit} steps")

    def _explain(self, name: str, done: Array, has_terminated: bool, has_truncated: bool) -> None:
        """For a flag that only says that an episode ended."""
        rest = done & ~self.terminated & ~self.truncated
        if has_terminated and has_truncated and "done" not in self._options.keys:
            if rest.any():
                self._options.ambiguous(
                    f"{name} ends an episode in row {rest.argmax()}, where neither flag is set. To "
                    f"count that as a cut, pass keys={{'done': {name!r}}}"
                )
        elif has_terminated:
            self.truncated |= rest
            self.reasons.append(f"any other end in {name} is a cut")
        elif has_truncated:
            self.terminated |= rest
            self.reasons.append(f"any other end in {name} is a termination")
        else:
            self._split_by_length(name, done)

    def _doubt_terminals(self) -> None:
        """Many files put their timeouts in `terminals`, and then all episodes have one length."""
        name, limit = self._names.get("terminated", ""), self._options.limit
        places = lengths_so_far(self.terminated | self._cuts)
        lengths = places[self.terminated]
        are_alike = len(lengths) > 1 and lengths.min() == places.max()
        if not are_alike or plain(name) not in ("terminals", "terminal"):
            return
        if limit is None:
            self._options.ambiguous(
                f"all episodes have {lengths[0]:,} steps, so {only_ended(name)}"
            )
        elif limit >= lengths[0]:
            self.reasons.clear()
            self._split_by_length(name, self.terminated)

    def _split_by_length(self, name: str, done: Array) -> None:
        lengths = lengths_so_far(done | self._cuts)[done]
        self.truncated[done] = timed_out(name, lengths, self._options)
        self.terminated = done & ~self.truncated
        self._used_limit = self._knows_timeouts = True
        self.reasons.append(by_limit(name, self._options))


def _read_flags(columns: Columns, count: int) -> list[Array | None]:
    flags = {role: columns.flags(role) for role in ("terminated", "truncated", "done", "start")}
    continues, names = columns.pick("continues"), columns.roles
    given = {names[role]: flag for role, flag in flags.items() if role in names}
    require_rows(given | {names.get("continues", ""): continues}, count, "the rest")
    if continues is not None:
        if flags["done"] is None and "terminated" in names:  # that column then only says "ended"
            flags["done"], names["done"] = flags["terminated"], names.pop("terminated")
        flags["terminated"] = per_row(names["continues"], continues) == 0
    return list(flags.values())


def _jumps(obs: Nest, next_obs: Nest, count: int) -> Array:
    row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves(obs))
    size, pair = RUN_BYTES // (row_bytes + 1) + 1, (window(next_obs, 0, -1), window(obs, 1))

    def jumps_from(start: int) -> Array:
        return ~follows(*map_leaves(lambda column: np.asarray(column[start : start + size]), pair))

    return np.concatenate([np.zeros(0, bool), *map(jumps_from, range(0, count - 1, size))])
