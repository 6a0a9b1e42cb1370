"""SB3's hindsight buffer interface, over a relive buffer."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her.goal_selection_strategy import (
    KEY_TO_GOAL_STRATEGY,
    GoalSelectionStrategy,
)

import relive
from relive._util.casting import Array
from relive.integrations.sb3.arrays import ReadOnlyDict, derived, read_only, stored_episodes
from relive.integrations.sb3.options import HER_OPTIONS
from relive.integrations.sb3.replay import ReplayBuffer
from relive.integrations.sb3.shapes import fit_infos
from relive.options import HostOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

Strategy: TypeAlias = GoalSelectionStrategy | Literal["future", "final", "episode", "random"]


class HerReplayBuffer(ReplayBuffer, sb3.HerReplayBuffer):
    """Stands in for SB3's `HerReplayBuffer`, and also takes `ReplayBuffer`'s options.

    Each row is relabelled with probability `n_sampled_goal / (n_sampled_goal + 1)`. Unlike SB3's,
    it draws from unfinished and partly evicted episodes too.
    """

    _further_options = HER_OPTIONS
    _hindsight: relive.Hindsight

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Strategy = "future",
        copy_info_dict: bool = False,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        **options: Unpack[HostOptions],
    ) -> None:
        keys = getattr(observation_space, "spaces", {})
        if "achieved_goal" not in keys or "desired_goal" not in keys:
            raise ValueError("HER needs a Dict observation with achieved_goal and desired_goal")
        if n_sampled_goal < 0:
            raise ValueError(f"n_sampled_goal must be 0 or more, got {n_sampled_goal}")
        self.env, self.n_sampled_goal, self.copy_info_dict = env, n_sampled_goal, copy_info_dict
        self._hindsight = relive.Hindsight(self._reward, ratio=1 - 1 / (n_sampled_goal + 1))
        self.goal_selection_strategy = goal_selection_strategy
        # An info may hold anything, so the dicts stay objects. A step's `info_number` is its key.
        self._infos: dict[int, dict[str, Any]] = {}
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            n_steps=n_steps,
            gamma=gamma,
            **options,
        )

    @property
    def her_ratio(self) -> float:
        """The share of rows that are relabelled. A new value holds from the next draw."""
        return self._hindsight.ratio

    @her_ratio.setter
    def her_ratio(self, ratio: float) -> None:
        self._hindsight = replace(self._hindsight, ratio=ratio)

    @property
    def goal_selection_strategy(self) -> Any:
        """One of SB3's, or `"random"`. A new value holds from the next draw."""
        return KEY_TO_GOAL_STRATEGY.get(self._hindsight.strategy, self._hindsight.strategy)

    @goal_selection_strategy.setter
    def goal_selection_strategy(self, strategy: Strategy) -> None:
        name: Any = str(getattr(strategy, "name", strategy)).lower()  # `Hindsight` checks it
        self._hindsight = replace(self._hindsight, strategy=name)

    def _extras(self) -> dict[str, Any]:
        return {"info_number": 0} if self.copy_info_dict else {}

    def add(  # type: ignore[override]
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> None:
        if not self.copy_info_dict:
            super().add(obs, next_obs, action, reward, done, infos)
            return
        if len(infos) != self.n_envs:
            infos = fit_infos(infos, self.n_envs)
        extras = self._keep_infos(infos)
        super().add(obs, next_obs, action, reward, done, infos, **extras)
        self._drop_infos(extras)

    def _keep_infos(self, infos: Any) -> dict[str, Any]:
        if not self.copy_info_dict:
            return {}
        if infos is None:
            raise ValueError("copy_info_dict is on, and the other buffer has no infos")
        added = self.buffer.stats().added
        numbers = np.arange(added, added + len(infos))
        self._infos.update(zip(numbers.tolist(), copy.deepcopy(infos), strict=True))
        return {"info_number": numbers}

    def _drop_infos(self, extras: dict[str, Any]) -> None:
        if extras:
            for evicted in (extras["info_number"] - self.buffer.capacity).tolist():
                self._infos.pop(evicted, None)

    def reset(self) -> None:
        super().reset()
        self._infos.clear()

    def _reward(self, achieved: Any, desired: Any, extras: dict[str, Any]) -> Any:
        if self.env is None:
            raise RuntimeError("a loaded HerReplayBuffer needs set_env(env) before it can sample")
        if achieved.ndim == 1:  # SB3 gives a Discrete goal an axis
            achieved, desired = achieved[:, None], desired[:, None]
        if self.copy_info_dict:
            stored = map(self._infos.__getitem__, extras["info_number"].tolist())
            infos = np.fromiter(stored, object, len(achieved))
        else:
            infos = np.full(len(achieved), {})
        return self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]

    def truncate_last_trajectory(self) -> None:
        """Ends each env's open episode. Its last step then reads as a time limit."""
        ended_before = self.buffer.stats().episodes
        self.buffer.end_episode()
        if self.buffer.stats().episodes == ended_before:
            return
        ids = self.buffer.ids()
        newest = self.buffer.get(ids[-self.n_envs :], n_step=2, gamma=1, fields=())
        cut = newest.id[(newest.steps == 1) & ~newest.terminated]
        self._cut_ids = tuple(np.intersect1d(ids, [*self._cut_ids, *cut]).tolist())

    @derived
    def infos(self) -> Array:
        ids = self.buffer.ids() if self.copy_info_dict else np.empty(0, np.int64)
        steps = self.buffer.get(ids, fields=self._extras())
        kept = (self._infos[number] for number in steps.get("info_number", ids).tolist())
        return self._in_slots(ids, np.fromiter(kept, object), blank=ReadOnlyDict())

    @derived
    def ep_start(self) -> Array:
        ids = self.buffer.ids()
        return self._in_slots(ids, self._slots_of(self._first_ids(ids)) // self.n_envs)

    @derived
    def ep_length(self) -> Array:
        """The length of each step's episode, or 0 unless it has ended and is stored whole."""
        ids, whole = self.buffer.ids(), self.buffer.episodes()
        lengths = np.zeros_like(ids)
        lengths[ids.searchsorted(whole.first_id)] = whole.length
        # The core doesn't count an episode as whole if it was open at a load, and SB3 does.
        oldest_start = ids[0] + self.n_envs if self.full else 0
        for last in np.intersect1d(ids, self._cut_ids):
            if (steps := self.buffer.get_episode(last, fields=()).id)[0] >= oldest_start:
                lengths[steps[0] - ids[0]] = len(steps)
        return self._in_slots(ids, lengths[ids.searchsorted(self._first_ids(ids))])

    @derived
    def _current_ep_start(self) -> Array:
        row = self.pos - 1
        has_ended = (self.dones[row] != 0) | (self.ep_length[row] != 0) | (self.size() == 0)
        return read_only(np.where(has_ended, self.pos, self.ep_start[row]))

    def _first_ids(self, ids: Array) -> Array:
        """For each stored step, the oldest stored step of its episode."""
        first_ids = np.empty_like(ids)
        for episode in stored_episodes(self.buffer):
            first_ids[episode.id - ids[0]] = episode.id[0]
        return first_ids

    def __getstate__(self) -> dict[str, Any]:
        rule = {"her_ratio": self.her_ratio, "_strategy": self._hindsight.strategy}
        return super().__getstate__() | rule | {"env": None, "_hindsight": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        ratio, strategy = vars(self).pop("her_ratio"), vars(self).pop("_strategy")
        self._hindsight = relive.Hindsight(self._reward, strategy=strategy, ratio=ratio)
