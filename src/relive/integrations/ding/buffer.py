"""DI-engine's episode buffer."""

import copy
import os
import pickle
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import hickle  # type: ignore[import-not-found]
import numpy as np
import torch
from ding.utils import BUFFER_REGISTRY
from ding.worker import replay_buffer as stock

import relive
from relive._util import arguments
from relive._util.atomic import replace_file
from relive._util.casting import Array
from relive.integrations import _migrations
from relive.integrations._adoption import adopt_everywhere
from relive.integrations._drawers import LOCK, Drawer
from relive.integrations.ding.collated import can_collate, collate
from relive.integrations.ding.columns import (
    Episode,
    Form,
    add_columns,
    columns_of,
    copy_of,
    stack,
    unstack,
)
from relive.integrations.ding.hindsight import HerRewardModel, relabel_columns

# An episode's values that fit no column: the keys whose columns hold only zeros for the episode,
# and a dict of Python objects for each step.
Loose: TypeAlias = tuple[frozenset[str], Episode] | None

_CONTENTS = "_buffer", "_bounds", "_loose", "_form", "_rng", "push_count"
_HDF5 = b"\x89HDF"


class EpisodeReplayBuffer(Drawer, stock.IBuffer):  # type: ignore[misc]
    """Keeps the newest `cfg.replay_buffer_size` episodes, and draws them uniformly.

    An episode is a list of dicts, whose values come back as copies of the same type and dtype.
    Tensors, arrays, numbers and dicts of those are stored as arrays, and keep one shape for each
    key. Anything else is kept as Python objects. It is safe under threads, and writes no logs.
    """

    config: ClassVar[dict[str, Any]] = {
        "type": "relive_episode",
        "replay_buffer_size": 10_000,
        "deepcopy": False,
        "enable_track_used_data": False,
        "periodic_thruput_seconds": 60,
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
        if (size := cfg["replay_buffer_size"]) < 1:
            raise ValueError(f"replay_buffer_size must be positive, got {size}")
        self._seed_generator(cfg.get("seed"))
        self.replay_buffer_size = int(size)
        self.clear()
        adopt_everywhere(self)

    def clear(self) -> None:
        with LOCK:
            self._buffer = _new_ring(1024)
            self._bounds = [0]  # each episode's first id, and then the next id
            self._loose: list[Loose] = []
            self._form: Any = None
            self.push_count = 0

    def push(self, data: list[Episode], cur_collector_envstep: int = 0) -> None:
        data = list(data)
        if not all(isinstance(episode, list) and episode for episode in data):
            raise ValueError("push takes a list of episodes, each a list of at least one step")
        if not data:
            return
        steps, ends = list(chain.from_iterable(data)), list(accumulate(map(len, data)))
        for kind in set(map(type, steps)):
            if not issubclass(kind, dict):
                raise relive.SchemaError(f"step: expected a dict, got {kind.__name__}")
        is_last = np.zeros(len(steps), bool)
        for end in ends:
            is_last[end - 1] = True
        with LOCK:
            form = self._form or Form.of(steps[0])
            columns, unfit = stack(steps, form.kinds, form.blank)
            loose: list[Loose] = [None] * len(data)
            if unfit or max(map(len, steps)) > len(form.kinds):
                stacked = form.kinds.keys() - unfit
                loose = [_loose_part(episode, stacked, unfit) for episode in data]
            self._make_room(len(steps))
            add_columns(self._buffer, columns, is_last, form.is_paired)
            self._form = form
            self._bounds += [self._bounds[-1] + end for end in ends]
            self._loose += loose
            self.push_count += len(data)
            self._evict()

    def sample(
        self,
        size: int,
        cur_learner_iter: int = 0,
        sample_range: slice | None = None,
        replace: bool = False,
    ) -> list[Episode] | None:
        """Draws episodes, or None if there are too few. `sample_range` counts from the oldest."""
        with LOCK:
            chosen = self._choose(size, sample_range, replace)
            return None if chosen is None else self._episodes(chosen)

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

        They come already collated, as a tree of tensors, which saves building and then stacking a
        tensor for each value. Where they hold Python objects, they come as a list.

        Args:
            size: The number of episodes. The first four arguments are as in `sample`.
            her_model: If given, the steps are those of its `estimate` for each episode.
        """
        with LOCK:
            chosen, form = self._choose(size, sample_range, replace), self._form
            if not chosen:
                return chosen
            if self._fits_columns(chosen, her_model):
                first, lengths = self._extents(chosen)
                if her_model is None:
                    return collate(
                        form.kinds, columns_of(self._buffer.get(_step_ids(first, lengths)))
                    )
                episodes, steps, goals = her_model._choose_steps(lengths)
                columns = columns_of(self._buffer.get(first[episodes] + steps))
                goal_obs = self._buffer.get(first[episodes] + goals, fields=["next_obs"]).next_obs
                kinds = form.kinds | {"reward": torch.float32}
                return collate(kinds, relabel_columns(columns, goal_obs))
            drawn = self._episodes(chosen)
        if her_model is not None:
            drawn = [steps for episode in drawn for steps in her_model.estimate(episode)]
        return list(chain.from_iterable(drawn))

    def count(self) -> int:
        with LOCK:
            return len(self._loose)

    @property
    def episode_len(self) -> list[int]:
        with LOCK:
            return [end - start for start, end in pairwise(self._bounds)]

    def state_dict(self) -> dict[str, Any]:
        """A state that the stock buffer can load too: its four entries, and the random state."""
        with LOCK:
            state = {"data": list(self._data), "tail": self._tail, "valid_count": self.count()}
            return state | {"push_count": self.push_count, "random": self._rng.bit_generator.state}

    def load_state_dict(self, _state_dict: dict[str, Any]) -> None:
        """Replaces the episodes. As in DI-engine, a state that has only `data` adds them."""
        if "_bounds" in _state_dict:  # an old form, which `_restore` migrates
            self._restore(copy.deepcopy(_state_dict))
            return
        if "data" not in _state_dict:
            raise ValueError(f"a buffer's state has 'data', and this has {list(_state_dict)}")
        ring, tail = list(_state_dict["data"]), _state_dict.get("tail", 0)
        episodes = [episode for episode in ring[tail:] + ring[:tail] if episode is not None]
        if len(_state_dict) == 1:
            self.push(episodes)
            return
        other = self._empty_twin()
        other.push(episodes)
        other.push_count = _state_dict.get("push_count", len(episodes))
        with LOCK:
            random = _state_dict.get("random", self._rng.bit_generator.state)
            other._rng.bit_generator.state = random
            self._restore(other._contents())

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
                self.push([episode for episode in hickle.load(path) if episode is not None])
                return
            state = pickle.load(file)
        with LOCK:
            if not self.count():
                self._restore(state)
                return
        other = self._empty_twin()
        other.replay_buffer_size = len(state["_bounds"])
        other._restore(state)
        self.push(other._episodes(list(range(other.count()))))

    def update(self, info: Any) -> None:
        """Ignores the priorities that DI-engine hands to every buffer: draws are uniform."""

    def start(self) -> None:
        """There is no background thread to start."""

    def close(self) -> None:
        self.clear()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.ding_buffer(state))
        adopt_everywhere(self)

    # DI-engine's own names for its ring, which has no public way to list the episodes.

    @property
    def _data(self) -> tuple[Episode | None, ...]:
        with LOCK:
            episodes = self._episodes(list(range(self.count())))
            oldest = len(episodes) - self._tail
            room = [None] * (self.replay_buffer_size - len(episodes))
            return (*episodes[oldest:], *episodes[:oldest], *room)

    @property
    def _tail(self) -> int:
        is_full = self.count() >= self.replay_buffer_size
        return self.push_count % self.replay_buffer_size if is_full else self.count()

    @property
    def _valid_count(self) -> int:
        return self.count()

    # Private helpers

    def _contents(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _CONTENTS}

    def _empty_twin(self) -> "EpisodeReplayBuffer":
        return EpisodeReplayBuffer({"replay_buffer_size": self.replay_buffer_size, "seed": 0})

    def _restore(self, state: dict[str, Any]) -> None:
        with LOCK:
            self.__dict__.update(_migrations.ding_buffer(state))
            self._evict()

    def _evict(self) -> None:
        del self._bounds[: -self.replay_buffer_size - 1], self._loose[: -self.replay_buffer_size]
        self._buffer.drop_before(self._bounds[0])

    def _make_room(self, steps: int) -> None:
        """Doubles the ring if `steps` more wouldn't fit, since episodes may have any length."""
        needed = self._bounds[-1] - self._bounds[0] + steps
        if needed <= self._buffer.capacity:
            return
        larger = _new_ring(2 * needed)
        for ids in np.array_split(self._buffer.ids(), len(self._buffer) // 1024 + 1):
            if len(ids):
                batch = self._buffer.get(ids)
                add_columns(larger, columns_of(batch), batch.truncated, self._form.is_paired)
        self._buffer, self._bounds = larger, [bound - self._bounds[0] for bound in self._bounds]

    def _choose(self, size: int, sample_range: slice | None, replace: bool) -> list[int] | None:
        if arguments.integer("size", size, least=0) == 0:
            return []
        among = range(self.count())[sample_range or slice(None)]
        if len(among) < (1 if replace else size):
            return None
        return [among[index] for index in self._rng.choice(len(among), size, replace).tolist()]

    def _fits_columns(self, chosen: list[int], her_model: Any) -> bool:
        form = self._form
        if any(map(self._loose.__getitem__, chosen)) or not can_collate(form.kinds, form.blank):
            return False
        if isinstance(her_model, HerRewardModel):
            return her_model._can_relabel_columns(form)
        return her_model is None

    def _extents(self, chosen: list[int]) -> tuple[Array, Array]:
        """The first id and the length of each episode."""
        bounds = self._bounds
        first = np.array([bounds[index] for index in chosen])
        return first, np.array([bounds[index + 1] for index in chosen]) - first

    def _episodes(self, chosen: list[int]) -> list[Episode]:
        if not chosen:
            return []
        first, lengths = self._extents(chosen)
        ids, ends = _step_ids(first, lengths), lengths.cumsum()
        steps = unstack(self._form.kinds, columns_of(self._buffer.get(ids)), len(ids))
        episodes = [steps[start:end] for start, end in pairwise([0, *ends.tolist()])]
        for index, episode in zip(chosen, episodes, strict=True):
            if loose := self._loose[index]:
                for step, rest in zip(episode, loose[1], strict=True):
                    for key in loose[0] - rest.keys():
                        del step[key]
                    step.update(copy_of(rest))
        return episodes


BUFFER_REGISTRY.register("relive_episode")(EpisodeReplayBuffer)
stock.EpisodeReplayBuffer.register(EpisodeReplayBuffer)  # for isinstance


def _new_ring(capacity: int) -> relive.Buffer:
    """Its flags only mark where episodes were pushed, so they say nothing of a collection loop."""
    return relive.Buffer(capacity, check_continuity=False, check_collection=False)


def _step_ids(first: Array, lengths: Array) -> Array:
    """The ids of all the steps of the episodes with these first ids and lengths."""
    ends = lengths.cumsum()
    ids: Array = np.arange(ends[-1]) + (first + lengths - ends).repeat(lengths)
    return ids


def _loose_part(episode: Episode, stacked: set[str], unfit: frozenset[str]) -> Loose:
    rests = [{k: copy_of(v) for k, v in step.items() if k not in stacked} for step in episode]
    return (unfit, rests) if unfit or any(rests) else None
