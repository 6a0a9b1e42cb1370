"""N-step windows, which are built when they are read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from relive import _kernel
from relive._core.outputs import Output, OutputKind, Read, Rows, RowSet
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import FLOAT32, FLOAT64, Array, same_but_for_unit_axes, to_array
from relive._util.nests import Nest
from relive.views.base import Values, View
from relive.views.plans import Plan, batch_plan, check_batch_size
from relive.views.retry import retry_if_evicted
from relive.views.wanted import Names, OffsetPairs, Wanted, check_keys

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
    offsets: OffsetPairs
    # These two follow from the others, and a small draw has no time to work them out.
    wanted: Wanted = field(init=False)
    _fetches_next_obs: bool = field(init=False)

    def __post_init__(self) -> None:
        gamma = self.gamma if self.gamma is None else arguments.number("gamma", self.gamma, most=1)
        self._set_options(n_step=arguments.integer("n_step", self.n_step), gamma=gamma)
        require_gamma(self.n_step, gamma)
        if self.reward_transform is not None:
            arguments.function("reward_transform", self.reward_transform)
        check_keys(wanted := Wanted(self.fields, self.offsets, gamma is not None))
        self._set_options(wanted=wanted, _fetches_next_obs=wanted.fetches("next_obs"))

    def read(self, storage: Storage, rows: Rows, beta: float) -> Values:
        if self.reward_transform is None:
            read = self.batch_reader(storage)
            values: Values = read(rows, self.n_step, self.gamma or 0.0, beta, None)
            return values
        return retry_if_evicted(storage, lambda: self._read_transformed(storage, rows, beta))

    def batch_reader(self, storage: Storage) -> Read:
        """The read that gives the whole batch, if there is no transform."""
        return storage.batch_reader(batch_plan, self.wanted, needs_next_obs=self._fetches_next_obs)

    def check_size(self, count: int, field_bytes: Mapping[str, int]) -> int:
        return check_batch_size(count, self.wanted.bytes_per_step(field_bytes))

    def fetches(self, name: str) -> bool:
        return self.wanted.fetches(name)

    @property
    def needs_next_obs(self) -> bool:
        return self._fetches_next_obs

    @property
    def follows_links(self) -> bool:
        return self.n_step > 1 or bool(self.offsets)

    @property
    def plan(self) -> Plan:
        """With a transform, the plan has each window's rewards in place of their sum."""
        if self.reward_transform is None:
            return batch_plan
        return _plan_of_long_windows if self.n_step > _kernel.LONG_WINDOW else plan_with_rewards

    def sum_rewards(self, values: Values) -> None:
        """Replaces the rewards in a read of `plan` by their windows' returns."""
        starts = values.pop(_STARTS, None)
        values["reward"] = self.returns(values["reward"], values["steps"], starts)

    def returns(self, rewards: Array, steps: Array, starts: Array | None = None) -> Array:
        """sum_i gamma^i reward_transform(r_i), for windows of `steps` rewards.

        The windows' rewards lie end to end, unless `starts` says where each window's begin.
        Padding has no steps, and its return is 0.
        """
        if steps.ndim > 1 or np.count_nonzero(steps) < max(steps.size, 1):
            real, returns = steps > 0, np.zeros(steps.shape + rewards.shape[1:], FLOAT32)
            if real.any():
                firsts = None if starts is None else starts[real]
                returns[real] = self.returns(rewards, steps[real], firsts)
            return returns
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

    def _read_transformed(self, storage: Storage, rows: Rows, beta: float) -> Values:
        has_single_rewards = "reward" in dict(self.offsets)
        plan = batch_plan if has_single_rewards else self.plan
        read = storage.reader(plan, self.wanted, needs_next_obs=self._fetches_next_obs)
        values = read(rows, self.n_step, self.gamma or 0.0, beta, None)
        if has_single_rewards:  # each is like a window of one step
            rewards = values["reward"]
            steps = np.broadcast_to(values["steps"][:, None], rewards.shape[:2])
            values["reward"] = self.returns(rewards[steps > 0], steps)
        else:
            self.sum_rewards(values)
        return storage.deliver(values)


@dataclass(frozen=True)
class OfWindows(View):
    """The base of views that build their rows from windows, and so share their limits."""

    windows: Windows

    def check_size(self, count: int, field_bytes: Mapping[str, int]) -> int:
        return self.windows.check_size(count, field_bytes)

    def fetches(self, name: str) -> bool:
        return self.windows.fetches(name)

    @property
    def needs_next_obs(self) -> bool:
        return self.windows.needs_next_obs

    @property
    def why_unsplittable(self) -> str | None:
        return self.windows.why_unsplittable


def plan_with_rewards(storage: Storage, wanted: Wanted) -> dict[str, Nest]:
    """A batch's plan, with the rewards of all of a window's steps in place of their sum."""
    rewards = Output(RowSet.WINDOW, storage.fields["reward"])
    return batch_plan(storage, wanted) | {"reward": rewards}


def _plan_of_long_windows(storage: Storage, wanted: Wanted) -> Nest:
    """As `plan_with_rewards`, but windows that overlap much share their rewards."""
    plan: dict[Any, Nest] = batch_plan(storage, wanted)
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
