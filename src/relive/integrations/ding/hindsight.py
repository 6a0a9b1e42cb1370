"""DI-engine's hindsight model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import relive
from relive._util import arguments
from relive._util.casting import Array
from relive.integrations import _migrations
from relive.integrations._adoption import adopt_everywhere
from relive.integrations._drawers import LOCK, Drawer
from relive.integrations.ding.columns import Columns, Episode, Form, Step, copy_of


class HerRewardModel(Drawer):
    """Relabels an episode's steps with goals chosen by `relive.Hindsight`.

    `cfg` has `her_strategy` (`"final"`, `"future"` or `"episode"`), and may have `her_replay_k`,
    `episode_size` and `sample_per_episode`. As in DI-engine, `done` is left as it was.
    """

    def __init__(self, cfg: Any, cuda: bool = False) -> None:
        if (strategy := cfg["her_strategy"]) not in ("final", "future", "episode"):
            raise ValueError(f"her_strategy must be final, future or episode, got {strategy!r}")
        self._copies = arguments.integer("her_replay_k", cfg.get("her_replay_k", 1), least=0)
        self._seed_generator(cfg.get("seed"))
        self.episode_size = cfg.get("episode_size")
        self.sample_per_episode = cfg.get("sample_per_episode")
        self._device = "cuda" if cuda and torch.cuda.is_available() else "cpu"
        self._hindsight = relive.Hindsight(_any_reward, strategy=strategy, ratio=1)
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
        merge, split = merge_func or _merge, split_func or _split
        reward = goal_reward_func or _matches
        if episode and not all(key in episode[0] for key in ("obs", "next_obs")):
            raise relive.SchemaError("a step needs obs and next_obs to be relabelled")

        def relabel(index: int, goal_index: int) -> Step:
            step, goal = episode[index], split(episode[goal_index]["next_obs"])[2]
            next_state, _, achieved = split(step["next_obs"])
            new = {
                "obs": merge(split(step["obs"])[0], goal),
                "next_obs": merge(next_state, goal),
                "reward": reward(achieved, goal).to(self._device),
            }
            return {key: copy_of(value) for key, value in step.items() if key not in new} | new

        with LOCK:
            steps = np.arange(len(episode))
            if self.sample_per_episode is not None:
                steps = self._rng.integers(len(episode), size=self.sample_per_episode)
            if not len(steps) or not self._copies:
                return [[] for _ in range(self._copies)]
            first = self._first_ids_of([len(episode)])[0]
            goals = self._goals_of(first + np.tile(steps, self._copies))
        return [
            list(map(relabel, steps.tolist(), row))
            for row in goals.reshape(self._copies, -1).tolist()
        ]

    def _choose_steps(self, lengths: Array) -> tuple[Array, Array, Array]:
        """Draws as `estimate` would for these episodes. Gives each row's episode, step and goal."""
        each = self.sample_per_episode
        counts = lengths if each is None else np.full(len(lengths), each)
        episodes = np.arange(len(lengths)).repeat(counts * self._copies)
        starts = (counts.cumsum() - counts) * self._copies
        steps = (np.arange(len(episodes)) - starts[episodes]) % counts[episodes]
        if each is not None:
            steps = self._rng.integers(lengths.repeat(each))[episodes * each + steps]
        first = np.array(self._first_ids_of(lengths.tolist()))
        return episodes, steps, self._goals_of(first[episodes] + steps)

    def _can_relabel_columns(self, form: Form) -> bool:
        """Whether `relabel_columns` gives what `estimate` would."""
        is_plain = getattr(self.estimate, "__func__", None) is HerRewardModel.estimate
        has_tensors = form.is_paired and type(form.kinds["obs"]) is torch.dtype
        has_rows = self._copies > 0 and self.sample_per_episode != 0
        return is_plain and has_rows and has_tensors and form.blank["obs"].ndim > 1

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

        A skeleton is an episode whose step t achieves the goal t. So the goal that
        `relive.Hindsight` draws in a skeleton is the index of a step in the real episode.
        """
        if missing := set(lengths) - self._first_ids.keys():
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

    def _goals_of(self, ids: Array) -> Array:
        goals: Array = self._skeletons.get(ids, hindsight=self._hindsight).obs["desired_goal"]
        return goals


def relabel_columns(columns: Columns, goal_obs: Array) -> Columns:
    """Relabels all rows as `estimate` does by default. `goal_obs` is each goal's `next_obs`."""
    half = (goal_obs.shape[1] + 1) // 2
    goal, state, achieved = (a[:, :half] for a in (goal_obs, columns["obs"], columns["next_obs"]))
    is_reached = (achieved == goal).reshape(len(goal), -1).all(1, keepdims=True)
    return columns | {
        "obs": np.concatenate((state, goal), 1),
        "next_obs": np.concatenate((achieved, goal), 1),
        "reward": is_reached.astype(np.float32),
    }


def _any_reward(achieved: Array, *others: Any) -> Array:
    """A reward for the skeletons, which nothing reads. Pickles name this function."""
    return achieved


def _split(obs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    state, goal = obs.chunk(2)
    return state, goal, state


def _merge(state: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    return torch.cat((state, goal))


def _matches(achieved: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    return torch.full((1,), float(torch.equal(achieved, goal)))
