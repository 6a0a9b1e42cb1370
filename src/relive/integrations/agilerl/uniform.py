"""AgileRL's plain buffer, and the base of its n-step and prioritized buffers."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from agilerl.components import replay_buffer as stock
from gymnasium.vector import VectorEnv

import relive
from relive._util import arguments
from relive._util.casting import Array, to_ids
from relive._util.nests import map_leaves
from relive.integrations import _migrations
from relive.integrations._adoption import adopt_everywhere
from relive.integrations._drawers import LOCK, next_seed
from relive.integrations._overrides import find_overrides
from relive.integrations.agilerl.form import CPU, Form, Step, as_collection, step_of
from relive.integrations.agilerl.read_only import LazyStorage, read_only
from relive.integrations.agilerl.watching import LastStep, Watcher, refuse_unwatched_loop

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_HOOKS = (
    *("add", "sample", "sample_from_indices", "update_priorities", "clear", "_normalize_dims"),
    *("_sample_indices", "_sample_proportional", "_calculate_weights"),
)
_REFUSED_HOOKS = {
    "_init": "It allocates no TensorDict. To act at the first add, override add",
    "_get_n_step_info": "It builds windows at the draw, so override sample_from_indices",
}


class Setting:
    """An attribute that can't change after the first add, which builds the buffer from it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, memory: Any, value: Any) -> None:
        state = vars(memory)
        if state.get("buffer") is not None and value != state[self._name]:
            raise AttributeError(f"{self._name} can't change once steps are stored: clear() first")
        state[self._name] = value

    if TYPE_CHECKING:  # without this method, a read goes straight to the instance

        def __get__(self, memory: Any, owner: type) -> Any: ...


class ReplayBuffer(stock.ReplayBuffer):  # type: ignore[misc]
    """Draws uniformly and without replacement. `sample` gives fewer rows if it holds fewer.

    A transition may have any keys, and the first one settles them. Floats come back as `dtype`,
    or as float32 if that isn't a floating type, and floating observations are also stored so. The
    steps stay in the host's memory, and each batch goes to `device`. The first add takes the seed
    from torch's generator.

    Attributes:
        check_collection: Whether an add is refused where it would store wrong rows: from AgileRL's
            loop with no `watch`, or once the steps show a bug, as in `relive.Buffer`.
        buffer: The `relive.Buffer` underneath, or None until the first add.
    """

    buffer: Any
    _form: Any
    max_size = Setting()
    check_collection = Setting()
    _overrides: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._overrides = find_overrides(cls, _HOOKS, _REFUSED_HOOKS)

    # AgileRL's constructors aren't called, since the prioritized one would allocate its trees.
    def __init__(
        self,
        max_size: int,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        check_collection: bool = True,
    ) -> None:
        if not isinstance(dtype, torch.dtype) or (dtype.is_floating_point and dtype not in _FLOATS):
            raise ValueError(
                f"dtype must be a torch dtype, and a float of 16 bits or more: {dtype}"
            )
        self.max_size, self.device, self.dtype = relive.Buffer(max_size).capacity, device, dtype
        self.check_collection = arguments.boolean("check_collection", check_collection)
        self.counter = 0
        self._watched: LastStep | None = None
        self._forget()
        adopt_everywhere(self)

    def watch(self, env: Any) -> VectorEnv[Any, Any, Any]:
        """Wraps the env, so that this buffer leaves out reset steps and knows of truncations.

        Train on what it returns. With an `n_step_memory`, that is the buffer which must watch.
        """
        watcher = Watcher(env)
        self._watched = watcher.last
        return watcher

    def clear(self) -> None:
        with LOCK:
            self._forget()

    def add(self, data: Any) -> Any:
        with LOCK:
            self._release(self._write(data)[1])

    def sample(self, batch_size: int, return_idx: bool = False, *, beta: float = 0.4) -> Any:
        with LOCK:
            buffer, rows = self._stored(), self._rows_for(batch_size)
            if "_sample_indices" in self._overrides:
                batch = buffer.get(self._ids_in(self._sample_indices(rows)))
            else:
                batch = buffer.sample(rows) if rows else buffer.get([])
            samples = self._transitions(batch)
            if return_idx:
                return self._form.with_keys(
                    samples, idxs=torch.from_numpy(batch.id % self.max_size)
                )
            return samples

    def sample_from_indices(self, idxs: Any) -> Any:
        return self._rows_at(idxs)

    def __len__(self) -> int:
        size: int = min(self._released, self.max_size)
        return size

    @property
    def size(self) -> int:
        return len(self)

    @property
    def initialized(self) -> bool:
        return self._released > 0

    @property
    def storage(self) -> Any:
        """A read-only copy of the `size` stored rows, in the order of their indices."""
        with LOCK:
            return read_only(self._rows_at(np.arange(len(self)))) if len(self) else None

    # AgileRL's own names for its ring, which subclasses and inherited methods read.

    @property
    def _size(self) -> int:
        return len(self)

    @property
    def _cursor(self) -> int:
        return int(self._released % self.max_size)

    @property
    def _storage(self) -> Any:
        return LazyStorage(self) if len(self) else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_migrations.agilerl_buffer(state))
        adopt_everywhere(self)

    @property
    def _float_dtype(self) -> torch.dtype:
        return self.dtype if self.dtype in _FLOATS else torch.float32

    def _forget(self) -> None:
        self.buffer = self._form = None
        self._released = 0  # steps with a lower id can be drawn

    # Writing

    def _form_of(self, step: Step) -> Form:
        return Form.of_steps(step, self._float_dtype)

    def _create(self, envs: int) -> relive.Buffer:
        sampler = relive.Uniform(replace=False)
        return relive.Buffer(
            self.max_size, sampler=sampler, seed=next_seed(), check_collection=self.check_collection
        )

    def _make_room(self, envs: int) -> None:
        """Lets a subclass grow, if its capacity depends on the number of envs."""

    def _release(self, rows: int) -> None:
        self._released += rows
        self.counter += rows

    def _write(self, data: Any, **options: Any) -> tuple[Step, int]:
        """Stores a transition but for its reset steps. Returns the rows kept, and their number."""
        data = as_collection(data)
        if "_normalize_dims" in self._overrides:
            data = self._normalize_dims(data.clone(False), data.shape[0])
        step, envs = step_of(data)
        rows, streams, truncated = envs, None, None
        if watched := self._watched:
            watched.require_fresh(envs)
            watched.was_refused, truncated = True, watched.truncated
            while watched.were_reset:
                stream = watched.were_reset.pop()
                if self.buffer is not None:
                    self.buffer.end_episode(stream)
            if not watched.is_real.all():
                streams = np.flatnonzero(watched.is_real)
                real, rows, truncated = torch.from_numpy(streams), len(streams), truncated[streams]
                step = map_leaves(lambda values: values[real], step)
        elif self.check_collection:
            refuse_unwatched_loop(self)

        form = self._form or replace(self._form_of(step), inner_axes=tuple(data.batch_size[1:]))
        step = form.narrowed(step, self._float_dtype)
        if self.buffer is None:
            # A trial, so that a refusal settles nothing and takes no seed.
            trial = relive.Buffer(1, sampler=relive.Prioritized(), check_collection=False)
            form.write(trial, step, rows, truncated, **options)
            if rows:
                self.buffer, self._form = self._create(envs), form
        if self.buffer is not None:
            self._make_room(envs)
            form.write(self.buffer, step, rows, truncated, streams=streams, **options)
        if watched:
            watched.unread, watched.was_refused = 0, False
        return step, rows

    # Reading

    def _stored(self) -> relive.Buffer:
        if not self._released:
            raise relive.NotEnoughData("the buffer is empty")
        buffer: relive.Buffer = self.buffer
        return buffer

    def _rows_at(self, slots: Any) -> Any:
        with LOCK:
            return self._transitions(self._stored().get(self._ids_in(slots)))

    def _rows_for(self, batch_size: int) -> int:
        return min(arguments.integer("batch_size", batch_size, least=0), len(self))

    def _ids_in(self, slots: Any) -> Array:
        """The ids for AgileRL's indices, which are places in a ring of `max_size`."""
        if type(slots) is torch.Tensor and slots.dtype is torch.int64:
            slots = slots.numpy(force=True)
        slots, size, released = to_ids(slots, "indices").ravel(), len(self), self._released
        unsigned = slots.view(np.uint64)  # a negative index then fails the same comparison
        if slots.size and unsigned[unsigned.argmax()] >= np.uint64(size):
            raise IndexError(f"expected indices from 0 to {size - 1}, got {slots.tolist()}")
        ids: Array = slots if released == size else (slots - released) % size + (released - size)
        return ids

    def _transitions(self, batch: relive.Batch, done: Any = None) -> Any:
        step = self._form.read(batch, done)
        if self.device not in ("cpu", CPU):
            step = dict(relive.Batch(step).to_torch(self.device))
        return self._form.to_tensordict(step, batch.size, self._float_dtype, self.device)
