"""The arrays and counters of SB3's buffers, built on access from a relive buffer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
from stable_baselines3.common import buffers as stock

import relive
from relive._util.casting import FLOAT32, Array
from relive._util.nests import leaves
from relive.integrations.sb3.lazy import LazyArray, Read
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


class _EndableDones(np.ndarray[Any, Any]):
    """`dones` under `optimize_memory_usage`, where a second `learn` sets those of the newest row.

    SB3 does so because it is about to overwrite that row's next observations. They are safe here,
    so the episodes end as at a time limit, and the steps still bootstrap.
    """

    adapter: "StockArrays | None" = None  # a view or a copy has none

    def __setitem__(self, index: Any, value: Any) -> None:
        adapter = self.adapter
        is_row = adapter is not None and isinstance(index, int) and value is True
        if adapter is not None and is_row and (index + 1 - adapter.pos) % len(self) == 0:
            adapter._cut_episodes()
        else:
            super().__setitem__(index, value)


class StockArrays(stock.ReplayBuffer):
    """Arranges the stored steps as SB3 does: `buffer_size` rows of `n_envs` slots.

    The newest step is in the last slot before row `pos`. Counting back from there keeps each env in
    its column, even after `extend_from` has brought in a part of a row.
    """

    buffer: relive.Buffer
    _first_id = 0  # of the first step since `reset`
    _cut_ids: tuple[int, ...] = ()  # last steps that read as time limits, though no flag says so
    _is_lazy = False  # whether the arrays are `LazyArray`s for now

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
    def dones(self) -> Any:
        dones = self._array(partial(self._flags, ("terminated", "truncated")))
        if self.optimize_memory_usage and not self._is_lazy:
            dones = dones.view(_EndableDones)
            dones.adapter = self
        return dones

    @derived
    def timeouts(self) -> Any:
        return self._array(partial(self._flags, ("truncated",)))

    @property
    def rewards(self) -> Any:
        """Assign a whole array to rewrite the stored rewards."""
        return self._array(lambda ids: self.buffer.get(ids, fields=()).reward)

    @rewards.setter
    def rewards(self, values: Any) -> None:
        rewards, shape = to_field("rewards", values, FLOAT32), (self.buffer_size, self.n_envs)
        if rewards.shape != shape:
            raise relive.SchemaError(f"rewards: expected shape {shape}, got {rewards.shape}")
        ids = self.buffer.ids()
        self.buffer.update(ids, reward=rewards.ravel()[self._slots_of(ids)])

    @contextmanager
    def _lazy_arrays(self) -> Iterator[None]:
        """Spares a subclass's hook the whole copy of each array that it takes a few rows from."""
        was_lazy, self._is_lazy = self._is_lazy, True
        try:
            yield
        finally:
            self._is_lazy = was_lazy

    def _cut_episodes(self) -> bool:
        """Ends each env's open episode, as at a time limit. Returns whether any was open."""
        ended_before = self.buffer.stats().episodes
        self.buffer.end_episode()
        if self.buffer.stats().episodes == ended_before:
            return False
        ids = self.buffer.ids()
        newest = self.buffer.get(ids[-self.n_envs :], n_step=2, gamma=1, fields=())
        cut = newest.id[(newest.steps == 1) & ~newest.terminated]
        self._cut_ids = tuple(np.intersect1d(ids, [*self._cut_ids, *cut]).tolist())
        return True

    def _slots_of(self, ids: Array) -> Array:
        ages = self.buffer.stats().added - ids
        slots: Array = (self.pos * self.n_envs - ages) % (self.buffer_size * self.n_envs)
        return slots

    def _ids_at(self, rows: Array, envs: Array) -> Array:
        """The ids of these slots. That of a slot which holds no step isn't stored."""
        for name, places, count in (("rows", rows, self.buffer_size), ("envs", envs, self.n_envs)):
            if np.any((places >= count) | (places < -count)):
                raise IndexError(f"the buffer has only {count:,} {name}")
        rows_back = (self.pos - 1 - rows.astype(np.int64)) % self.buffer_size + 1
        first_of_row = self.buffer.stats().added - rows_back * self.n_envs
        ids: Array = first_of_row + envs.astype(np.int64) % self.n_envs
        return ids

    def _is_stored(self, ids: Array) -> Array:
        return ids >= self.buffer.stats().added - len(self.buffer)

    def _array(self, read: Read) -> Any:
        """An array in SB3's shape, with each step's value in its slot."""
        if self._is_lazy:  # NumPy's stubs ask for a method that its operators can do without
            return LazyArray(self, read)  # type: ignore[abstract]
        return self._whole_array(read)

    def _whole_array(self, read: Read) -> Array:
        blank = read(np.array([-1]))
        array = np.zeros((self.buffer_size * self.n_envs, *blank.shape[1:]), blank.dtype)
        if blank.dtype == object:
            array[:] = blank
        ids, length = self.buffer.ids(), run_length(self.buffer)
        for start in range(0, len(ids), length):
            run = ids[start : start + length]
            array[self._slots_of(run)] = read(run)
        return read_only(array).reshape(self.buffer_size, self.n_envs, *blank.shape[1:])

    def _flags(self, names: tuple[str, ...], ids: Array) -> Array:
        steps = self.buffer.get(ids, fields=())
        flags = [np.isin(ids, self._cut_ids), *(steps[name] for name in names)]
        return np.asarray(np.any(flags, axis=0), FLOAT32)

    def _field(self, name: str, shapes: Any) -> Any:
        def read(key: str | None, ids: Array) -> Array:
            if key is None:
                values, shape = self.buffer.get(ids, fields=[name])[name], shapes
            else:
                values = self.buffer.get(ids, fields=[f"{name}/{key}"])[name][key]
                shape = shapes[key]
            return np.reshape(values, (len(ids), *shape))

        if isinstance(shapes, dict):
            return ReadOnlyDict({key: self._array(partial(read, key)) for key in shapes})
        return self._array(partial(read, None))
