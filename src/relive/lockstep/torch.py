"""A lockstep buffer of torch tensors."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from relive._core.lineage import Lineage, branched, new_lineage
from relive._util import arguments
from relive._util.kinds import Device
from relive._util.system import on_fork
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import ChangedCopy, needs
from relive.lockstep import _inputs, _reads, _writes
from relive.lockstep._base import LockstepBase
from relive.lockstep._import import from_buffer, spec_for
from relive.lockstep._spec import NoOptions, Spec, make_spec, refuse_options
from relive.lockstep._state import COUNTED, State, arrays_in, new_state, read_counts
from relive.options import LoadOptions
from relive.samplers import Sampler, Uniform
from relive.schema import Schema
from relive.views.wanted import Offsets

with needs("torch", "torch"):
    import torch

    from relive.lockstep._torch_arrays import SplitMix, TorchArrays

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["LockstepBuffer"]

_LIVE: WeakValueDictionary[int, LockstepBuffer] = WeakValueDictionary()


class LockstepBuffer(LockstepBase[torch.Tensor]):
    """A `Buffer` for envs that step together, in which no add, draw or update waits for the device.

    Those calls change their tensors in place and have fixed shapes, so they suit `torch.compile`
    and CUDA graphs. Bad values are counted instead of raised: see `check`. Use it from one thread.

    Args:
        capacity: The number of steps kept, over all envs. Its memory is taken at once.
        num_envs: The rows of each add. Row e is env e.
        schema: The fields of one env's step.
        sampler: `Uniform()`, a `Recent` or a `Prioritized`.
        max_episodes: Stores each observation once, with room for so many final ones. If more
            episodes end among the stored steps, the oldest steps are evicted early.
        check_continuity: As in `Buffer`.
        device: Where everything lives. By default, torch's default device.
        seed: The same seed and calls give the same batches. No global random state is used.
    """

    _OWN_ATTRIBUTES = "_spec", "_state", "_xp", "_random", "_lineage", "_copies", "_is_copy"

    _copies: int  # how many were made for other processes
    _is_copy: bool  # of another process's buffer, until `adopt`
    _lineage: Lineage

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        schema: Schema,
        *,
        sampler: Sampler = Uniform(),  # noqa: B008 (immutable)
        max_episodes: int | None = None,
        check_continuity: bool = True,
        device: Device | None = None,
        seed: int | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> None:
        refuse_options(unsupported)
        spec = make_spec(capacity, num_envs, schema, sampler, check_continuity, max_episodes)
        self._set_up(spec, device, seed, None)

    @classmethod
    def from_buffer(
        cls,
        buffer: Buffer,
        num_envs: int,
        *,
        capacity: int | None = None,
        sampler: Sampler | None = None,
        max_episodes: int | None = None,
        device: Device | None = None,
        seed: int | None = None,
    ) -> Self:
        """A copy of a `Buffer`'s steps, ids, episodes and priorities.

        The buffer's own stream e goes on as env e, and the open episodes of all other streams end.
        `capacity` and `sampler` default to the buffer's. A smaller capacity keeps the newest steps,
        and so does a `max_episodes` that is too small for all.
        If the buffer has `when_full="raise"`, the copy takes adds only if it is given a `capacity`.
        """
        result = cls.__new__(cls)
        result._set_up(
            spec_for(buffer, num_envs, capacity, sampler, max_episodes), device, seed, buffer
        )
        return result

    @property
    def device(self) -> torch.device:
        """Where the steps and the batches are."""
        return self._random.position.device

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        where: Any = None,
        **extras: Any,
    ) -> torch.Tensor:
        """Adds a step of every env, and returns the ids, `(E,)`, with -1 for a row left out.

        `where` is a bool for each env: rows where it is false aren't stored and take no id. Nor is
        a row with a bad value, which also ends its env's episode.

        Raises:
            SchemaError: A shape or a dtype is wrong. Nothing has changed.
        """
        xp, spec = self._xp, self._spec
        core = obs, action, reward, next_obs, terminated, truncated
        steps = _inputs.read_steps(xp, spec, self._state, core, extras, where)
        self._change(_writes.add, steps, _writes.look_back(xp, spec, self._state, steps))
        ids = self._state.counts[0] - 1 - self._state.newest_age
        return torch.where(steps.kept, ids, -1)

    def end_episode(self, where: Any = None) -> None:
        """Ends the open episodes of all envs, or of those where the mask is true."""
        envs = _inputs.read_mask(self._xp, self._spec, where)
        self._change(_writes.end_episodes, envs)

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | torch.Tensor | None = None,
        beta: float | torch.Tensor | None = None,
        offsets: Offsets | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> Batch[torch.Tensor]:
        """As `Buffer.sample`. `gamma` and `beta` may be scalars on the device.

        If nothing can be drawn, every row is zeros, with id -1 and weight 0.
        """
        refuse_options(unsupported)
        xp, spec = self._xp, self._spec
        sizes = _inputs.read_draw(
            spec, batch_size, _inputs.read_windows(spec, n_step, gamma, offsets)
        )
        numbers = _inputs.read_gamma(xp, gamma), _inputs.read_beta(xp, spec, beta)
        values = _reads.sample(xp, spec, *sizes, self._state, self._random, *numbers)
        found = (values["id"] >= 0).sum()
        self._count(sampled=found, empty_rows=sizes[0] - found)
        return Batch(values)

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | torch.Tensor | None = None,
        offsets: Offsets | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> Batch[torch.Tensor]:
        """As `Buffer.get`. The row of an id that isn't stored is zeros, with id -1 and weight 0."""
        refuse_options(unsupported)
        xp, shape = self._xp, _inputs.read_windows(self._spec, n_step, gamma, offsets)
        given = _inputs.read_ids_to_get(xp, ids), _inputs.read_gamma(xp, gamma)
        values = _reads.get(xp, self._spec, shape, self._state, *given)
        self._count(missing_ids=(values["id"] < 0).sum())
        return Batch(values)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        gamma: float | torch.Tensor | None = None,
        beta: float | torch.Tensor | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> Batch[torch.Tensor]:
        """As `Buffer.sample_sequences`, always with padding."""
        refuse_options(unsupported)
        xp, spec = self._xp, self._spec
        count, shape = _inputs.read_sequences(spec, batch_size, length, burn_in, cross_episodes)
        numbers = _inputs.read_gamma(xp, gamma), _inputs.read_beta(xp, spec, beta)
        values = _reads.sample_sequences(
            xp, spec, count, shape, self._state, self._random, *numbers
        )
        self._count(sampled=values["valid"].sum(), empty_rows=(values["anchor_id"] < 0).sum())
        return Batch(values)

    def update_priorities(self, ids: Any, errors: Any) -> None:
        """As `Buffer.update_priorities`. An entry with a bad error or id is left out."""
        entries = _inputs.read_update(self._xp, self._spec, ids, errors)
        self._change(_writes.update_priorities, *entries)

    def adopt(self) -> None:
        """As `Buffer.adopt`: lets a process change its copy of another process's buffer."""
        if self._is_copy:
            counts = read_counts(self._xp, self._state)
            counts["completed"] = counts["episodes"] - counts["cuts"]
            self._lineage = branched(self._lineage, counts)
            self._is_copy = False

    def to_buffer(self, **options: Unpack[LoadOptions]) -> Buffer:
        buffer = super().to_buffer(**options)
        buffer._core.lineage = branched(self._lineage, buffer._core.require().counts())
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:  # whichever pickler is at work
            return self._reduce_for_a_process()
        # The pickle's only tensor carries the device, so that `map_location` can change it.
        parts = type(self), self.to_buffer(), self.num_envs, self._random.position.clone()
        return _unpickle, (*parts, *self._pickled_options()), self.__getstate__() or None

    def _reduce_for_a_process(self) -> tuple[Any, ...]:
        # It sends no tensor, since torch would share that, and the sender would have to keep it.
        parts = type(self), self.to_buffer(), self.num_envs
        random = int(self._random.position), self.device
        parent = multiprocessing.parent_process()
        owners = (os.getpid(), parent.pid if parent else None)
        self._copies += 1
        sent = parts, *random, self._copies, owners, self._pickled_options()
        return _unpickle_elsewhere, sent, self.__getstate__() or None

    def _set_up(self, spec: Spec, device: Any, seed: int | None, source: Buffer | None) -> None:
        seed = seed if seed is None else arguments.integer("seed", seed, least=0, most=2**128)
        start = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64).item()
        # Tensors that were made in inference mode couldn't be changed outside it.
        with torch.inference_mode(False):
            self._random = SplitMix(torch.full((), start, device=device))
            xp = TorchArrays(self.device)
            if source is None:
                self._state, self._lineage = new_state(xp, spec), new_lineage()
            else:
                self._state, self._lineage = from_buffer(xp, spec, source)
        # `torch.compile` makes no CUDA graph of a function that changes a tensor which may move.
        for tensor in (*arrays_in(self._state), self._random.position):
            torch._dynamo.mark_static_address(tensor)
        self._xp, self._spec = xp, spec
        self._copies, self._is_copy = 0, False
        _LIVE[id(self)] = self
        reduction.register(type(self), type(self)._reduce_for_a_process)

    def _change(self, write: Callable[..., State], *given: Any) -> None:
        if self._is_copy:
            raise ChangedCopy(
                "this process has only a copy of the buffer, so a change would be lost to the "
                "process that it came from. If this process is to own its copy, call adopt() first"
            )
        state = None
        try:
            state = write(self._xp, self._spec, self._state, *given)
            self._become(state)
        except (KeyboardInterrupt, SystemExit):
            # The handler may well save the buffer. Either half of a change can be made twice.
            self._become(
                write(self._xp, self._spec, self._state, *given) if state is None else state
            )
            raise

    def _become(self, state: State) -> None:
        """Copies a new state into the old tensors, which a CUDA graph knows by their addresses."""
        for old, new in zip(arrays_in(self._state), arrays_in(state), strict=True):
            if new is not old:
                old.copy_(new)

    def _count(self, **amounts: torch.Tensor) -> None:
        for name, amount in amounts.items():
            self._state.counts[COUNTED.index(name)].add_(amount)


def _unpickle(
    cls: type[LockstepBuffer],
    buffer: Buffer,
    num_envs: int,
    position: torch.Tensor,
    max_episodes: int | None = None,
    early_evictions: int = 0,
) -> LockstepBuffer:
    """Pickles refer to this function by name, so it must stay here."""
    result = cls.from_buffer(buffer, num_envs, max_episodes=max_episodes, device=position.device)
    result._random.position.copy_(position)
    result._count_early_evictions(early_evictions)
    return result


def _unpickle_elsewhere(
    parts: tuple[type[LockstepBuffer], Buffer, int],
    position: int,
    device: torch.device,
    number: int,
    owners: tuple[int, int | None],
    options: tuple[int, ...],
) -> LockstepBuffer:
    """A worker gets a copy, as by a fork. A buffer that a worker sends back is its parent's own."""
    result = _unpickle(*parts, torch.tensor(position, device=device), *options)
    if os.getpid() not in owners:
        result._is_copy = True
        result._random.part(number)
    return result


def _before_fork() -> None:
    for buffer in list(_LIVE.values()):
        buffer._copies += 1


def _in_forked_child() -> None:
    for buffer in list(_LIVE.values()):
        buffer._is_copy = True
        if buffer.device.type == "cpu":  # a forked process can't use any other
            buffer._random.part(buffer._copies)


on_fork(before=_before_fork, after_in_child=_in_forked_child)
