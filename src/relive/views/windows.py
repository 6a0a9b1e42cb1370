"""N-step windows, which are built when they are read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from relive import _kernel
from relive._core.outputs import Output, OutputKind, RowSet
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import FLOAT32, FLOAT64, Array, same_but_for_unit_axes, to_array
from relive._util.nests import Nest
from relive.views.base import Values, View
from relive.views.plans import Names, Plan, batch_plan, check_batch_size
from relive.views.retry import retry_if_evicted

RewardTransform: TypeAlias = Callable[[Array], Any]

_LARGEST_REWARD = np.finfo(FLOAT32).max
_STARTS = object()  # a key that no extra can have


def require_gamma(n_step: int, gamma: Any) -> None:
    if gamma is None and n_step > 1:
        raise ValueError(
            f"n_step={n_step} needs a discount: pass gamma=. There is no default, since a wrong "
            "one would train silently"
        )


@dataclass(frozen=True)
class Windows(View):
    """A row for each step, with the reward and the `next_obs` of the window that it begins."""

    n_step: int
    gamma: float | None
    reward_transform: RewardTransform | None
    fields: Names

    def __post_init__(self) -> None:
        gamma = self.gamma if self.gamma is None else arguments.number("gamma", self.gamma, most=1)
        self._set_options(n_step=arguments.integer("n_step", self.n_step), gamma=gamma)
        require_gamma(self.n_step, gamma)
        if self.reward_transform is not None:
            arguments.function("reward_transform", self.reward_transform)

    def read(self, storage: Storage, rows: int | Array, beta: float) -> Values:
        if self.reward_transform is None:
            read = storage.batch_reader(batch_plan, self.fields, self.gamma is not None)
            values: Values = read(rows, self.n_step, self.gamma or 0.0, beta, None)
            return values
        return retry_if_evicted(storage, lambda: self._read_transformed(storage, rows, beta))

    def check_size(self, count: int, field_bytes: Mapping[str, int]) -> int:
        return check_batch_size(count, self.bytes_per_step(field_bytes))

    @property
    def follows_links(self) -> bool:
        return self.n_step > 1

    def bytes_per_step(self, field_bytes: Mapping[str, int]) -> int:
        if self.fields is None:
            return sum(field_bytes.values())
        return sum(field_bytes.get(name, 0) for name in self.fields)

    @property
    def plan(self) -> Plan:
        """With a transform, the plan has each window's rewards in place of their sum."""
        if self.reward_transform is None:
            return batch_plan
        return _plan_of_long_windows if self.n_step > _kernel.LONG_WINDOW else plan_with_rewards

    def transform_padded(self, values: Values) -> None:
        """Sums the rewards in a read of `plan` that has padding, whose return stays 0."""
        rewards, steps, starts = values["reward"], values["steps"], values.pop(_STARTS, None)
        real, returns = steps > 0, np.zeros(steps.shape + rewards.shape[1:], FLOAT32)
        if real.any():
            returns[real] = self.returns(
                rewards, steps[real], None if starts is None else starts[real]
            )
        values["reward"] = returns

    def returns(self, rewards: Array, steps: Array, starts: Array | None = None) -> Array:
        """sum_i gamma^i reward_transform(r_i), for windows of `steps` rewards.

        The windows' rewards lie end to end, unless `starts` says where each window's begin.
        """
        transform, gamma = self.reward_transform, self.gamma or 0.0
        if transform is not None:
            rewards = checked_rewards("reward_transform", transform(rewards), rewards.shape)
        if starts is not None and len(rewards) < steps.sum():
            shared, shape = rewards.astype(FLOAT64, order="C"), rewards.shape[1:]
            flat = _kernel.discounted_sums(shared, math.prod(shape), starts, steps, gamma)
            return flat.astype(FLOAT32).reshape(-1, *shape)
        if len(rewards) == len(steps):
            # A copy, since a transform may keep the array that it returns, and change it later.
            return rewards.astype(FLOAT32, order="C", copy=transform is not None)
        starts = steps.cumsum() - steps
        powers = gamma ** np.arange(steps.max())
        scales = powers[np.arange(len(rewards)) - starts.repeat(steps)]
        sums: Array = np.add.reduceat((rewards.T * scales).T, starts)
        return sums.astype(FLOAT32, order="C")

    def _read_transformed(self, storage: Storage, rows: int | Array, beta: float) -> Values:
        read = storage.reader(self.plan, self.fields, self.gamma is not None)
        values = read(rows, self.n_step, self.gamma or 0.0, beta, None)
        starts = values.pop(_STARTS, None)
        values["reward"] = self.returns(values["reward"], values["steps"], starts)
        return storage.deliver(values)


@dataclass(frozen=True)
class OfWindows(View):
    """The base of views that build their rows from windows, and so share their limits."""

    windows: Windows

    def check_size(self, count: int, field_bytes: Mapping[str, int]) -> int:
        return self.windows.check_size(count, field_bytes)

    @property
    def why_unsplittable(self) -> str | None:
        return self.windows.why_unsplittable


def plan_with_rewards(storage: Storage, names: Names, with_discount: bool) -> dict[str, Nest]:
    """A batch's plan, with the rewards of all of a window's steps in place of their sum."""
    rewards = Output(RowSet.WINDOW, storage.fields["reward"])
    return batch_plan(storage, names, with_discount) | {"reward": rewards}


def _plan_of_long_windows(storage: Storage, names: Names, with_discount: bool) -> Nest:
    """As `plan_with_rewards`, but windows that overlap much share their rewards."""
    plan: dict[Any, Nest] = batch_plan(storage, names, with_discount)
    plan["reward"] = Output(RowSet.COVERED, storage.fields["reward"])
    plan[_STARTS] = Output(RowSet.FIRST, OutputKind.START)
    return plan


def checked_result(source: str, result: Any, shape: tuple[int, ...]) -> Array:
    """What a user's function returned, as an array of this shape."""
    if type(result) is np.ndarray and result.shape == shape and result.dtype.char in "?fd":
        return result
    array = to_array(f"the result of {source}", result)
    if not same_but_for_unit_axes(array.shape, shape):
        raise ValueError(f"{source} must return an array of shape {shape}, got {array.shape}")
    return array.reshape(shape)


def checked_rewards(source: str, result: Any, shape: tuple[int, ...]) -> Array:
    rewards = checked_result(source, result, shape)
    finite = np.isfinite(rewards) if rewards.itemsize <= 4 else np.abs(rewards) <= _LARGEST_REWARD
    if np.count_nonzero(finite) < finite.size:  # quicker than `all` on a batch's few values
        raise ValueError(f"{source} must return finite float32 values, got {rewards[~finite][0]}")
    return rewards
