"""A lockstep buffer of JAX arrays."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from relive._util.subclasses import set_attributes
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import needs
from relive.lockstep import _inputs, _reads, _writes
from relive.lockstep._arrays import Arrays
from relive.lockstep._base import LockstepBase
from relive.lockstep._import import from_buffer, spec_for
from relive.lockstep._spec import NoOptions, Spec, make_spec, refuse_options
from relive.lockstep._state import COUNTED, State, new_state
from relive.samplers import Sampler, Uniform
from relive.schema import Schema
from relive.views.wanted import Offsets

with needs("jax", "jax"):
    import jax

    from relive.lockstep._jax_arrays import JaxArrays, Keyed

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["LockstepBuffer"]

_FIRST_COUNTED = 10  # the number of counts in release 0.1


def _compiled(function: Callable[..., Any], static: int) -> Any:
    """Jits a function, so that a call outside the user's own `jit` is one dispatch.

    The state follows the first `static` arguments. Its shapes are checked when a call is traced.
    """

    @wraps(function)
    def checked(*arguments: Any) -> Any:
        spec, state = arguments[1], arguments[static]
        rows = [state.forward.shape, state.newest_age.shape, *(c.shape[:1] for c in state.columns)]
        wanted = spec.slots, spec.num_envs, *map(spec.rows_of, range(len(spec.columns)))
        if rows != [(count,) for count in wanted]:
            raise ValueError(
                "these arrays are those of stacked buffers, which need vmap, or of a buffer with "
                "another capacity, num_envs or max_episodes. To change those, use to_buffer and "
                "from_buffer"
            )
        return function(*arguments)

    return jax.jit(checked, static_argnums=range(static))


def _whole_add(xp: Arrays, spec: Spec, state: State, steps: _inputs.NewSteps) -> State:
    return _writes.add(xp, spec, state, steps, _writes.look_back(xp, spec, state, steps))


_add = _compiled(_whole_add, 2)
_end_episodes = _compiled(_writes.end_episodes, 2)
_update_priorities = _compiled(_writes.update_priorities, 2)
_get = _compiled(_reads.get, 3)
_sample = _compiled(_reads.sample, 4)
_sample_sequences = _compiled(_reads.sample_sequences, 4)


class LockstepBuffer(LockstepBase[jax.Array]):
    """A `Buffer` for envs that step together, as an immutable pytree: a change returns a new one.

    Its calls suit `jit`, `scan`, `vmap` and `shard_map`. A change copies the whole buffer, unless
    that is a loop's carry or is donated. Bad values are counted instead of raised: see `check`.
    A report of them changes this object, by clearing those counts.
    Without JAX's 64-bit types, fields have at most 32 bits, and ids are taken modulo 2^31.

    Args:
        capacity: The number of steps kept, over all envs. Its memory is taken at once.
        num_envs: The rows of each add. Row e is env e.
        schema: The fields of one env's step.
        sampler: `Uniform()`, a `Recent` or a `Prioritized`.
        max_episodes: Stores each observation once, with room for so many final ones. If more
            episodes end among the stored steps, the oldest steps are evicted early.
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
        max_episodes: int | None = None,
        check_continuity: bool = True,
        **unsupported: Unpack[NoOptions],
    ) -> None:
        refuse_options(unsupported)
        self._spec = make_spec(capacity, num_envs, schema, sampler, check_continuity, max_episodes)
        self._state = new_state(self._xp, self._spec)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        jax.tree_util.register_pytree_node(cls, _flatten, partial(_unflatten, cls))

    @classmethod
    def from_buffer(
        cls,
        buffer: Buffer,
        num_envs: int,
        *,
        capacity: int | None = None,
        sampler: Sampler | None = None,
        max_episodes: int | None = None,
    ) -> Self:
        """A copy of a `Buffer`'s steps, ids, episodes and priorities.

        The buffer's own stream e goes on as env e, and the open episodes of all other streams end.
        `capacity` and `sampler` default to the buffer's. A smaller capacity keeps the newest steps,
        and so does a `max_episodes` that is too small for all.
        If the buffer has `when_full="raise"`, the copy takes adds only if it is given a `capacity`.
        """
        spec = spec_for(buffer, num_envs, capacity, sampler, max_episodes)
        result = cls.__new__(cls)
        result._spec, result._state = spec, from_buffer(cls._xp, spec, buffer)[0]
        return result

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
    ) -> Self:
        """The buffer with a step of every env added.

        `where` is a bool for each env: rows where it is false aren't stored and take no id. Nor is
        a row with a bad value, which also ends its env's episode.

        Raises:
            SchemaError: A shape or a dtype is wrong.
        """
        xp, spec = self._xp, self._spec
        core = obs, action, reward, next_obs, terminated, truncated
        steps = _inputs.read_steps(xp, spec, self._state, core, extras, where)
        return self._with(_add(xp, spec, self._state, steps))

    def end_episode(self, where: Any = None) -> Self:
        """The buffer with the open episodes ended: of all envs, or where the mask is true."""
        xp, spec = self._xp, self._spec
        envs = _inputs.read_mask(xp, spec, where)
        return self._with(_end_episodes(xp, spec, self._state, envs))

    def sample(
        self,
        key: jax.Array,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | jax.Array | None = None,
        beta: float | jax.Array | None = None,
        offsets: Offsets | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> Batch[jax.Array]:
        """As `Buffer.sample`. `gamma` and `beta` may be traced.

        If nothing can be drawn, every row is zeros, with id -1 and weight 0.
        """
        refuse_options(unsupported)
        xp, spec = self._xp, self._spec
        sizes = _inputs.read_draw(
            spec, batch_size, _inputs.read_windows(spec, n_step, gamma, offsets)
        )
        numbers = _inputs.read_gamma(xp, gamma), _inputs.read_beta(xp, spec, beta)
        return Batch(_sample(xp, spec, *sizes, self._state, Keyed(key), *numbers))

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | jax.Array | None = None,
        offsets: Offsets | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> Batch[jax.Array]:
        """As `Buffer.get`. The row of an id that isn't stored is zeros, with id -1 and weight 0."""
        refuse_options(unsupported)
        xp, shape = self._xp, _inputs.read_windows(self._spec, n_step, gamma, offsets)
        given = _inputs.read_ids_to_get(xp, ids), _inputs.read_gamma(xp, gamma)
        return Batch(_get(xp, self._spec, shape, self._state, *given))

    def sample_sequences(
        self,
        key: jax.Array,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        gamma: float | jax.Array | None = None,
        beta: float | jax.Array | None = None,
        **unsupported: Unpack[NoOptions],
    ) -> Batch[jax.Array]:
        """As `Buffer.sample_sequences`, always with padding."""
        refuse_options(unsupported)
        xp, spec = self._xp, self._spec
        count, shape = _inputs.read_sequences(spec, batch_size, length, burn_in, cross_episodes)
        numbers = _inputs.read_gamma(xp, gamma), _inputs.read_beta(xp, spec, beta)
        return Batch(_sample_sequences(xp, spec, count, shape, self._state, Keyed(key), *numbers))

    def update_priorities(self, ids: Any, errors: Any) -> Self:
        """The buffer with new priorities, as `Buffer.update_priorities` sets them.

        An entry with a bad error or id is left out.
        """
        xp, spec = self._xp, self._spec
        entries = _inputs.read_update(xp, spec, ids, errors)
        return self._with(_update_priorities(xp, spec, self._state, *entries))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._state.size.ndim:
            self.check()  # the members below are new objects each time
            members = range(len(self._state.size))
            return _stack, tuple(jax.tree.map(itemgetter(member), self) for member in members)
        parts = type(self), self.to_buffer(), self.num_envs, *self._pickled_options()
        return _unpickle, parts, self.__getstate__() or None

    def _become(self, state: State) -> None:
        self._state = state

    def _with(self, state: State) -> Self:
        result = type(self).__new__(type(self))
        result._spec, result._state = self._spec, state
        set_attributes(result, self._static_attributes())
        return result

    def _static_attributes(self) -> dict[str, Any]:
        """What a subclass has added, which belongs to the pytree's structure."""
        return {} if type(self) is LockstepBuffer else self.__getstate__()


def _unpickle(
    cls: type[LockstepBuffer],
    buffer: Buffer,
    num_envs: int,
    max_episodes: int | None = None,
    early_evictions: int = 0,
) -> LockstepBuffer:
    """Pickles refer to this function by name, so it must stay here."""
    result = cls.from_buffer(buffer, num_envs, max_episodes=max_episodes)
    result._count_early_evictions(early_evictions)
    return result


def _stack(*buffers: LockstepBuffer) -> Any:
    """Pickles of stacked buffers refer to this function by name, so it must stay here."""
    return jax.tree.map(lambda *arrays: jax.numpy.stack(arrays), *buffers)


_Structure: TypeAlias = tuple[Spec, tuple[tuple[str, Any], ...]]


def _flatten(buffer: LockstepBuffer) -> tuple[State, _Structure]:
    return buffer._state, (buffer._spec, tuple(buffer._static_attributes().items()))


def _unflatten(cls: type[LockstepBuffer], structure: _Structure, parts: Any) -> LockstepBuffer:
    buffer, (spec, attributes), state = cls.__new__(cls), structure, State(*parts)
    # The leaves may be any objects, as after `jax.tree.map`.
    if getattr(state.counts, "shape", None) == (*getattr(state.size, "shape", ()), _FIRST_COUNTED):
        state = _migrated(spec, state)
    buffer._spec, buffer._state = spec, state
    set_attributes(buffer, dict(attributes))
    return buffer


def _migrated(spec: Spec, state: State) -> State:
    """Leaves that were saved under release 0.1, as by Flax, lack the later counts.

    They have each env's newest `next_obs` as bits.
    """
    later = zeros = jax.numpy.zeros_like(
        state.counts, shape=(*state.size.shape, len(COUNTED) - _FIRST_COUNTED)
    )
    if state.priorities is not None:  # the last count is `given_life`
        has_given = state.priorities.packed[-1].max(-1) >= 0
        later = zeros.at[..., -1].set(has_given * spec.capacity)
    pairs = zip(spec.compared_columns, state.newest_next_obs, strict=True)
    return state._replace(
        newest_next_obs=tuple(bits.view(state.columns[at].dtype) for (_, at), bits in pairs),
        counts=jax.numpy.concatenate([state.counts, later], -1),
        carries=jax.numpy.concatenate([state.carries, zeros], -1),
    )


jax.tree_util.register_pytree_node(LockstepBuffer, _flatten, partial(_unflatten, LockstepBuffer))
