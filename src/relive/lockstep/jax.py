"""A lockstep buffer of JAX arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from operator import itemgetter
from typing import Any

from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import needs
from relive.lockstep import _inputs, _reads, _writes
from relive.lockstep._front import Front
from relive.lockstep._import import from_buffer, layout_for
from relive.lockstep._layout import Layout, make_layout, refuse_options
from relive.lockstep._state import State, new_state
from relive.samplers import Sampler, Uniform
from relive.schema import STEP_KEYS, Schema

with needs("jax", "jax"):
    import jax

    from relive.lockstep._jax_arrays import JaxArrays, Keyed

__all__ = ["LockstepBuffer"]


def _compiled(function: Callable[..., Any], static: int) -> Any:
    """So that a call outside the user's own `jit` is one dispatch. The state follows the `static`
    arguments, and is checked only when the call is traced."""

    @wraps(function)
    def checked(*arguments: Any) -> Any:
        layout, state = arguments[1], arguments[static]
        if (state.forward.shape, state.newest_age.shape) != ((layout.slots,), (layout.num_envs,)):
            raise ValueError(
                "these arrays are those of stacked buffers, which need vmap, or of a buffer with "
                "another capacity or number of envs. To change those, use to_buffer and from_buffer"
            )
        return function(*arguments)

    return jax.jit(checked, static_argnums=range(static))


_add = _compiled(_writes.add, 2)
_end_episodes = _compiled(_writes.end_episodes, 2)
_update_priorities = _compiled(_writes.update_priorities, 2)
_get = _compiled(_reads.get, 3)
_sample = _compiled(_reads.sample, 4)
_sample_sequences = _compiled(_reads.sample_sequences, 4)


class LockstepBuffer(Front):
    """A `Buffer` for envs that step together, as an immutable pytree: a change returns a new one.

    Its calls suit `jit`, `scan`, `vmap` and `shard_map`. A change copies the whole buffer, unless
    that is a loop's carry or is donated. Bad values are counted instead of raised: see `check`.
    Without JAX's 64-bit types, fields have at most 32 bits, and ids are taken modulo 2^31.

    Args:
        capacity: The number of steps kept, over all envs. Its memory is taken at once.
        num_envs: The rows of each add. Row e is env e.
        schema: The fields of one env's step.
        sampler: `Uniform()` or a `Prioritized`.
        check_continuity: As in `Buffer`.
    """

    _xp = JaxArrays()

    def __init__(
        self,
        capacity: int,
        num_envs: int,
        schema: Schema,
        *,
        sampler: Sampler = Uniform(),  # noqa: B008 (immutable)
        check_continuity: bool = True,
        **unsupported: Any,
    ) -> None:
        refuse_options(unsupported)
        self._layout = make_layout(capacity, num_envs, schema, sampler, check_continuity)
        self._state = new_state(self._xp, self._layout)

    @classmethod
    def from_buffer(
        cls,
        buffer: Buffer,
        num_envs: int,
        *,
        capacity: int | None = None,
        sampler: Sampler | None = None,
    ) -> LockstepBuffer:
        """A copy of a `Buffer`'s steps, ids, episodes and priorities.

        Its own stream e goes on as env e, and the open episodes of all other streams end.
        `capacity` and `sampler` default to its own. A smaller capacity keeps the newest steps.
        """
        layout = layout_for(buffer, num_envs, capacity, sampler)
        return _assemble(layout, from_buffer(cls._xp, layout, buffer))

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
    ) -> LockstepBuffer:
        """The buffer with a step of every env added.

        `where` is a bool for each env: rows where it is false aren't stored and take no id. Nor is
        a row with a bad value, which also ends its env's episode.

        Raises:
            SchemaError: A shape or a dtype is wrong.
        """
        xp, layout = self._xp, self._layout
        step = dict(
            zip(STEP_KEYS, (obs, action, reward, next_obs, terminated, truncated), strict=True)
        )
        rows = _inputs.read_rows(xp, layout, self._state.columns, step | extras, where)
        return _assemble(layout, _add(xp, layout, self._state, rows))

    def end_episode(self, where: Any = None) -> LockstepBuffer:
        """The buffer with the open episodes ended: of all envs, or where the mask is true."""
        xp, layout = self._xp, self._layout
        envs = _inputs.read_mask(xp, layout, where)
        return _assemble(layout, _end_episodes(xp, layout, self._state, envs))

    def sample(
        self,
        key: jax.Array,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: Any = None,
        beta: Any = None,
        **unsupported: Any,
    ) -> Batch:
        """As `Buffer.sample`. `gamma` and `beta` may be traced.

        If nothing can be drawn, every row is zeros, with id -1 and weight 0.
        """
        refuse_options(unsupported)
        xp, layout = self._xp, self._layout
        sizes = _inputs.read_batch_size(layout, batch_size), _inputs.read_n_step(n_step, gamma)
        numbers = _inputs.read_gamma(xp, gamma), _inputs.read_beta(xp, layout, beta)
        return Batch(_sample(xp, layout, *sizes, self._state, Keyed(key), *numbers))

    def get(self, ids: Any, *, n_step: int = 1, gamma: Any = None, **unsupported: Any) -> Batch:
        """As `Buffer.get`. The row of an id that isn't stored is zeros, with id -1 and weight 0."""
        refuse_options(unsupported)
        xp, n_step = self._xp, _inputs.read_n_step(n_step, gamma)
        given = _inputs.read_ids_to_get(xp, ids), _inputs.read_gamma(xp, gamma)
        return Batch(_get(xp, self._layout, n_step, self._state, *given))

    def sample_sequences(
        self,
        key: jax.Array,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        gamma: Any = None,
        beta: Any = None,
        **unsupported: Any,
    ) -> Batch:
        """As `Buffer.sample_sequences`, always with padding."""
        refuse_options(unsupported)
        xp, layout = self._xp, self._layout
        count, shape = _inputs.read_sequences(layout, batch_size, length, burn_in, cross_episodes)
        numbers = _inputs.read_gamma(xp, gamma), _inputs.read_beta(xp, layout, beta)
        return Batch(_sample_sequences(xp, layout, count, shape, self._state, Keyed(key), *numbers))

    def update_priorities(self, ids: Any, errors: Any) -> LockstepBuffer:
        """The buffer with new priorities, as `Buffer.update_priorities` sets them.

        An entry with a bad error or id is left out.
        """
        xp, layout = self._xp, self._layout
        entries = _inputs.read_update(xp, layout, ids, errors)
        return _assemble(layout, _update_priorities(xp, layout, self._state, *entries))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._state.size.ndim:
            members = range(len(self._state.size))
            return _stack, tuple(jax.tree.map(itemgetter(member), self) for member in members)
        return type(self).from_buffer, (self.to_buffer(), self.num_envs)


def _stack(*buffers: LockstepBuffer) -> Any:
    """Pickles of stacked buffers refer to this function by name, so it must stay here."""
    return jax.tree.map(lambda *arrays: jax.numpy.stack(arrays), *buffers)


def _assemble(layout: Layout, state: State) -> LockstepBuffer:
    buffer = LockstepBuffer.__new__(LockstepBuffer)
    buffer._layout, buffer._state = layout, state
    return buffer


jax.tree_util.register_pytree_node(
    LockstepBuffer,
    lambda buffer: (buffer._state, buffer._layout),
    lambda layout, parts: _assemble(layout, State(*parts)),
)
