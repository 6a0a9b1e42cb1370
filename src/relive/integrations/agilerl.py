"""AgileRL's three replay buffers, over relive buffers."""

from collections import deque
from typing import Any

import numpy as np

import relive
from relive.errors import needs, warn

with needs("agilerl", "agilerl"):
    import torch
    from agilerl.components import replay_buffer as stock
    from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
    from tensordict import TensorDict

__all__ = ["MultiStepReplayBuffer", "PrioritizedReplayBuffer", "ReplayBuffer"]

KEYS = ("obs", "action", "reward", "next_obs", "done")


class _Watcher(VectorWrapper[Any, Any, Any, Any, Any]):
    """Keeps what the training loop doesn't pass on: truncations, and which steps only reset."""

    def reset(self, **options: Any) -> Any:
        self.finished, self.unread = np.zeros(self.num_envs, bool), 0
        self.was_reset = True
        return self.env.reset(**options)

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.is_real, self.truncated = ~self.finished, np.array(result[3], bool)
        self.finished, self.unread = np.logical_or(result[2], result[3]), self.unread + 1
        return result


class ReplayBuffer(stock.ReplayBuffer):  # type: ignore[misc]
    """Draws uniformly and without replacement. `sample` gives fewer rows if it holds fewer.

    Floats come back as `dtype`, and floating observations are also stored as that. The steps stay
    in the host's memory, and each batch goes to `device`. The seed follows from torch's.

    Attributes:
        buffer: The `relive.Buffer` underneath, or None until the first add.
    """

    # AgileRL's constructors aren't called, since one of them would allocate its own trees.
    def __init__(
        self, max_size: int, device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ValueError(f"dtype must be a floating type, got {dtype}")
        self.max_size, self.device, self.dtype = relive.Buffer(max_size).capacity, device, dtype
        self.counter = 0
        self._watcher: _Watcher | None = None
        self._warned = False
        self.clear()

    def watch(self, env: Any) -> VectorEnv[Any, Any, Any]:
        """Wraps the env, so that this buffer leaves out reset steps and knows of truncations.

        Train on what it returns. With an `n_step_memory`, that is the buffer which must watch.
        """
        envs: Any = env if isinstance(env, VectorEnv) else SyncVectorEnv([lambda: env])
        mode = getattr(envs.unwrapped, "autoreset_mode", None) or envs.metadata.get(
            "autoreset_mode"
        )
        if AutoresetMode(mode or AutoresetMode.NEXT_STEP) is not AutoresetMode.NEXT_STEP:
            raise ValueError(f"AgileRL's loop needs next-step autoreset, and this env has {mode}")
        self._watcher = _Watcher(envs)
        return self._watcher

    def clear(self) -> None:
        self.buffer: Any = None
        self._released = 0  # the ids below this one can be drawn
        self._just_ended: Any = None

    def _create(self, rows: int) -> relive.Buffer:
        sampler = relive.Uniform(replace=False)
        return relive.Buffer(self.max_size, sampler=sampler, seed=torch.initial_seed())

    def add(self, data: Any) -> Any:
        self._release(len(self._write(data)[1]))

    def _release(self, rows: int) -> None:
        self._released += rows
        self.counter += rows

    def _write(self, data: Any) -> tuple[dict[str, Any], Any]:
        """Returns the rows that were stored, and their ids."""
        step = self._arrays(data)
        if missing := [key for key in KEYS if key not in step]:
            raise relive.SchemaError(f"{missing[0]}: missing from the transition")
        streams, truncated = None, None
        if watcher := self._watcher:
            if watcher.unread != 1:
                raise RuntimeError(
                    "each step of a watched env must be added at once. With an n_step_memory, "
                    "call watch on that and not on its partner"
                )
            if watcher.was_reset and self.buffer is not None:
                self.buffer.end_episode()
            watcher.unread, watcher.was_reset, truncated = 0, False, watcher.truncated
            if not watcher.is_real.all():
                streams = np.flatnonzero(watcher.is_real)
                step, truncated = _map(lambda rows: rows[streams], step), truncated[streams]

        reward, done = step["reward"], step["done"]
        rest = {key: value for key, value in step.items() if key not in KEYS}
        if isinstance(done, dict):  # several agents, whose rewards and dones may be NaN
            rest |= {"reward": reward, "done": done}
            reward = done = np.zeros(len(next(iter(done.values()))), bool)
        elif done.ndim == 1 and done.dtype != bool and np.array_equal(done, flags := done != 0):
            done = flags  # the form that relive takes fastest
        buffer = self._create(len(done)) if self.buffer is None else self.buffer
        truncated = np.zeros(len(done), bool) if truncated is None else truncated
        values = step["obs"], step["action"], reward, step["next_obs"], done, truncated
        ids = buffer.add_batch(*values, streams=streams, rest=rest)
        self.buffer = buffer
        if not (watcher or self._warned):
            self._look_for_reset_steps(buffer, ids, done)
        return step, ids

    def _look_for_reset_steps(self, buffer: relive.Buffer, ids: Any, done: Any) -> None:
        ended, self._just_ended = (
            self._just_ended,
            (ids, done != 0) if np.count_nonzero(done) else None,
        )
        if ended is None or len(ended[0]) != len(ids) or len(buffer) < 2 * len(ids):
            return
        row = ended[1].argmax()
        before, after = buffer.get(ended[0][row]), buffer.get(ids[row])
        same = relive.Batch({"obs": before.next_obs}) == relive.Batch({"obs": after.obs})
        if same and not after.reward.any() and not after.terminated.any():
            self._warned = True
            warn(
                "a step that only reset an env seems to have been stored as experience. Train on "
                "env = memory.watch(env), or on n_step_memory.watch(env) if you have one"
            )

    def _arrays(self, data: Any, is_obs: bool = False) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for key, value in (data if isinstance(data, TensorDict) else data.to_tensordict()).items():
            observed = is_obs or key in ("obs", "next_obs")
            if not isinstance(value, torch.Tensor):
                arrays[key] = self._arrays(value, observed)
                continue
            if value.dtype != self.dtype and value.is_floating_point():
                narrowed = value.to(self.dtype)
                if key == "action" and ((value == value.round()) & (value != narrowed)).any():
                    raise relive.SchemaError(f"action: {self.dtype} can't hold these whole numbers")
                value = narrowed if observed else value
            if value.dtype == torch.bfloat16:  # which NumPy lacks, so observations keep its bits
                value = value.view(torch.uint16) if observed else value.float()
            arrays[key] = value.numpy(force=True)
        return arrays

    def _tensors(self, values: dict[str, Any], rows: int) -> Any:
        def tensor(array: Any) -> torch.Tensor:
            result = torch.from_numpy(array if array.ndim > 1 else array[:, None])
            if result.dtype == torch.uint16 and self.dtype == torch.bfloat16:
                return result.view(self.dtype)
            is_other_float = result.dtype != self.dtype and result.is_floating_point()
            return result.to(self.dtype) if is_other_float else result

        return TensorDict(_map(tensor, values), [rows], device=self.device)

    def _transitions(self, batch: relive.Batch, done: Any = None) -> Any:
        done = batch.terminated.astype(np.float32) if done is None else done
        values = {key: batch[key] for key in KEYS[:4]} | {"done": done} | batch["rest"]
        return self._tensors(values, batch.size)

    def _ids_in(self, slots: Any) -> Any:
        """AgileRL names a step by its place in a ring of `max_size`."""
        slots = torch.as_tensor(slots).numpy(force=True).reshape(-1)
        if slots.size and not 0 <= slots.min() <= slots.max() < len(self):
            raise IndexError(f"expected indices from 0 to {len(self) - 1}, got {slots.tolist()}")
        return slots + (self._released - 1 - slots) // self.max_size * self.max_size

    def _stored(self) -> relive.Buffer:
        if not len(self):
            raise relive.NotEnoughData("the buffer is empty")
        buffer: relive.Buffer = self.buffer
        return buffer

    def sample(self, batch_size: int, return_idx: bool = False, *, beta: float = 0.4) -> Any:
        batch = self._stored().sample(min(batch_size, len(self)))
        samples = self._transitions(batch)
        if return_idx:
            samples["idxs"] = torch.from_numpy(batch.id % self.max_size)
        return samples

    def sample_from_indices(self, idxs: Any) -> Any:
        return self._transitions(self._stored().get(self._ids_in(idxs)))

    def __len__(self) -> int:
        return min(self._released, self.max_size)

    @property
    def size(self) -> int:
        return len(self)

    @property
    def initialized(self) -> bool:
        return self.buffer is not None

    @property
    def storage(self) -> Any:
        """A copy of the `size` stored rows, in the order of their indices."""
        return self.sample_from_indices(torch.arange(len(self))) if len(self) else None


class MultiStepReplayBuffer(ReplayBuffer, stock.MultiStepReplayBuffer):  # type: ignore[misc]
    """N-step returns, paired by index with the buffer that gets what `add` returns.

    A window stops at its own env's episode end. Rainbow bootstraps every row with
    `(1 - done) * gamma^n_step`, so a window of k < n_step steps that didn't terminate has
    `done = 1 - gamma^(k - n_step)`. That is negative, and makes the product gamma^k.
    """

    def __init__(
        self,
        max_size: int,
        n_step: int = 3,
        gamma: float = 0.99,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if n_step < 1 or not 0 < gamma <= 1:
            raise ValueError(f"expected n_step >= 1 and 0 < gamma <= 1, got {n_step} and {gamma}")
        self.n_step, self.gamma = n_step, gamma
        super().__init__(max_size, device, dtype)

    def clear(self) -> None:
        super().clear()
        self._held_back: deque[tuple[dict[str, Any], int]] = deque()
        self._rng = np.random.default_rng(torch.initial_seed())

    def _create(self, rows: int) -> relive.Buffer:
        # It runs ahead of its partner, whose oldest steps it must still hold.
        envs = self._watcher.num_envs if self._watcher else rows
        return relive.Buffer(self.max_size + (self.n_step - 1) * envs)

    def add(self, data: Any) -> Any:
        """Returns the one-step rows of `n_step - 1` calls ago, or None if there are none."""
        if not isinstance(data.get("done"), torch.Tensor):
            raise relive.SchemaError("done: n-step returns need one flag for each env")
        step, ids = self._write(data)
        self._held_back.append((_map(np.copy, step), len(ids)))
        if len(self._held_back) < self.n_step:
            return None
        oldest, rows = self._held_back.popleft()
        self._release(rows)
        return self._tensors(oldest, rows) if rows else None

    def sample(self, batch_size: int, return_idx: bool = False, *, beta: float = 0.4) -> Any:
        slots = torch.from_numpy(self._rng.choice(len(self), min(batch_size, len(self)), False))
        samples = self.sample_from_indices(slots)
        return samples.set("idxs", slots) if return_idx else samples

    def sample_from_indices(self, idxs: Any) -> Any:
        batch = self._stored().get(self._ids_in(idxs), n_step=self.n_step, gamma=self.gamma)
        done = np.where(batch.terminated, 1, 1 - float(self.gamma) ** (batch.steps - self.n_step))
        return self._transitions(batch, done.astype(np.float32))


class PrioritizedReplayBuffer(ReplayBuffer, stock.PrioritizedReplayBuffer):  # type: ignore[misc]
    """Proportional priorities, floored at 1e-5, with weights scaled over the whole buffer.

    `weights` is `(B,)`, since Rainbow's loss is, and a column would broadcast against it.
    """

    def __init__(
        self,
        max_size: int,
        alpha: float = 0.6,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.alpha = alpha
        self._sampler = relive.Prioritized(alpha, eps=0, floor=1e-5, normalize="buffer")
        super().__init__(max_size, device, dtype)

    def clear(self) -> None:
        super().clear()
        # The id that each index stood for when it was drawn, so that a late update can be skipped.
        self._drawn = np.full(self.max_size, -1)

    def _create(self, rows: int) -> relive.Buffer:
        return relive.Buffer(self.max_size, sampler=self._sampler, seed=torch.initial_seed())

    def sample(self, batch_size: int, return_idx: bool = False, *, beta: float = 0.4) -> Any:
        if not isinstance(return_idx, bool):
            raise TypeError(f"return_idx must be a bool, got {return_idx}: pass beta by keyword")
        batch = self._stored().sample(batch_size, beta=beta)
        slots = batch.id % self.max_size
        self._drawn[slots] = batch.id
        samples = self._transitions(batch)
        samples["weights"] = torch.from_numpy(batch.weight).to(self.dtype)
        samples["idxs"] = torch.from_numpy(slots[:, None])
        return samples

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        ids = self._ids_in(indices)
        drawn = self._drawn[slots := ids % self.max_size]
        self._stored().update_priorities(np.where(drawn < 0, ids, drawn), priorities)
        self._drawn[slots] = -1


def _map(function: Any, nest: dict[str, Any]) -> dict[str, Any]:
    return {k: _map(function, v) if isinstance(v, dict) else function(v) for k, v in nest.items()}
