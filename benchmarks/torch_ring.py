"""The buffer that people write for themselves in torch: preallocated tensors, and no checks."""

from typing import Any

import torch

from benchmarks.data import Steps


class TorchRing:
    """Each tensor is `(time, envs, ...)`, so that a step of all envs is one block."""

    def __init__(self, data: Steps, envs: int = 1) -> None:
        self.length, self.envs, self.head = len(data.obs) // envs, envs, 0
        self.size = self.length * envs
        self.flat = [torch.tensor(column[: self.size]) for column in data]
        self.columns = [rows.view(self.length, envs, *rows.shape[1:]) for rows in self.flat]
        self.device = self.flat[0].device

    def add(self, *step: Any) -> None:
        for column, values in zip(self.columns, step, strict=True):
            column[self.head] = values
        self.head = (self.head + 1) % self.length

    def sample(self, count: int) -> list[Any]:
        rows = torch.randint(self.size, (count,), device=self.device)
        return [column.index_select(0, rows) for column in self.flat]

    def sample_n_step(self, count: int, n_step: int, gamma: float) -> list[Any]:
        """Stops a window at a flag. It doesn't stop one at the head, as few such rings do."""
        obs, action, reward, next_obs, terminated, truncated = self.flat
        first = torch.randint(self.size, (count,), device=self.device)
        offsets = torch.arange(n_step, device=self.device)
        window = (first[:, None] + offsets * self.envs) % self.size
        going = (~(terminated[window] | truncated[window])).cumprod(1)
        inside = torch.cat([torch.ones_like(going[:, :1]), going[:, :-1]], 1)
        steps = inside.sum(1)
        last = window.gather(1, steps[:, None] - 1)[:, 0]
        returns = (reward[window] * inside * gamma**offsets).sum(1)
        discount = gamma**steps * ~terminated.index_select(0, last)
        begins = obs.index_select(0, first), action.index_select(0, first)
        return [*begins, returns, next_obs.index_select(0, last), discount]
