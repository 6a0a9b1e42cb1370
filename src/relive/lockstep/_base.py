"""What the torch and the JAX buffer have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from relive._util.kinds import Kind
from relive._util.subclasses import added_attributes, set_attributes
from relive.buffer import Buffer, Stats
from relive.lockstep._arrays import Arrays
from relive.lockstep._export import refuse_stacked, to_buffer
from relive.lockstep._spec import Spec
from relive.lockstep._state import (
    COUNTED,
    COUNTERS,
    FAULTS,
    State,
    arrays_in,
    largest_id,
    read_counts,
    without_faults,
)
from relive.options import LoadOptions
from relive.samplers import Sampler
from relive.schema import Schema

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LockstepBase(ABC, Generic[Kind]):
    _OWN_ATTRIBUTES: tuple[str, ...] = ("_spec", "_state")

    _xp: Arrays
    _spec: Spec
    _state: State

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds, over all envs."""
        return self._spec.capacity

    @property
    def num_envs(self) -> int:
        """The rows of an add."""
        return self._spec.num_envs

    @property
    def schema(self) -> Schema:
        """The fields of one env's step."""
        return self._spec.schema

    @property
    def sampler(self) -> Sampler:
        """The rule by which steps are drawn."""
        return self._spec.sampler

    @property
    def max_episodes(self) -> int | None:
        """How many final observations it has room for, or None if each step holds its own."""
        return self._spec.max_episodes

    @property
    def size(self) -> Kind:
        """The number of stored steps, as a scalar on the device."""
        copy: Kind = self._state.size + 0  # later adds leave a copy alone
        return copy

    def check(self) -> None:
        """Waits for the device, and raises if it has counted a bad value since the last report.

        `stats`, `to_buffer`, a copy and a pickle wait too, and raise the same. The report clears
        this object's counts of bad values, so a second call succeeds. The message has every count,
        and the error's type is that of the first.

        Raises:
            SchemaError: Rows were left out, for a NaN or infinite reward or a cast that lost. Or
                one changing array was given as both `obs` and `next_obs`.
            ValueError: Priorities weren't set, for a bad error or an id that was never issued.
            KeyError: In torch, `get` was given ids that aren't stored.
            NotEnoughData: In torch, a draw found nothing to draw.
        """
        self._checked_counts()

    def stats(self) -> Stats:
        """Makes a `check`, and returns the counters. In JAX, draws aren't counted."""
        counts = self._checked_counts()
        return Stats(
            **{name: counts[name] for name in (*COUNTERS, "size", "early_evictions")},
            replay_ratio=counts["sampled"] / max(counts["added"], 1),
            drawable=counts["size"],
            nbytes=sum(array.nbytes for array in arrays_in(self._state)),
        )

    def to_buffer(self, **options: Unpack[LoadOptions]) -> Buffer:
        """A `Buffer` with the same steps, ids, episodes and priorities. Env e is its stream e.

        `options` are arguments of `Buffer`, such as `seed`, `compress` or a smaller `capacity`,
        which keeps the newest steps. It begins with a `check`.
        """
        refuse_stacked(self._state)
        counts = self._checked_counts()
        return to_buffer(self._xp, self._spec, self._state, counts, dict(options))

    def __getstate__(self) -> Any:
        return added_attributes(self, self._OWN_ATTRIBUTES)

    def __setstate__(self, state: Any) -> None:
        set_attributes(self, state)

    def __repr__(self) -> str:
        return (
            f"<LockstepBuffer of {self.capacity:,} steps from {self.num_envs:,} envs, "
            f"{self.sampler}, {self.schema}>"
        )

    def _pickled_options(self) -> tuple[int, ...]:
        """What a pickle holds beside a `Buffer` of the steps."""
        if self.max_episodes is None:
            return ()
        return self.max_episodes, self.stats().early_evictions

    def _count_early_evictions(self, count: int) -> None:
        carry, rest = divmod(count, largest_id(self._xp) + 1)
        mask = self._xp.from_host(np.array([name == "early_evictions" for name in COUNTED]))
        counts, carries = self._state.counts + mask * rest, self._state.carries + mask * carry
        self._become(self._state._replace(counts=counts, carries=carries))

    @abstractmethod
    def _become(self, state: State) -> None:
        """Makes this object hold a new state."""

    def _checked_counts(self) -> dict[str, int]:
        counts = read_counts(self._xp, self._state)
        if found := [name for name in FAULTS if counts[name]]:
            self._become(without_faults(self._xp, self._state))
            error_type, _ = FAULTS[found[0]]
            reasons = "; ".join(FAULTS[name][1].format(counts[name]) for name in found)
            raise error_type(
                f"{reasons}. The buffer is intact, and reports this once: the same call on the "
                "same object will now succeed"
            )
        return counts
