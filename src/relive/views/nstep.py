"""N-step transitions, built when they are read."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from relive import _kernel
from relive._storage.protocol import Output, OutputKind, RowSet, Storage
from relive._util import arguments
from relive._util.casting import FLOAT32, FLOAT64, Array, same_but_for_unit_axes, to_array
from relive._util.nests import Nest
from relive.views.plans import Names, Plan, batch_plan, field_names

RewardTransform: TypeAlias = Callable[[Array], Any]

_LARGEST_REWARD = np.finfo(FLOAT32).max
_STARTS = object()  # a key that no extra can have


def require_gamma(n_step: int, gamma: Any) -> None:
    if gamma is None and n_step > 1:
        raise ValueError(
            f"n_step={n_step} needs a discount: pass gamma=. There is no default, since a wrong "
            "one would train silently"
        )


class WindowOptions:
    """The options of an n-step read, checked."""

    __slots__ = ("gamma", "has_gamma", "n_step", "names", "transform")

    def __init__(
        self,
        n_step: int,
        gamma: float | None,
        reward_transform: RewardTransform | None,
        fields: Iterable[str] | None,
    ) -> None:
        self.n_step = arguments.integer("n_step", n_step)
        self.has_gamma = gamma is not None
        self.gamma = 0.0 if gamma is None else arguments.number("gamma", gamma, most=1)
        require_gamma(n_step, gamma)
        if reward_transform is not None:
            arguments.function("reward_transform", reward_transform)
        self.transform = reward_transform
        self.names = field_names(fields)

    @property
    def plan(self) -> Plan:
        """With a transform, it has each window's rewards in place of their sum."""
        if self.transform is None:
            return batch_plan
        return _plan_of_long_windows if self.n_step > _kernel.LONG_WINDOW else plan_with_rewards

    def read_transformed(self, storage: Storage, steps: int | Array, beta: float) -> Nest:
        """The windows, with `transform` applied to their rewards."""
        read = storage.reader(self.plan, self.names, self.has_gamma)
        values = read(steps, self.n_step, self.gamma, beta, None)
        values["reward"] = self.returns(
            values["reward"], values["steps"], values.pop(_STARTS, None)
        )
        return values

    def transform_padded(self, values: Nest) -> None:
        """Sums the rewards in a read of `plan` whose padding must keep a return of 0."""
        rewards, steps, starts = values["reward"], values["steps"], values.pop(_STARTS, None)
        real, returns = steps > 0, np.zeros(steps.shape + rewards.shape[1:], FLOAT32)
        if real.any():
            returns[real] = self.returns(
                rewards, steps[real], None if starts is None else starts[real]
            )
        values["reward"] = returns

    def returns(self, rewards: Array, steps: Array, starts: Array | None = None) -> Array:
        """sum_i gamma^i transform(r_i), for windows of `steps` rewards.

        They lie end to end, unless `starts` says otherwise.
        """
        if self.transform is not None:
            rewards = checked_rewards("reward_transform", self.transform(rewards), rewards.shape)
        if starts is not None and len(rewards) < steps.sum():
            shared, shape = rewards.astype(FLOAT64, order="C"), rewards.shape[1:]
            flat = _kernel.discounted_sums(shared, math.prod(shape), starts, steps, self.gamma)
            return flat.astype(FLOAT32).reshape(-1, *shape)
        if len(rewards) == len(steps):
            # A transform may keep its array.
            return rewards.astype(FLOAT32, order="C", copy=self.transform is not None)
        starts = steps.cumsum() - steps
        powers = self.gamma ** np.arange(steps.max())
        scales = powers[np.arange(len(rewards)) - starts.repeat(steps)]
        sums: Array = np.add.reduceat((rewards.T * scales).T, starts)
        return sums.astype(FLOAT32, order="C")


def plan_with_rewards(storage: Storage, names: Names, with_discount: bool) -> dict[str, Nest]:
    """In place of each window's return, the rewards of all its steps."""
    rewards = Output(RowSet.WINDOW, storage.fields["reward"])
    return batch_plan(storage, names, with_discount) | {"reward": rewards}


def _plan_of_long_windows(storage: Storage, names: Names, with_discount: bool) -> Nest:
    """The same, but windows that overlap much share their rewards."""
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
