"""DI-engine's hindsight model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from ding import reward_model as stock
from easydict import EasyDict  # type: ignore[import-not-found]

import relive
from relive._kernel import stack_values
from relive._util import arguments
from relive._util.casting import Array
from relive.integrations import _migrations
from relive.integrations._adoption import adopt_everywhere
from relive.integrations._drawers import LOCK, Drawer
from relive.integrations._internal import draw_goal_ids
from relive.integrations.ding.columns import Episode, Form, Step, as_tensors, copy_of

_RELABELLED = "obs", "next_obs", "reward"


class HerRewardModel(Drawer, stock.HerRewardModel):  # type: ignore[misc]
    """Relabels an episode's steps with goals chosen as by `relive.Hindsight`.

    `cfg` has `her_strategy` (`"final"`, `"future"` or `"episode"`), and may have `her_replay_k`,
    `episode_size` and `sample_per_episode`. As in DI-engine, `done` is left as it was.
    """

    def __init__(self, cfg: Any, cuda: bool = False) -> None:
        if (strategy := cfg["her_strategy"]) not in ("final", "future", "episode"):
            raise ValueError(f"her_strategy must be final, future or episode, got {strategy!r}")
        super().__init__(EasyDict(cfg), cuda)
        self._her_replay_k: int = arguments.integer("her_replay_k", self._her_replay_k, least=0)
        self._seed_generator(cfg.get("seed"))
        self._forget_skeletons()
        adopt_everywhere(self)

    def estimate(
        self,
        episode: Episode,
        merge_func: Callable[..., Any] | None = None,
        split_func: Callable[..., Any] | None = None,
        goal_reward_func: Callable[..., Any] | None = None,
    ) -> list[Episode]:
        """Returns `her_replay_k` lists, each of the same steps with goals of its own.

        By default an observation is the state and then the goal, and the reward is 1 for a match.
        """
        if episode and not ("obs" in episode[0] and "next_obs" in episode[0]):
            raise relive.SchemaError("a step needs obs and next_obs to be relabelled")
        copies, each = self._her_replay_k, self.sample_per_episode
        with LOCK:
            length = len(episode)
            chosen: Any = (
                np.arange(length) if each is None else self._rng.integers(length, size=each)
            )
            if not len(chosen) or not copies:
                return [[] for _ in range(copies)]
            rows = chosen if copies == 1 else np.concatenate([chosen] * copies)
            goal_rows = self._goals_of(self._first_ids_of([length])[0], rows)
        steps = [episode[row] for row in rows.tolist()]
        goals = [episode[row] for row in goal_rows.tolist()]

        functions = merge_func, split_func, goal_reward_func
        new = None if any(functions) or self._cuda else _relabel_at_once(steps, goals)
        if new is None:
            new = map(partial(self._relabel_one, *functions), steps, goals)
        results = []
        for step, values in zip(steps, new, strict=True):
            result = {key: copy_of(value) for key, value in step.items() if key not in _RELABELLED}
            result["obs"], result["next_obs"], result["reward"] = values
            results.append(result)
        return [results[start : start + len(chosen)] for start in range(0, len(rows), len(chosen))]

    def _relabel_one(
        self, merge: Any, split: Any, reward: Any, step: Step, goal_step: Step
    ) -> tuple[Any, ...]:
        """A step's new `obs`, `next_obs` and `reward`. A function that is None is the default."""
        merge, split, reward = merge or _merge, split or _split, reward or _matches
        goal = split(goal_step["next_obs"])[2]
        next_state, _, achieved = split(step["next_obs"])
        obs, next_obs = merge(split(step["obs"])[0], goal), merge(next_state, goal)
        return obs, next_obs, reward(achieved, goal).to(self._device)

    def _choose_steps(self, lengths: Array) -> tuple[Array, Array, Array]:
        """Draws as `estimate` would for these episodes. Gives each row's episode, step and goal."""
        each = self.sample_per_episode
        counts = lengths if each is None else np.full(len(lengths), each)
        episodes = np.arange(len(lengths)).repeat(counts * self._her_replay_k)
        starts = (counts.cumsum() - counts) * self._her_replay_k
        steps = (np.arange(len(episodes)) - starts[episodes]) % counts[episodes]
        if each is not None:
            steps = self._rng.integers(lengths.repeat(each))[episodes * each + steps]
        first = np.array(self._first_ids_of(lengths.tolist()))
        return episodes, steps, self._goals_of(first[episodes], steps)

    def _can_relabel_columns(self, form: Form) -> bool:
        """Whether `relabelled` gives what `estimate` would."""
        is_plain = getattr(self.estimate, "__func__", None) is HerRewardModel.estimate
        has_rows = self._her_replay_k > 0 and self.sample_per_episode != 0
        obs, next_obs = ((form.kinds.get(key), form.rows.get(key)) for key in ("obs", "next_obs"))
        has_tensors = obs == next_obs and type(obs[0]) is torch.dtype
        return is_plain and has_rows and has_tensors and form.rows["obs"][1] != ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.ding_her_model(state))
        adopt_everywhere(self)

    def _reseed_in_child(self, child: int) -> None:
        super()._reseed_in_child(child)
        self._forget_skeletons()  # their buffer has the generator that draws the goals

    def _forget_skeletons(self) -> None:
        self._skeletons: Any = None
        self._first_ids: dict[int, int] = {}

    def _first_ids_of(self, lengths: list[int]) -> list[int]:
        """The first id of a skeleton of each length, which is added if it is missing.

        A skeleton is a stored episode of made-up steps, in which the kernel can draw goals.
        """
        if missing := {length for length in lengths if length not in self._first_ids}:
            skeletons = self._skeletons
            if skeletons is None or len(skeletons) + sum(missing) > skeletons.capacity:
                missing, seed = set(lengths), int(self._rng.integers(2**63))
                capacity = max(sum(missing), 2**16)
                self._skeletons = relive.Buffer(capacity, seed=seed, check_collection=False)
                self._first_ids = {}
            for length in missing:
                t = np.arange(length)
                obs, next_obs = (
                    {"achieved_goal": t + shift, "desired_goal": 0 * t} for shift in (-1, 0)
                )
                ids = self._skeletons.extend(obs, (), 0 * t, next_obs, t == length - 1, t < 0)
                self._first_ids[length] = int(ids[0])
        return [self._first_ids[length] for length in lengths]

    def _goals_of(self, first_ids: Array | int, steps: Array) -> Array:
        """Draws a goal for each of these steps of the skeletons, as its place in the episode."""
        return draw_goal_ids(self._skeletons, first_ids + steps, self._her_strategy) - first_ids


def relabelled(obs: Array, next_obs: Array, goal_obs: Array) -> tuple[Array, Array, Array]:
    """The new `obs`, `next_obs` and `reward` of all rows, as `estimate` gives them by default.

    `goal_obs` is the `next_obs` of each goal's step.
    """
    half = (goal_obs.shape[1] + 1) // 2
    goal, achieved = goal_obs[:, :half], next_obs[:, :half]
    is_reached = np.logical_and.reduce((achieved == goal).reshape(len(goal), 1, -1), 2)
    new_obs = np.concatenate((obs[:, :half], goal), 1)
    return new_obs, np.concatenate((achieved, goal), 1), is_reached.astype(np.float32)


def _relabel_at_once(steps: Episode, goals: Episode) -> Iterable[tuple[Any, ...]] | None:
    """Each step's new `obs`, `next_obs` and `reward`, or None unless all are tensors alike."""
    first, second = steps[0]["obs"], steps[0]["next_obs"]
    if not (type(first) is type(second) is torch.Tensor and first.dtype is second.dtype):
        return None
    obs, next_obs = stack_values(steps, "obs"), stack_values(steps + goals, "next_obs")
    if obs is None or next_obs is None or obs.ndim < 2 or obs.shape[1:] != next_obs.shape[1:]:
        return None
    count = len(steps)
    obs, next_obs, reward = relabelled(obs, next_obs[:count], next_obs[count:])
    observations = as_tensors(obs, first.dtype), as_tensors(next_obs, first.dtype)
    return zip(*observations, as_tensors(reward, torch.float32), strict=True)


def _any_reward(achieved: Array, *others: Any) -> Array:
    """Pickles of commit 6ed8fcf name this function, so it must stay."""
    return achieved


def _split(obs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    state, goal = obs.chunk(2)
    return state, goal, state


def _merge(state: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    return torch.cat((state, goal))


def _matches(achieved: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    return torch.full((1,), float(torch.equal(achieved, goal)))
