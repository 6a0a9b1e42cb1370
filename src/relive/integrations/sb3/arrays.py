"""The arrays and counters of SB3's buffers, built on access from a relive buffer."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common import buffers as stock

import relive
from relive._util.casting import FLOAT32, Array
from relive._util.nests import leaves, map_leaves
from relive.integrations.sb3.shapes import to_field

_RUN_BYTES = 16 << 20


class ReadOnlyDict(dict[str, Any]):
    """A dict that refuses writes, which would be lost. A copy of it is a plain dict."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("this dict is read-only, since the buffer builds it on access")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array.view()  # unlike the array, a view can't be made writeable again


def derived(read: Callable[[Any], Any]) -> Any:
    """A read-only property, whose error says how to change the buffer instead."""

    def write(self: Any, value: Any) -> None:
        if not (np.isscalar(value) and np.array_equal(value, read(self))):
            raise AttributeError(
                f"{read.__name__} follows from the stored steps, and can't be set. Use reset to "
                "empty the buffer, and add, extend or extend_from to fill it"
            )

    return property(read, write)


def run_length(buffer: relive.Buffer) -> int:
    """How many steps to read at a time, so that a pass over all of them takes little memory."""
    assert buffer.schema is not None
    return max(_RUN_BYTES // sum(int(field.nbytes) for field in leaves(buffer.schema.fields)), 1)


def stored_episodes(buffer: relive.Buffer) -> Iterator[relive.Batch]:
    """The ids and flags of each episode, whole or not, in the order of their first steps."""
    ids = buffer.ids()
    seen = bytearray(len(ids))
    at = 0
    while (at := seen.find(0, at)) >= 0:
        episode = buffer.get_episode(ids[at], fields=())
        np.frombuffer(seen, bool)[episode.id - ids[0]] = True
        yield episode


class StockArrays(stock.ReplayBuffer):
    """Arranges the stored steps as SB3 does: `buffer_size` rows of `n_envs` slots.

    The newest step is in the last slot before row `pos`. Counting back from there keeps each env in
    its column, even after `extend_from` has brought in a part of a row.
    """

    buffer: relive.Buffer
    _first_id = 0  # of the first step since `reset`
    _cut_ids: tuple[int, ...] = ()  # last steps that read as time limits, though no flag says so

    def size(self) -> int:
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        self.buffer.clear()
        self._first_id = self.buffer.stats().added

    @derived
    def full(self) -> bool:
        return len(self.buffer) == self.buffer.capacity

    @derived
    def pos(self) -> int:
        rows = (self.buffer.stats().added - self._first_id) // self.n_envs
        return rows % self.buffer_size if self.full else self.size()

    @derived
    def observations(self) -> Any:
        return self._field("obs", self.obs_shape)

    @derived
    def next_observations(self) -> Any:
        return self._field("next_obs", self.obs_shape)

    @derived
    def actions(self) -> Any:
        return self._field("action", (self.action_dim,))

    @derived
    def dones(self) -> Array:
        return self._flags(lambda steps: steps.terminated | steps.truncated)

    @derived
    def timeouts(self) -> Array:
        return self._flags(lambda steps: steps.truncated)

    @property
    def rewards(self) -> Array:
        """Assign a whole array to rewrite the stored rewards."""
        ids = self.buffer.ids()
        return self._in_slots(ids, self.buffer.get(ids, fields=()).reward)

    @rewards.setter
    def rewards(self, values: Any) -> None:
        rewards, shape = to_field("rewards", values, FLOAT32), (self.buffer_size, self.n_envs)
        if rewards.shape != shape:
            raise relive.SchemaError(f"rewards: expected shape {shape}, got {rewards.shape}")
        ids = self.buffer.ids()
        self.buffer.update(ids, reward=rewards.ravel()[self._slots_of(ids)])

    def _slots_of(self, ids: Array) -> Array:
        ages = self.buffer.stats().added - ids
        slots: Array = (self.pos * self.n_envs - ages) % (self.buffer_size * self.n_envs)
        return slots

    def _ids_at(self, rows: Any, envs: Array) -> Array:
        if np.any((rows >= self.buffer_size) | (rows < -self.buffer_size)):
            raise IndexError(f"the buffer has only {self.buffer_size:,} rows")
        rows_back = (self.pos - 1 - rows) % self.buffer_size + 1
        ids: Array = self.buffer.stats().added - rows_back * self.n_envs + envs
        return ids

    def _in_slots(self, ids: Array, values: Array, blank: Any = 0) -> Array:
        """An array in SB3's shape, with each step's value in its slot and `blank` elsewhere."""
        array = np.full((self.buffer_size, self.n_envs), blank, values.dtype)
        array.ravel()[self._slots_of(ids)] = values
        return read_only(array)

    def _flags(self, read: Callable[[relive.Batch], Array]) -> Array:
        ids = self.buffer.ids()
        flags = read(self.buffer.get(ids, fields=())) | np.isin(ids, self._cut_ids)
        return self._in_slots(ids, flags.astype(np.float32))

    def _field(self, name: str, shapes: Any) -> Any:
        def allocate(field: Any, shape: tuple[int, ...]) -> Array:
            return np.zeros((self.buffer_size, self.n_envs, *shape), field.dtype)

        def fill(array: Array, values: Array) -> None:
            array.reshape(-1, *values.shape[1:])[slots] = values

        assert self.buffer.schema is not None
        arrays = map_leaves(allocate, self.buffer.schema.fields[name], shapes)
        ids, length = self.buffer.ids(), run_length(self.buffer)
        for start in range(0, len(ids), length):
            steps = self.buffer.get(ids[start : start + length], fields=[name])
            slots = self._slots_of(steps.id)
            map_leaves(fill, arrays, steps[name])
        arrays = map_leaves(read_only, arrays)
        return ReadOnlyDict(arrays) if isinstance(arrays, dict) else arrays
