"""What the torch and the JAX buffer have in common."""

from typing import Any

from relive.buffer import Buffer, Stats
from relive.lockstep._arrays import Arrays, Tensor
from relive.lockstep._counts import as_stats, raise_for_faults, read_counts
from relive.lockstep._export import to_buffer
from relive.lockstep._layout import Layout
from relive.lockstep._state import State
from relive.samplers import Sampler
from relive.schema import Schema


class Front:
    _xp: Arrays
    _layout: Layout
    _state: State

    @property
    def capacity(self) -> int:
        """The most steps that the buffer holds, over all envs."""
        return self._layout.capacity

    @property
    def num_envs(self) -> int:
        """The rows of an add."""
        return self._layout.num_envs

    @property
    def schema(self) -> Schema:
        """The fields of one env's step."""
        return self._layout.schema

    @property
    def sampler(self) -> Sampler:
        """The rule by which steps are drawn."""
        return self._layout.sampler

    @property
    def size(self) -> Tensor:
        """The number of stored steps, as a scalar on the device."""
        return self._state.size + 0  # a copy, which later adds leave alone

    def check(self) -> None:
        """Waits for the device, and raises if it has ever counted a bad value.

        The message has every count, and the error's type is that of the first.

        Raises:
            SchemaError: Rows were left out, for a NaN or infinite reward or a cast that lost.
            ValueError: Priorities weren't set, for a bad error or an id that was never issued.
            KeyError: In torch, `get` was given ids that aren't stored.
            NotEnoughData: In torch, a draw found nothing to draw.
        """
        raise_for_faults(read_counts(self._xp, self._state))

    def stats(self) -> Stats:
        """Waits for the device, and returns the counters. In JAX, draws aren't counted."""
        return as_stats(read_counts(self._xp, self._state), self._state)

    def to_buffer(self, **options: Any) -> Buffer:
        """A `Buffer` with the same steps, ids, episodes and priorities. Env e is its stream e.

        `options` are arguments of `Buffer`, such as `seed`, `compress` or a smaller `capacity`,
        which keeps the newest steps.
        """
        return to_buffer(self._xp, self._layout, self._state, options)

    def __repr__(self) -> str:
        return (
            f"<LockstepBuffer of {self.capacity:,} steps from {self.num_envs:,} envs, "
            f"{self.sampler}, {self.schema}>"
        )
