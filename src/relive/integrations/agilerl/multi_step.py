"""AgileRL's n-step buffer."""

import tempfile
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from agilerl.components import replay_buffer as stock

import relive
from relive._util.casting import Array
from relive._util.nests import leaves, map_leaves
from relive.integrations._drawers import LOCK, Drawer
from relive.integrations.agilerl.form import Form, Step
from relive.integrations.agilerl.read_only import read_only
from relive.integrations.agilerl.uniform import ReplayBuffer, Setting


class MultiStepReplayBuffer(ReplayBuffer, Drawer, stock.MultiStepReplayBuffer):  # type: ignore[misc]
    """N-step returns, paired by index with the buffer that gets what `add` returns.

    A window stops at its own env's episode end. Rainbow bootstraps every row with
    `(1 - done) * gamma^n_step`, so a window of k < n_step steps that didn't terminate has
    `done = 1 - gamma^(k - n_step)`. That is negative, and makes the product gamma^k.

    Attributes:
        reward_key: The transition's key for the reward.
        ns_key: Its key for the next observation.
        done_key: Its key for the flag. The first add looks for this one, and then for `done`,
            `termination` and `terminated`.
    """

    reward_key = Setting()
    ns_key = Setting()
    done_key = Setting()

    def __init__(
        self,
        max_size: int,
        n_step: int = 3,
        gamma: float = 0.99,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        check_collection: bool = True,
    ) -> None:
        if n_step < 1 or not 0 < gamma <= 1:
            raise ValueError(f"expected n_step >= 1 and 0 < gamma <= 1, got {n_step} and {gamma}")
        self.n_step, self.gamma = n_step, gamma
        self.reward_key, self.ns_key, self.done_key = "reward", "next_obs", None
        super().__init__(max_size, device, dtype, check_collection=check_collection)
        self._seed_generator(0)  # a placeholder: the first add takes a seed from torch

    def add(self, data: Any) -> Any:
        """Returns the one-step rows of `n_step - 1` calls ago, or None if there are none."""
        with LOCK:
            step, rows = self._write(data)
            if self._form:
                self.__dict__["done_key"] = self._form.keys["terminated"]
            kept = map_leaves(_copy, step), rows
            self._held_back.append(kept)
            self._window.append(kept)
            if len(self._window) > self.n_step:
                self._window.popleft()
            if len(self._held_back) < self.n_step:
                return None
            step, rows = self._held_back.popleft()
            self._release(rows)
            return self._one_step(step, rows) if rows else None

    def sample(self, batch_size: int, return_idx: bool = False, *, beta: float = 0.4) -> Any:
        with LOCK:
            self._stored()
            rows = self._rows_for(batch_size)
            if "_sample_indices" in self._overrides:
                slots = torch.as_tensor(self._sample_indices(rows))
            else:
                slots = torch.from_numpy(self._rng.choice(len(self), rows, replace=False))
            samples = self._rows_at(slots)
            return self._form.with_keys(samples, idxs=slots) if return_idx else samples

    def _rows_at(self, slots: Any) -> Any:
        with LOCK:
            batch = self._stored().get(self._ids_in(slots), n_step=self.n_step, gamma=self.gamma)
            done = _dones_by_length(self.n_step, float(self.gamma)).take(batch.steps)
            done[batch.terminated] = 1
            return self._transitions(batch, done)

    @property
    def n_step_buffer(self) -> "LastTransitions":
        """The last `n_step` transitions, to read. Its `clear()` ends every env's windows there."""
        return LastTransitions(self)

    @n_step_buffer.setter
    def n_step_buffer(self, transitions: Iterable[Any]) -> None:
        if list(transitions):
            raise ValueError("n_step_buffer can only be emptied: give transitions to add")
        LastTransitions(self).clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        Drawer.__setstate__(self, {})

    def _forget(self) -> None:
        super()._forget()
        self._held_back: deque[tuple[Step, int]] = deque()  # stored, but not yet to be drawn
        self._window: deque[tuple[Step, int]] = deque()

    def _form_of(self, step: Step) -> Form:
        return Form.of_windows(step, self._float_dtype, self.reward_key, self.done_key, self.ns_key)

    def _capacity_for(self, envs: int) -> int:
        # This buffer runs ahead of the one-step buffer, whose oldest steps it must still hold.
        return int(self.max_size + max(self.n_step - 1, len(self._held_back)) * envs)

    def _create(self, envs: int) -> relive.Buffer:
        self._seed_generator(None)
        return relive.Buffer(self._capacity_for(envs), check_collection=self.check_collection)

    def _make_room(self, envs: int) -> None:
        """Grows the buffer if more envs, or a larger `n_step`, now hold back more steps."""
        if (capacity := self._capacity_for(envs)) > self.buffer.capacity:
            with tempfile.TemporaryDirectory() as folder:  # only a checkpoint keeps the ids
                self.buffer.save(path := Path(folder, "steps"))
                self.buffer = relive.Buffer.load(path, capacity=capacity)

    def _one_step(self, step: Step, rows: int) -> Any:
        form = self._form or Form({})
        on_cpu = all(getattr(values, "is_cpu", True) for values in leaves(step))
        return form.to_tensordict(step, rows, self._float_dtype, self.device, on_cpu)


class LastTransitions(Sequence[Any]):
    """Stands in for AgileRL's deque `n_step_buffer`. Only `clear` can change it."""

    def __init__(self, memory: MultiStepReplayBuffer) -> None:
        self._memory = memory

    @property
    def maxlen(self) -> int:
        return self._memory.n_step

    def __len__(self) -> int:
        return len(self._memory._window)

    def __getitem__(self, index: Any) -> Any:
        with LOCK:
            step, rows = self._memory._window[index]
            return read_only(self._memory._one_step(step, rows).clone())

    def clear(self) -> None:
        """Ends every env's windows here. The pending steps are kept, with shorter windows."""
        with LOCK:
            self._memory._window.clear()
            if self._memory.buffer is not None:
                self._memory.buffer.end_episode()


@lru_cache(maxsize=16)
def _dones_by_length(n_step: int, gamma: float) -> Array:
    """The `done` of a window of k steps that didn't terminate, at index k."""
    dones: Array = 1 - gamma ** np.arange(-n_step, 1).clip(1 - n_step)
    return dones.astype(np.float32)


def _copy(values: torch.Tensor) -> torch.Tensor:
    return (values.detach() if values.requires_grad else values).clone()
