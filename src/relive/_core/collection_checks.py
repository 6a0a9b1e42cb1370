"""Refuses a writer's adds once its steps show a bug of the collection loop.

No single add shows such a bug. So the fast path pauses now and then, and the writer's newest steps
are looked over before the add goes on. A refusal stops a run, so any doubt acquits.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from relive import _kernel
from relive._core import hidden_resets
from relive._core.recent_steps import RecentSteps, fixed_leaves, given_steps, stored_steps
from relive._core.storage import Storage
from relive._schema.fields import match_fields
from relive._util.casting import Array, equal_or_nan, is_tensor, to_array
from relive._util.nests import leaves
from relive.errors import NotStored, SchemaError

FIRST_LOOK = 250  # a writer's steps are looked over after so many, and each time they double
EARLY_LOOK = 6  # for a new writer that gives one array twice, and may last only an episode
FREE_LOOKS, STEPS_PER_LOOK = 100, 1 << 17
STILL_STEPS, MIN_JUMPS = 128, 4
PIECE_BYTES, MAX_BYTES = 2 << 20, 64 << 20  # of observations, read at once
KEPT_BYTES = 256 << 10  # of the paths that wait for a writer's next look

RESET_ROWS = (
    "rows that only reset an env are given as steps: after each episode's end comes a row that "
    "leads from the final observation to a new start, with no reward. That is Gymnasium's "
    "next-step autoreset. Use relive.integrations.gymnasium.record, or leave those rows out and "
    "pass streams="
)
RESET_AT_TIMEOUTS = (
    "the next_obs of each truncated step is the next episode's start, so values would be "
    "bootstrapped from the wrong state. That is same-step autoreset. Use "
    "relive.integrations.gymnasium.record, or give the final observation as next_obs, such as "
    'info["final_obs"]'
)
ALIASED = (
    "{obs} and {next_obs} are equal in each step, and yet change from step to step. They are one "
    "array, which the env overwrites, or obs is assigned too early. Take a copy before the step: "
    "obs = copy.deepcopy(obs)"
)
ALREADY_STORED = (
    ". The steps that this writer has stored have the same fault, so clear() the buffer or make a "
    "new one"
)
IF_MEANT = ". If the steps are meant to be so, pass check_collection=False to the buffer"


class LookBudget:
    """Bounds the looks that a buffer's many short-lived writers, or its small capacity, ask for."""

    def __init__(self) -> None:
        self.spent = 0

    def allows(self, added: int) -> bool:
        return self.spent < FREE_LOOKS + added // STEPS_PER_LOOK


class Call(NamedTuple):
    """An add that is about to be made, with the caller's own arrays."""

    step: Mapping[str, Any]
    rows: int
    streams: Array


class CollectionChecks:
    """Those of one writer. They judge only its own steps, and refuse only its own adds."""

    def __init__(self, storage: Storage, streams: _kernel.Streams, budget: LookBudget) -> None:
        self._storage, self._streams, self._budget = storage, streams, budget
        self._first_id, self._is_new = _next_id(storage), True
        self._fault: str | None = None
        self._paths: dict[bool, Array] = {}  # too few to judge, by whether they are at timeouts
        self._watched: dict[int, tuple[Any, int]] = {}  # a leaf given twice, and its checksum
        self.ends_by_hand = 0  # calls of `end_episode` since the last look
        streams.pause_at = 0

    def before_add(self, call: Call) -> None:
        """Raises if the add must be refused. The fast path then stays paused."""
        streams, written = self._streams, self._streams.steps_written
        if written < streams.pause_at:
            return
        if self._fault and not self._storage.store.size():
            self._fault, self._paths, self._watched = None, {}, {}
        if self._is_new and not self._budget.allows(self._first_id):
            self._is_new, streams.pause_at = False, STEPS_PER_LOOK
            return
        if not self._fault:
            given_twice = self._given_twice(call)
            if not self._is_new:
                self._fault = self._look_at_stored(call, given_twice)
        if self._fault:
            raise SchemaError(self._fault + ALREADY_STORED + IF_MEANT)
        if call.rows >= FIRST_LOOK and (fault := self._look_at_given(call)):
            raise SchemaError(fault + IF_MEANT)

        self._budget.spent += not self._is_new or call.rows >= FIRST_LOOK
        watches = given_twice if call.streams.size == call.rows else {}
        self._watched = {number: (leaf, _checksum(leaf)) for number, leaf in watches.items()}
        streams.pause_at = written + self._steps_to_next_look(written, call.rows)
        self._is_new, self.ends_by_hand = False, 0

    def _steps_to_next_look(self, written: int, rows: int) -> int:
        if self._is_new and self._watched and self._first_id >= FIRST_LOOK:
            return EARLY_LOOK * rows
        steps = max(written, FIRST_LOOK - written)
        if self._paths and self._budget.allows(_next_id(self._storage)):
            # More paths are wanted, and would be evicted unseen.
            return min(steps, max(self._storage.settings.capacity, FIRST_LOOK))
        return steps

    def _look_at_stored(self, call: Call, given_twice: dict[int, Any]) -> str | None:
        overwritten = [
            number
            for number, (leaf, checksum) in self._watched.items()
            if number in given_twice and _checksum(leaf) != checksum
        ]
        with suppress(NotStored):  # another writer has evicted them meanwhile
            steps = stored_steps(self._storage, self._streams, call.streams, self._first_id)
            if steps is not None:
                by_hand = self.ends_by_hand * int(np.sum(~steps.follows))
                aliased = self._find_aliasing(steps, overwritten, by_hand)
                return aliased or self._find_resets(steps, self._paths)
        return None

    def _look_at_given(self, call: Call) -> str | None:
        """A call with many steps may be its writer's last, so it is judged by itself too."""
        steps = given_steps(self._storage, *call)
        return self._find_aliasing(steps, [], 0) or self._find_resets(steps, {})

    def _find_resets(self, steps: RecentSteps, kept: dict[bool, Array]) -> str | None:
        """Adds the paths in `kept` to the evidence, and leaves there those that are too few."""
        fields = list(leaves(self._storage.fields["obs"]))
        size = sum(field.nbytes for field in fields)
        most = min(MAX_BYTES // (6 * size + 1), hidden_resets.MAX_PATHS)
        # What can't be measured might be just what carries on from one episode to the next.
        is_measurable = all(not f.ragged and f.dtype.kind in "biuf" for f in fields)
        if not size or not is_measurable or most < hidden_resets.MIN_PATHS:
            return None
        for at_timeouts, find, fault in (
            (False, hidden_resets.paths_after_flags, RESET_ROWS),
            (True, hidden_resets.paths_at_timeouts, RESET_AT_TIMEOUTS),
        ):
            new, old = find(steps, most), kept.pop(at_timeouts, None)
            if new is None or not (parts := [p for p in (old, new) if p is not None and len(p)]):
                continue
            paths = hidden_resets.distinct(np.concatenate(parts))
            if hidden_resets.hides_a_reset(paths[-most:], at_timeouts):
                return fault
            if max(len(new), len(paths)) < most and paths.nbytes <= KEPT_BYTES:
                kept[at_timeouts] = paths
        return None

    def _find_aliasing(
        self, steps: RecentSteps, overwritten: list[int], ends_by_hand: int
    ) -> str | None:
        """Finds observations that never change within a step, and yet jump between steps.

        Args:
            overwritten: The leaves for which one array was given twice, and has changed since.
            ends_by_hand: How many of the jumps `end_episode` might explain.
        """
        storage = self._storage
        obs, next_obs = fixed_leaves(storage, "obs"), fixed_leaves(storage, "next_obs")
        goes_on = ~(steps.terminated | steps.truncated)
        rows = np.flatnonzero(goes_on[:-1] & steps.follows[1:] & goes_on[1:])[-STILL_STEPS:]
        sees_all = len(obs) == len(list(leaves(storage.fields["obs"])))
        # Without an array that was seen to be overwritten, it takes many steps and every leaf.
        enough = min(STILL_STEPS, max(storage.settings.capacity // 2, STILL_STEPS // 4))
        values_suffice = sees_all and storage.settings.check_continuity and len(rows) >= enough
        if not obs or not len(rows) or not (overwritten or values_suffice):
            return None

        is_still, jumps = np.ones(len(obs), bool), np.zeros(len(obs), int)
        piece = max(PIECE_BYTES // (4 * sum(field.nbytes for field in obs) + 1), 1)
        for part in np.split(rows, range(min(piece, 2), len(rows), piece)):
            values = steps.read(np.append(part, part + 1))
            for number, (before, after) in enumerate(zip(*values[:2], strict=True)):
                is_still[number] &= equal_or_nan(before, after).all()
                continues = equal_or_nan(after[: len(part)], before[len(part) :]).all(axis=1)
                jumps[number] += np.sum(~continues)
            if not (is_still[overwritten].any() or is_still.all()):
                return None

        jumps -= ends_by_hand
        is_whole, mostly_jumps = sees_all and is_still.all(), 2 * jumps > len(rows)
        if is_whole and values_suffice and mostly_jumps.any():
            return ALIASED.format(obs="obs", next_obs="next_obs")
        # One leaf that seldom jumps may be a goal, which is rightly changed between steps.
        is_aliased = is_still & (jumps >= MIN_JUMPS) & (is_whole | mostly_jumps)
        found = next((number for number in overwritten if is_aliased[number]), None)
        if found is None:
            return None
        return ALIASED.format(obs=obs[found].name, next_obs=next_obs[found].name)

    def _given_twice(self, call: Call) -> dict[int, Any]:
        """The arrays that are in both `obs` and `next_obs`, by their number among fixed leaves."""
        obs, next_obs = (
            [
                leaf
                for field, leaf in match_fields(self._storage.fields[key], call.step[key], (key,))
                if not field.ragged
            ]
            for key in ("obs", "next_obs")
        )
        pairs = enumerate(zip(obs, next_obs, strict=True))
        return {number: leaf for number, (leaf, other) in pairs if _is_one_array(leaf, other)}


def _is_one_array(a: Any, b: Any) -> bool:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a is b or (np.may_share_memory(a, b) and a.ctypes.data == b.ctypes.data)
    if is_tensor(a) and is_tensor(b):
        with suppress(RuntimeError):  # a sparse tensor has no address
            return bool(a.device == b.device and a.data_ptr() == b.data_ptr() != 0)
    return a is b and isinstance(a, list)


def _checksum(leaf: Any) -> int:
    return hash(to_array("obs", leaf).tobytes())


def _next_id(storage: Storage) -> int:
    return storage.store.oldest_id() + storage.store.size()
