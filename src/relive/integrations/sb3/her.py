"""SB3's hindsight buffer interface, over a relive buffer."""

from __future__ import annotations

import copy
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her.goal_selection_strategy import (
    KEY_TO_GOAL_STRATEGY,
    GoalSelectionStrategy,
)

import relive
from relive._util.casting import Array
from relive._util.nests import map_leaves
from relive.integrations.sb3.arrays import ReadOnlyDict, derived, read_only
from relive.integrations.sb3.options import HER_OPTIONS
from relive.integrations.sb3.replay import DictReplayBuffer
from relive.integrations.sb3.shapes import fit_infos
from relive.options import HostOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

Strategy: TypeAlias = GoalSelectionStrategy | Literal["future", "final", "episode", "random"]

# If a subclass overrides one of these, SB3's own methods build the samples from the arrays.
_RELABELLING = frozenset({"_get_real_samples", "_get_virtual_samples", "_sample_goals"})


class HerReplayBuffer(DictReplayBuffer, sb3.HerReplayBuffer):
    """Stands in for SB3's `HerReplayBuffer`, and also takes `ReplayBuffer`'s options.

    Each row is relabelled with probability `n_sampled_goal / (n_sampled_goal + 1)`. Unlike SB3's,
    it draws from unfinished and partly evicted episodes too.
    """

    _HOOKS = (*DictReplayBuffer._HOOKS, *_RELABELLING, "truncate_last_trajectory")
    _REFUSED_HOOKS: ClassVar[dict[str, str]] = {
        "_compute_episode_length": "To act at an episode's end, override add",
        "_get_samples": "Nor does SB3's. Override _get_real_samples and _get_virtual_samples",
    }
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
        n_steps: int | None = None,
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

    def _draw(
        self, count: int, env: VecNormalize | None, beta: float | None
    ) -> tuple[Any, relive.Batch | None]:
        if self._overrides.isdisjoint(_RELABELLING):
            return super()._draw(count, env, beta)
        self._meet_learner()
        if self._n_steps > 1 or hasattr(self.buffer.sampler, "alpha"):
            raise TypeError(
                f"{type(self).__name__} overrides {min(self._overrides & _RELABELLING)}, which "
                "relabels single steps with no weights. Use n_steps=1 and no priorities"
            )
        rows, envs = np.divmod(self._slots_of(self._ids_in_whole_episodes(count)), self.n_envs)
        split = int(self.her_ratio * count)
        with self._lazy_arrays():
            real = self._get_real_samples(rows[split:], envs[split:], env)
            virtual = self._get_virtual_samples(rows[:split], envs[:split], env)
        joined = map_leaves(lambda *parts: torch.cat(parts), tuple(real[:5]), tuple(virtual[:5]))
        return type(real)(*joined), None

    def _ids_in_whole_episodes(self, count: int) -> Array:
        """Draws uniformly from the steps for which SB3's arrays describe an episode."""
        whole = self.buffer.episodes()
        if not len(ends := whole.length.cumsum()):
            raise relive.NotEnoughData("no episode has ended yet: raise learning_starts")
        places = np.random.randint(ends[-1], size=count)  # noqa: NPY002 (as in SB3)
        chosen = ends.searchsorted(places, "right")
        first, lengths = whole.first_id[chosen], whole.length[chosen]
        if (self.buffer.shift(first, lengths)[0] != first + (lengths - 1) * self.n_envs).any():
            raise ValueError(
                "an episode that came from another number of envs lies in several columns of "
                f"SB3's arrays, where the methods of {type(self).__name__} can't follow it"
            )
        ids: Array = first + (ends[chosen] - 1 - places) * self.n_envs
        return ids

    def truncate_last_trajectory(self) -> None:
        """Ends each env's open episode. Its last step then reads as a time limit."""
        if self._cut_episodes():
            # The text begins as SB3's own warning does, for which users have filters.
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. To go on with its "
                "episode, load the buffer with truncate_last_traj=False",
                stacklevel=2,
            )

    @derived
    def infos(self) -> Any:
        def read(ids: Array) -> Array:
            infos = np.full(len(ids), ReadOnlyDict())
            if self.copy_info_dict:
                numbers = self.buffer.get(ids[ids >= 0], fields=["info_number"]).info_number
                infos[ids >= 0] = [self._infos[number] for number in numbers.tolist()]
            return infos

        return self._array(read)

    @derived
    def ep_start(self) -> Any:
        def read(ids: Array) -> Array:
            return np.where(ids < 0, 0, self._slots_of(self.buffer.locate(ids)[0]) // self.n_envs)

        return self._array(read)

    @derived
    def ep_length(self) -> Any:
        """The length of each step's episode, or 0 unless it has ended and is stored whole."""
        # The core doesn't count an episode as whole if it was open at a load, and SB3 does.
        cut_ids = np.array(self._cut_ids, np.int64)
        cut, _, _ = self.buffer.locate(cut_ids[self._is_stored(cut_ids)])
        cut = cut[self._is_stored(cut - self.n_envs)] if self.full else cut
        whole = np.concatenate([self.buffer.episodes().first_id, cut])

        def read(ids: Array) -> Array:
            first, before, after = self.buffer.locate(ids)
            return np.where(np.isin(first, whole), before + 1 + after, 0)

        return self._array(read)

    @derived
    def _current_ep_start(self) -> Array:
        row = self.pos - 1
        has_ended = (self.dones[row] != 0) | (self.ep_length[row] != 0) | (self.size() == 0)
        return read_only(np.where(has_ended, self.pos, self.ep_start[row]))

    def __getstate__(self) -> dict[str, Any]:
        rule = {"her_ratio": self.her_ratio, "_strategy": self._hindsight.strategy}
        return super().__getstate__() | rule | {"env": None, "_hindsight": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        ratio, strategy = vars(self).pop("her_ratio"), vars(self).pop("_strategy")
        self._hindsight = relive.Hindsight(self._reward, strategy=strategy, ratio=ratio)
