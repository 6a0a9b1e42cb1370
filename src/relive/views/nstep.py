"""N-step transitions, built when they are read."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from relive import arguments
from relive.casting import FLOAT32, Array, to_array
from relive.nests import Nest
from relive.storage.host import Storage
from relive.storage.interface import Rows, Take
from relive.views.plans import Names, batch_plan

RewardTransform: TypeAlias = Callable[[Array], Any]


def check_gamma(n_step: int, gamma: float | None) -> float | None:
    if gamma is not None:
        return arguments.number("gamma", gamma, most=1)
    if n_step > 1:
        raise ValueError(
            f"n_step={n_step} needs a discount: pass gamma=. There is no default, since a wrong "
            "one would train silently"
        )
    return None


def read_transitions(
    storage: Storage,
    steps: int | Array,
    n_step: int,
    gamma: float | None,
    beta: float,
    reward_transform: RewardTransform | None,
    names: Names,
) -> dict[str, Nest]:
    plan = batch_plan if reward_transform is None else _plan_with_rewards
    read = storage.reader(plan, names, gamma is not None)
    values: dict[str, Nest] = read(steps, n_step, gamma or 0.0, beta)
    if reward_transform is not None:
        rewards = transformed(reward_transform, values["reward"])
        values["reward"] = discounted_sums(rewards, values["steps"], gamma)
    return values


def _plan_with_rewards(storage: Storage, names: Names, with_discount: bool) -> Nest:
    """In place of each window's return, the rewards of all its steps."""
    rewards = Take(Rows.WINDOW, storage.fields["reward"])
    return batch_plan(storage, names, with_discount) | {"reward": rewards}


def transformed(reward_transform: RewardTransform, rewards: Array) -> Array:
    return checked_rewards("reward_transform", reward_transform(rewards), rewards.shape)


def checked_rewards(source: str, result: Any, shape: tuple[int, ...]) -> Array:
    """What a user's function returned, if that is a finite array of this shape."""
    rewards = to_array(f"the result of {source}", result)
    if rewards.shape != shape:
        raise ValueError(f"{source} must return an array of shape {shape}, got {rewards.shape}")
    finite = np.abs(rewards) <= np.finfo(FLOAT32).max
    if not finite.all():
        raise ValueError(f"{source} must return finite float32 values, got {rewards[~finite][0]}")
    return rewards


def discounted_sums(rewards: Array, steps: Array, gamma: float | None) -> Array:
    """sum_i gamma^i r_i for windows of `steps` rewards each, laid end to end in `rewards`."""
    if len(rewards) == len(steps):
        return rewards.astype(FLOAT32)
    starts = steps.cumsum() - steps
    scales = np.power(gamma or 0.0, np.arange(len(rewards)) - starts.repeat(steps))
    sums: Array = np.add.reduceat((rewards.T * scales).T, starts)
    return sums.astype(FLOAT32)
