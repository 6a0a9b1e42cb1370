"""A lockstep buffer of torch tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from relive._util import arguments
from relive._util.kinds import Device
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import needs
from relive.lockstep import _inputs, _reads, _writes
from relive.lockstep._base import LockstepBase
from relive.lockstep._import import from_buffer, spec_for
from relive.lockstep._spec import NoOptions, Spec, make_spec, refuse_options
from relive.lockstep._state import State, arrays_in, counted, ids_at, new_state
from relive.samplers import Sampler, Uniform
from relive.schema import Schema

with needs("torch", "torch"):
    import torch

    from relive.lockstep._torch_arrays import SplitMix, TorchArrays

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LockstepBuffer"]


class LockstepBuffer(LockstepBase[torch.Tensor]):
    """A `Buffer` for envs that step together, in which no add, draw or update waits for the device.

    Those calls change their tensors in place and have fixed shapes, so they suit `torch.compile`
    and CUDA graphs. Bad values are counted instead of raised: see `check`. Use it from one thread.

    Args:
        capacity: The number of steps kept, over all envs. Its memory is taken at once.
        num_envs: The rows of each add. Row e is env e.
        schema: The fields of one env's step.
        sampler: `Uniform()` or a `Prioritized`.
        check_continuity: As in `Buffer`.
        device: Where everything lives. By default, torch's default device.
        seed: The same seed and calls give the same batches. No global random state is used.
    """

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        schema: Schema,
        *,
        sampler: Sampler = Uniform(),  # noqa: B008 (immutable)
        check_continuity: bool = True,
        device: Device | None = None,
        seed: int | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> None:
        refuse_options(unsupported)
        spec = make_spec(capacity, num_envs, schema, sampler, check_continuity)
        self._set_up(spec, device, seed, None)

    @classmethod
    def from_buffer(
        cls,
        buffer: Buffer,
        num_envs: int,
        *,
        capacity: int | None = None,
        sampler: Sampler | None = None,
        device: Device | None = None,
        seed: int | None = None,
    ) -> LockstepBuffer:
        """A copy of a `Buffer`'s steps, ids, episodes and priorities.

        The buffer's own stream e goes on as env e, and the open episodes of all other streams end.
        `capacity` and `sampler` default to the buffer's. A smaller capacity keeps the newest steps.
        """
        result = cls.__new__(cls)
        result._set_up(spec_for(buffer, num_envs, capacity, sampler), device, seed, buffer)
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
        self._become(_writes.add(xp, spec, self._state, steps))
        ages = torch.where(steps.wanted & ~steps.is_bad, self._state.newest_age, -1)
        ids: torch.Tensor = ids_at(xp, self._state, ages)
        return ids

    def end_episode(self, where: Any = None) -> None:
        """Ends the open episodes of all envs, or of those where the mask is true."""
        envs = _inputs.read_mask(self._xp, self._spec, where)
        self._become(_writes.end_episodes(self._xp, self._spec, self._state, envs))

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | torch.Tensor | None = None,
        beta: float | torch.Tensor | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> Batch[torch.Tensor]:
        """As `Buffer.sample`. `gamma` and `beta` may be scalars on the device.

        If nothing can be drawn, every row is zeros, with id -1 and weight 0.
        """
        refuse_options(unsupported)
        xp, spec = self._xp, self._spec
        sizes = _inputs.read_batch_size(spec, batch_size), _inputs.read_n_step(n_step, gamma)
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
        **unsupported: Unpack[NoOptions],
    ) -> Batch[torch.Tensor]:
        """As `Buffer.get`. The row of an id that isn't stored is zeros, with id -1 and weight 0."""
        refuse_options(unsupported)
        xp, n_step = self._xp, _inputs.read_n_step(n_step, gamma)
        given = _inputs.read_ids_to_get(xp, ids), _inputs.read_gamma(xp, gamma)
        values = _reads.get(xp, self._spec, n_step, self._state, *given)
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
        self._become(_writes.update_priorities(self._xp, self._spec, self._state, *entries))

    def __reduce__(self) -> tuple[Any, ...]:
        # The pickle's only tensor carries the device, so that `map_location` can change it.
        position = self._random.position.clone()
        return _unpickle, (type(self), self.to_buffer(), self.num_envs, position)

    def _set_up(self, spec: Spec, device: Any, seed: int | None, source: Buffer | None) -> None:
        seed = seed if seed is None else arguments.integer("seed", seed, least=0, most=2**128)
        start = np.random.SeedSequence(seed).generate_state(1, np.uint64).view(np.int64).item()
        # Tensors that were made in inference mode couldn't be changed outside it.
        with torch.inference_mode(False):
            self._random = SplitMix(torch.full((), start, device=device))
            xp = TorchArrays(self.device)
            self._state = new_state(xp, spec) if source is None else from_buffer(xp, spec, source)
        self._xp, self._spec = xp, spec

    def _become(self, state: State) -> None:
        """Copies a new state into the old tensors, which a CUDA graph knows by their addresses."""
        for old, new in zip(arrays_in(self._state), arrays_in(state), strict=True):
            if new is not old:
                old.copy_(new)

    def _count(self, **amounts: torch.Tensor) -> None:
        self._state.counts.copy_(counted(self._xp, self._state, **amounts).counts)


def _unpickle(
    cls: type[LockstepBuffer], buffer: Buffer, num_envs: int, position: torch.Tensor
) -> LockstepBuffer:
    """Pickles refer to this function by name, so it must stay here."""
    result = cls.from_buffer(buffer, num_envs, device=position.device)
    result._random.position.copy_(position)
    return result
