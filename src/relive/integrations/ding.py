"""DI-engine's episode buffer and hindsight model, over relive buffers."""

import copy
import pickle
from collections.abc import Callable
from itertools import pairwise
from typing import Any, ClassVar, TypeAlias

import numpy as np

import relive
from relive.errors import needs

with needs("DI-engine", "ding"):
    import torch
    from ding.utils import BUFFER_REGISTRY
    from ding.worker.replay_buffer import IBuffer

__all__ = ["EpisodeReplayBuffer", "HerRewardModel"]

Episode: TypeAlias = list[dict[str, Any]]


def _seed(cfg: Any) -> int:
    # Not NumPy's global generator, which some of DI-engine's envs reseed at every reset.
    return int(cfg.get("seed", torch.initial_seed()))


class EpisodeReplayBuffer(IBuffer):  # type: ignore[misc]
    """Keeps the newest `cfg.replay_buffer_size` episodes, and draws them uniformly.

    An episode is a list of dicts, which all have the same keys and shapes. Values are tensors,
    arrays, numbers or dicts of those, and come back as copies of the same kind. It writes no logs.
    """

    config: ClassVar[dict[str, Any]] = {
        "type": "relive_episode",
        "replay_buffer_size": 10_000,
        "deepcopy": False,
        "enable_track_used_data": False,
    }

    def __init__(
        self,
        cfg: Any,
        tb_logger: Any = None,
        exp_name: str = "default_experiment",
        instance_name: str = "buffer",
    ) -> None:
        if cfg.get("enable_track_used_data"):
            raise ValueError("enable_track_used_data is for steps kept in files, and these are not")
        if cfg["replay_buffer_size"] < 1:
            raise ValueError(
                f"replay_buffer_size must be positive, got {cfg['replay_buffer_size']}"
            )
        self.replay_buffer_size, self.push_count = int(cfg["replay_buffer_size"]), 0
        self._rng = np.random.default_rng(_seed(cfg))
        self.clear()

    def clear(self) -> None:
        self._buffer = relive.Buffer(1024, check_continuity=False)
        self._bounds = [0]  # each episode's first id, and then the next id
        self._kinds: Any = None

    def push(self, data: list[Episode], cur_collector_envstep: int = 0) -> None:
        if not all(isinstance(episode, list) and episode for episode in data):
            raise ValueError("push takes a list of episodes, each a list of at least one step")
        if not data:
            return
        steps = [step for episode in data for step in episode]
        columns, ends = _stack(steps, "step"), np.cumsum([len(episode) for episode in data])
        self._make_room(len(steps))
        self._extend(self._buffer, columns, np.isin(np.arange(1, len(steps) + 1), ends))
        self._kinds = self._kinds or _kinds(steps[0])
        self._bounds += (self._bounds[-1] + ends).tolist()
        del self._bounds[: -self.replay_buffer_size - 1]
        self._buffer.drop_before(self._bounds[0])
        self.push_count += len(data)

    @staticmethod
    def _extend(buffer: relive.Buffer, columns: dict[str, Any], is_last: Any) -> None:
        # Only the observations have a meaning to relive here: it stores large ones once.
        rest = dict(columns)
        both = "obs" in rest and "next_obs" in rest
        obs, next_obs = (rest.pop("obs"), rest.pop("next_obs")) if both else ((), ())
        zeros = np.zeros(len(is_last), np.float32)
        buffer.extend(obs, (), zeros, next_obs, zeros != 0, is_last, rest=rest)

    def _columns(self, ids: Any) -> tuple[dict[str, Any], Any]:
        batch = self._buffer.get(ids)
        observations = {
            key: batch[key] for key in ("obs", "next_obs") if type(batch[key]) is not tuple
        }
        return observations | batch["rest"], batch.truncated

    def _make_room(self, steps: int) -> None:
        """Episodes may have any length, so the ring of steps doubles when they need it to."""
        needed = len(self._buffer) + steps
        if needed <= self._buffer.capacity:
            return
        larger = relive.Buffer(2 * needed, check_continuity=False)
        for ids in np.array_split(self._buffer.ids(), len(self._buffer) // 1024 + 1):
            if len(ids):
                self._extend(larger, *self._columns(ids))
        self._buffer, self._bounds = larger, [bound - self._bounds[0] for bound in self._bounds]

    def sample(
        self,
        size: int,
        cur_learner_iter: int = 0,
        sample_range: slice | None = None,
        replace: bool = False,
    ) -> list[Episode] | None:
        """None if there are too few. `sample_range` slices the episodes, oldest first."""
        if size == 0:
            return []
        among = range(self.count())[sample_range or slice(None)]
        if len(among) < (1 if replace else size):
            return None
        chosen = [among[index] for index in self._rng.choice(len(among), size, replace).tolist()]
        runs = [range(self._bounds[index], self._bounds[index + 1]) for index in chosen]
        steps = _unstack(
            self._kinds, self._columns(np.array([id for run in runs for id in run]))[0]
        )
        return [steps[a:b] for a, b in pairwise([0, *np.cumsum(list(map(len, runs))).tolist()])]

    def count(self) -> int:
        return len(self._bounds) - 1

    @property
    def episode_len(self) -> list[int]:
        return [end - start for start, end in pairwise(self._bounds)]

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({k: v for k, v in vars(self).items() if k != "replay_buffer_size"})

    def load_state_dict(self, _state_dict: dict[str, Any]) -> None:
        if "_bounds" not in _state_dict:
            raise ValueError("this is a stock buffer's state: push the episodes in its 'data'")
        for name, value in copy.deepcopy(_state_dict).items():
            setattr(self, name, value)
        del self._bounds[: -self.replay_buffer_size - 1]
        self._buffer.drop_before(self._bounds[0])

    def save_data(self, file_name: str) -> None:
        with open(file_name, "wb") as file:
            pickle.dump(self.state_dict(), file)

    def load_data(self, file_name: str) -> None:
        with open(file_name, "rb") as file:
            self.load_state_dict(pickle.load(file))

    def update(self, info: Any) -> None:
        """DI-engine's pipelines hand priorities to every buffer. This one draws uniformly."""

    def start(self) -> None:
        """There is no background thread to start."""

    def close(self) -> None:
        self.clear()


BUFFER_REGISTRY.register("relive_episode")(EpisodeReplayBuffer)


def _stack(values: list[Any], name: str) -> Any:
    first = values[0]
    try:
        if isinstance(first, dict):
            if not first or any(value.keys() != first.keys() for value in values):
                raise ValueError("their keys differ, or there are none")
            return {key: _stack([value[key] for value in values], key) for key in first}
        return torch.stack(values) if isinstance(first, torch.Tensor) else np.array(values)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, relive.SchemaError):
            raise
        raise relive.SchemaError(
            f"{name}: expected the same form in every step ({error})"
        ) from error


def _kinds(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _kinds(child) for key, child in value.items()}
    if isinstance(value, torch.Tensor):
        return value.dtype
    return "numpy" if isinstance(value, np.ndarray | np.generic) else "python"


def _unstack(kinds: Any, column: Any) -> Any:
    if isinstance(kinds, dict):
        rows = zip(*(_unstack(kind, column[key]) for key, kind in kinds.items()), strict=True)
        return [dict(zip(kinds, row, strict=True)) for row in rows]
    if isinstance(kinds, torch.dtype):
        return torch.from_numpy(column).to(kinds).unbind()
    return list(column) if kinds == "numpy" else column.tolist()


class HerRewardModel:
    """Relabels an episode's steps with goals chosen by `relive.Hindsight`.

    `cfg` has `her_strategy` (`"final"`, `"future"` or `"episode"`), and may have `her_replay_k`,
    `episode_size` and `sample_per_episode`. As in DI-engine, `done` is left as it was.
    """

    def __init__(self, cfg: Any, cuda: bool = False) -> None:
        if (strategy := cfg["her_strategy"]) not in ("final", "future", "episode"):
            raise ValueError(f"her_strategy must be final, future or episode, got {strategy!r}")
        self.episode_size = cfg.get("episode_size")
        self.sample_per_episode = cfg.get("sample_per_episode")
        self._copies = cfg.get("her_replay_k", 1)
        self._device = "cuda" if cuda and torch.cuda.is_available() else "cpu"
        self._rng = np.random.default_rng(_seed(cfg))
        self._hindsight = relive.Hindsight(
            lambda achieved, *_: achieved, strategy=strategy, ratio=1
        )
        self._skeletons = relive.Buffer(1)
        self._first_ids: dict[int, int] = {}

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
        steps = np.arange(len(episode))
        if self.sample_per_episode is not None:
            steps = self._rng.integers(len(episode), size=self.sample_per_episode)

        def relabel(index: int, goal_index: int) -> dict[str, Any]:
            step, goal = episode[index], split(episode[goal_index]["next_obs"])[2]
            next_state, _, achieved = split(step["next_obs"])
            new = {
                "obs": merge(split(step["obs"])[0], goal),
                "next_obs": merge(next_state, goal),
                "reward": reward(achieved, goal).to(self._device),
            }
            return {key: _copy(value) for key, value in step.items() if key not in new} | new

        goals = self._goal_indices(len(episode), np.tile(steps, self._copies))
        return [
            list(map(relabel, steps.tolist(), row))
            for row in goals.reshape(self._copies, -1).tolist()
        ]

    def _goal_indices(self, length: int, steps: Any) -> Any:
        """Relabels the skeleton of an episode of this length, whose step t achieves the goal t."""
        if length not in self._first_ids:
            if len(self._skeletons) + length > self._skeletons.capacity:
                seed = int(self._rng.integers(2**63))
                self._skeletons, self._first_ids = relive.Buffer(max(length, 2**16), seed=seed), {}
            t = np.arange(length)
            obs, next_obs = (
                {"achieved_goal": t + shift, "desired_goal": 0 * t} for shift in (-1, 0)
            )
            ids = self._skeletons.extend(obs, (), 0 * t, next_obs, t == length - 1, t < 0)
            self._first_ids[length] = ids[0]
        batch = self._skeletons.get(self._first_ids[length] + steps, hindsight=self._hindsight)
        return batch.obs["desired_goal"]


def _split(obs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    state, goal = obs.chunk(2)
    return state, goal, state


def _merge(state: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    return torch.cat((state, goal))


def _matches(achieved: torch.Tensor, goal: torch.Tensor) -> torch.Tensor:
    return torch.full((1,), float(torch.equal(achieved, goal)))


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
