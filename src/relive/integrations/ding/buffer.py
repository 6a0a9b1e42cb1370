"""DI-engine's episode buffer."""

import copy
import os
import pickle
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import hickle  # type: ignore[import-not-found]
from ding.utils import BUFFER_REGISTRY
from ding.worker import replay_buffer as stock

from relive._util import arguments
from relive._util.atomic import replace_file
from relive.integrations import _migrations
from relive.integrations._drawers import LOCK, Drawer
from relive.integrations._overrides import find_overrides
from relive.integrations.ding.collated import collate
from relive.integrations.ding.columns import Episode, Form, Packed, copy_of, pack, with_new_steps

_HDF5 = b"\x89HDF"
_DRAWING_HOOKS = "sample", "_sample_with_indices"
_HOOKS = *_DRAWING_HOOKS, "push", "_extend", "_append", "_sample_check", "_get_indices", "clear"


class EpisodeReplayBuffer(Drawer, stock.IBuffer):  # type: ignore[misc]
    """Keeps the newest `cfg.replay_buffer_size` episodes, and draws them uniformly.

    An episode is a list of steps, which come back with the types that they went in with. As in
    DI-engine, their values are the pushed objects themselves, unless `cfg.deepcopy` is set. It is
    safe under threads, and writes no logs.
    """

    config: ClassVar[dict[str, Any]] = {
        "type": "relive_episode",
        "replay_buffer_size": 10_000,
        "deepcopy": False,
        "enable_track_used_data": False,
        "periodic_thruput_seconds": 60,
    }

    # The private names that DI-engine's buffer has too mean the same here, for subclasses to use.
    _lock = LOCK
    _enable_track_used_data = False
    _periodic_thruput_monitor = SimpleNamespace(push_data_count=0, sample_data_count=0)  # unread
    _data: list[Any]  # a ring, with a list of steps, a `Packed` or None in each place
    _tail: int
    _valid_count: int
    _push_count: int

    _unshared: set[int]  # the places of the episodes that no draw has given out
    _form: Form | None  # of the episode that was packed last
    _overrides: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._overrides = find_overrides(cls, _HOOKS, {})

    def __init__(
        self,
        cfg: Any,
        tb_logger: Any = None,
        exp_name: str = "default_experiment",
        instance_name: str = "buffer",
    ) -> None:
        if cfg.get("enable_track_used_data"):
            raise ValueError("enable_track_used_data is for steps kept in files, and these are not")
        if (size := cfg["replay_buffer_size"]) < 1:
            raise ValueError(f"replay_buffer_size must be positive, got {size}")
        self._seed_generator(cfg.get("seed"))
        self._cfg, self._exp_name, self._instance_name = cfg, exp_name, instance_name
        self._replay_buffer_size, self._deepcopy = int(size), bool(cfg.get("deepcopy"))
        self._hold([], 0)

    def clear(self) -> None:
        with LOCK:
            self._hold([], 0)

    def push(self, data: list[Episode], cur_collector_envstep: int = 0) -> None:
        self._extend(list(data), cur_collector_envstep)

    def sample(
        self,
        size: int,
        cur_learner_iter: int = 0,
        sample_range: slice | None = None,
        replace: bool = False,
    ) -> list[Episode] | None:
        """Draws episodes, or None if there are too few. `sample_range` counts from the oldest."""
        with LOCK:
            indices = self._choose(size, sample_range, replace)
            return self._sample_with_indices(indices, cur_learner_iter) if indices else indices

    def sample_collated(
        self,
        size: int,
        cur_learner_iter: int = 0,
        sample_range: slice | None = None,
        replace: bool = False,
        *,
        her_model: Any = None,
    ) -> Any:
        """The steps of the episodes that `sample` would draw, for `learner.train`, or None.

        They come already collated, as a tree of tensors, which saves stacking a tensor for each
        value. Where they hold other objects, they come as a list. The episodes that `sample` has
        never given out are copied into arrays for good, which frees their tensors.

        Args:
            size: The number of episodes. The first four arguments are as in `sample`.
            her_model: If given, the steps are those of its `estimate` for each episode.
        """
        if not self._overrides.isdisjoint(_DRAWING_HOOKS):
            # An override may lack the later parameters, so they are passed only if they are used.
            given = {"sample_range": sample_range, "replace": replace}
            options: Any = {name: value for name, value in given.items() if value}
            return _steps_of(self.sample(size, cur_learner_iter, **options), her_model)
        with LOCK:
            if not (indices := self._choose(size, sample_range, replace)):
                return indices
            while self._unshared:
                slot = self._unshared.pop()
                self._data[slot] = self._packed(self._data[slot]) or self._data[slot]
            episodes = [self._data[index] for index in indices]
            collated = collate(episodes, her_model)
            if collated is not None:
                return collated
            drawn = list(map(self._given_out, episodes))
        return _steps_of(drawn, her_model)

    def count(self) -> int:
        return self._valid_count

    @property
    def replay_buffer_size(self) -> int:
        return self._replay_buffer_size

    @property
    def push_count(self) -> int:
        return self._push_count

    @property
    def episode_len(self) -> list[int]:
        with LOCK:
            return list(map(len, self._oldest_first()))

    def state_dict(self) -> dict[str, Any]:
        """A state that the stock buffer can load too: its four entries, and the random state."""
        with LOCK:
            data = [episode and self._given_out(episode) for episode in self._data]
            state = {"data": data, "tail": self._tail, "valid_count": self._valid_count}
            return state | {"push_count": self._push_count, "random": self._rng.bit_generator.state}

    def load_state_dict(self, _state_dict: dict[str, Any]) -> None:
        """Replaces the episodes. As in DI-engine, a state that has only `data` adds them."""
        if "_bounds" in _state_dict:  # as commit 2353e20 wrote it
            self._resume(_migrations.ding_buffer(copy.deepcopy(_state_dict)))
            return
        if "data" not in _state_dict:
            raise ValueError(f"a buffer's state has 'data', and this has {list(_state_dict)}")
        ring, tail = list(_state_dict["data"]), _state_dict.get("tail", 0)
        episodes = [episode for episode in ring[tail:] + ring[:tail] if episode is not None]
        if len(_state_dict) == 1:
            self._extend(episodes)
            return
        with LOCK:
            taken = self._taken_in(episodes)
            random = _state_dict.get("random", self._rng.bit_generator.state)
            self._rng.bit_generator.state = random
            self._hold(taken, _state_dict.get("push_count", len(episodes)))

    def save_data(self, file_name: str) -> None:
        """Saves the episodes, and makes the folder if need be. A failed save keeps the old file."""
        path = Path(file_name).expanduser().resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with LOCK:
            replace_file(path, lambda file: pickle.dump(self._contents(), file))

    def load_data(self, file_name: str) -> None:
        """Adds the episodes of a file, which the stock buffer may have written.

        An empty buffer that loads one of relive's files also resumes its draws and `push_count`.
        """
        with open(path := os.path.expanduser(file_name), "rb") as file:
            if file.peek(len(_HDF5)).startswith(_HDF5):
                self.push([episode for episode in hickle.load(path) if episode is not None], 0)
                return
            state = _migrations.ding_buffer(pickle.load(file))
        with LOCK:
            if self._valid_count:
                self._store(state["_episodes"])
            else:
                self._resume(state)

    def update(self, info: Any) -> None:
        """Ignores the priorities that DI-engine hands to every buffer: draws are uniform."""

    def start(self) -> None:
        """There is no background thread to start."""

    def close(self) -> None:
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        with LOCK:
            state = super().__getstate__() | self._contents()
        return {name: state[name] for name in state.keys() - {"_data", "_unshared"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(_migrations.ding_buffer(state))
        episodes = state.pop("_episodes")
        super().__setstate__(state)
        self._hold(episodes, self._push_count)

    # DI-engine's hooks. An index is a place in the ring `_data`.

    def _extend(self, ori_data: list[Episode], cur_collector_envstep: int = -1) -> None:
        with LOCK:
            self._store(self._taken_in(ori_data))

    def _append(self, ori_data: Episode, cur_collector_envstep: int = -1) -> None:
        with LOCK:
            self._store(self._taken_in([ori_data]))

    def _sample_check(self, size: int, replace: bool = False) -> bool:
        return self._valid_count >= (1 if replace else size)

    def _get_indices(
        self, size: int, sample_range: slice | None = None, replace: bool = False
    ) -> list[int]:
        among, oldest = self._ages(sample_range), self._tail - self._valid_count
        chosen = self._rng.choice(len(among), size, replace).tolist()
        return [(oldest + among[index]) % self._replay_buffer_size for index in chosen]

    def _sample_with_indices(self, indices: list[int], cur_learner_iter: int = 0) -> list[Episode]:
        data, size = self._data, self._replay_buffer_size
        for index in indices:
            if type(episode := data[index]) is list:
                continue
            if episode is None:
                raise IndexError(f"place {index} holds no episode: there are {self._valid_count}")
            if not self._deepcopy:  # an edit in place must reach what is stored
                data[index] = episode.steps()
        if self._deepcopy:
            return [self._given_out(data[index]) for index in indices]
        self._unshared.difference_update([index % size for index in indices])
        return [with_new_steps(data[index]) for index in indices]

    # Private helpers

    def _taken_in(self, episodes: list[Episode]) -> list[Episode | Packed]:
        """Checks a user's episodes, and returns what to store of each."""
        if not all(isinstance(episode, list) and episode for episode in episodes):
            raise ValueError("push takes a list of episodes, each a list of at least one step")
        steps = list(map(with_new_steps, episodes))
        return [self._packed(one) or copy_of(one) for one in steps] if self._deepcopy else [*steps]

    def _given_out(self, episode: Episode | Packed) -> Episode:
        if not isinstance(episode, list):
            return episode.steps()
        copies: Episode = copy_of(episode) if self._deepcopy else with_new_steps(episode)
        return copies

    def _packed(self, episode: Episode | Packed) -> Packed | None:
        if packed := pack(episode, self._form):
            self._form = packed.form
        return packed

    def _store(self, episodes: Iterable[Episode | Packed]) -> None:
        for episode in episodes:
            self._data[self._tail] = episode
            self._unshared.add(self._tail)
            self._tail = (self._tail + 1) % self._replay_buffer_size
            self._valid_count = min(self._valid_count + 1, self._replay_buffer_size)
            self._push_count += 1

    def _hold(self, episodes: list[Episode | Packed], push_count: int) -> None:
        """Replaces the contents. A full ring is laid out as `push_count` pushes would leave it."""
        size = self._replay_buffer_size
        self._data, self._unshared, self._form = [None] * size, set(), None
        self._tail = push_count % size if len(episodes) >= size else 0
        self._valid_count = self._push_count = 0
        self._store(episodes[-size:])
        self._push_count = push_count

    def _oldest_first(self) -> list[Episode | Packed]:
        ring = self._data[self._tail :] + self._data[: self._tail]
        return [episode for episode in ring if episode is not None]

    def _contents(self) -> dict[str, Any]:
        """What a file holds. Arrays are pickled far quicker than a tensor for each value."""
        episodes = [self._packed(episode) or episode for episode in self._oldest_first()]
        return {"_episodes": episodes, "_push_count": self._push_count, "_rng": self._rng}

    def _resume(self, contents: dict[str, Any]) -> None:
        with LOCK:
            self._rng = contents["_rng"]
            self._hold(contents["_episodes"], contents["_push_count"])

    def _ages(self, sample_range: slice | None) -> range:
        """The episodes that a draw may take, counted from the oldest."""
        return range(self._valid_count)[sample_range or slice(None)]

    def _choose(self, size: int, sample_range: slice | None, replace: bool) -> Any:
        """A list of indices, or None if there are too few episodes."""
        if arguments.integer("size", size, least=0) == 0:
            return []
        is_too_narrow = sample_range and len(self._ages(sample_range)) < (1 if replace else size)
        if is_too_narrow or not self._sample_check(size, replace):
            return None
        return list(self._get_indices(size, sample_range, replace))


BUFFER_REGISTRY.register("relive_episode")(EpisodeReplayBuffer)
stock.EpisodeReplayBuffer.register(EpisodeReplayBuffer)  # for isinstance


def _steps_of(episodes: list[Episode] | None, her_model: Any) -> Any:
    if episodes and her_model is not None:
        episodes = [steps for episode in episodes for steps in her_model.estimate(episode)]
    return episodes and list(chain.from_iterable(episodes))
