"""Each library behind the same few verbs, set up as its documentation advises.

`prepare` turns a step into the form that the library takes from an environment, outside the clock.
What a user would have to build on every step, such as a TensorDict, is built on the clock. Every
buffer is filled before it is timed.
"""

import logging
from collections.abc import Callable
from itertools import count, cycle
from typing import Any

import cpprb
import flashbax
import jax
import numpy as np
import rlox
import tianshou.data
import torch
import torchrl.data
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from tensordict import TensorDict

import relive
from benchmarks.data import Shape, Steps, make_steps
from benchmarks.timing import Work

logging.getLogger("torchrl").setLevel(logging.WARNING)

BATCH = 256
ALPHA, BETA = 0.6, 0.4


def next_errors(dtype: Any = np.float32) -> Callable[[], Any]:
    return cycle(np.random.default_rng(0).exponential(size=(61, BATCH)).astype(dtype)).__next__


def step_source(
    shape: Shape, envs: int | None, prepare: Callable[[Steps], Any]
) -> Callable[[], Any]:
    steps = make_steps(200, envs, shape=shape)
    return cycle([prepare(steps.at(t)) for t in range(200)]).__next__


class Contender:
    def __init__(self, data: Steps, envs: int | None) -> None:
        self.size, self.shape, self.envs = len(data.obs), data.shape, envs

    def steps(self, prepare: Callable[[Steps], Any]) -> Callable[[], Any]:
        return step_source(self.shape, self.envs, prepare)


class Relive(Contender):
    def __init__(
        self, data: Steps, envs: int | None = None, prioritized: bool = False, **options: Any
    ) -> None:
        super().__init__(data, envs)
        sampler = relive.Prioritized(ALPHA, BETA) if prioritized else relive.Uniform()
        self.buffer = relive.Buffer(self.size, sampler=sampler, seed=0, **options)
        self.buffer.extend(*data)

    def adding(self) -> Work:
        step = self.steps(tuple)
        add = self.buffer.add_batch if self.envs else self.buffer.add
        return lambda: add(*step())

    def sampling(self, rows: int = BATCH, n_step: int = 1) -> Work:
        return lambda: self.buffer.sample(rows, n_step=n_step, gamma=0.99)

    def prioritizing(self) -> Work:
        errors, buffer = next_errors(), self.buffer
        return lambda: buffer.update_priorities(buffer.sample(BATCH, gamma=0.99).id, errors())


class NumpyRing(Contender):
    """The buffer that people write for themselves. It checks nothing, and reads by `take`."""

    def __init__(self, data: Steps, envs: int | None = None) -> None:
        super().__init__(data, envs)
        self.columns = [column.copy() for column in data[:5]]
        self.ends = data.terminated | data.truncated
        self.head, self.rng = 0, np.random.default_rng(0)

    def adding(self) -> Work:
        step, rows = self.steps(lambda s: s[:5]), self.envs or 1
        obs, action, reward, next_obs, done = self.columns

        def add() -> None:
            at = slice(self.head, self.head + rows) if self.envs else self.head
            obs[at], action[at], reward[at], next_obs[at], done[at] = step()
            self.head = (self.head + rows) % self.size

        return add

    def sampling(self, rows: int = BATCH) -> Work:
        def sample() -> list[Any]:
            drawn = self.rng.integers(self.size, size=rows)
            return [column.take(drawn, axis=0) for column in self.columns]

        return sample

    def sampling_windows(self, n_step: int, gamma: float = 0.99) -> Work:
        """Stops a window at a flag. It serves one env, and doesn't stop a window at the head."""
        obs, action, reward, next_obs, terminated = self.columns
        offsets = np.arange(n_step)[:, None]
        powers = (gamma ** np.arange(n_step + 1)).astype(np.float32)

        def sample() -> list[Any]:
            first = self.rng.integers(self.size - n_step, size=BATCH)
            window = first + offsets
            inside = np.ones(window.shape, bool)
            np.logical_and.accumulate(~self.ends.take(window[:-1]), out=inside[1:])
            steps = inside.sum(0)
            last = first + (steps - 1)
            returns = powers[:-1] @ (reward.take(window) * inside)
            discount = powers.take(steps) * ~terminated.take(last)
            begins = obs.take(first, axis=0), action.take(first, axis=0)
            return [*begins, returns, next_obs.take(last, axis=0), discount]

        return sample

    def sampling_sequences(self, count: int, length: int) -> Work:
        """Draws from a list of the starts that cross no end, which it doesn't keep up to date."""
        crosses = np.lib.stride_tricks.sliding_window_view(self.ends[:-1], length - 1).any(1)
        starts = np.flatnonzero(~crosses)
        views = [
            np.moveaxis(np.lib.stride_tricks.sliding_window_view(column, length, axis=0), -1, 1)
            for column in self.columns
        ]

        def sample() -> list[Any]:
            drawn = starts.take(self.rng.integers(len(starts), size=count))
            return [view[drawn] for view in views]

        return sample


class Rlox(Contender):
    """A ring in Rust, of flat float32 only. It takes a seed for each draw."""

    def __init__(self, data: Steps, envs: int | None = None, prioritized: bool = False) -> None:
        super().__init__(data, envs)
        size, self.next_seed = self.size, count().__next__
        if prioritized:
            self.buffer = rlox.PrioritizedReplayBuffer(size, *self.shape, ALPHA, BETA)
            for t in range(size):  # it has no bulk add
                self.buffer.push(*self.prepare_one(data.at(t)))
        else:
            self.buffer = rlox.ReplayBuffer(size, *self.shape)
            self.buffer.push_batch(*self.prepare_many(data))

    @staticmethod
    def prepare_one(step: Steps) -> tuple[Any, ...]:
        flags = bool(step.terminated), bool(step.truncated)
        return step.obs, step.action, float(step.reward), *flags, step.next_obs

    @staticmethod
    def prepare_many(steps: Steps) -> tuple[Any, ...]:
        vectors = steps.obs.ravel(), steps.next_obs.ravel(), steps.action.ravel()
        flags = steps.terminated.view(np.uint8), steps.truncated.view(np.uint8)
        return *vectors, steps.reward, *flags

    def adding(self) -> Work:
        step = self.steps(self.prepare_many if self.envs else self.prepare_one)
        add = self.buffer.push_batch if self.envs else self.buffer.push
        return lambda: add(*step())

    def sampling(self, rows: int = BATCH) -> Work:
        return lambda: self.buffer.sample(rows, self.next_seed())

    def prioritizing(self) -> Work:
        errors, buffer, seed = next_errors(np.float64), self.buffer, self.next_seed
        return lambda: buffer.update_priorities(buffer.sample(BATCH, seed())["indices"], errors())


class Cpprb(Contender):
    def __init__(self, data: Steps, envs: int | None = None, prioritized: bool = False) -> None:
        super().__init__(data, envs)
        size, (obs, action) = self.size, self.shape
        fields = {"obs": {"shape": obs}, "act": {"shape": action}, "next_obs": {"shape": obs}}
        fields |= {"rew": {}, "done": {}}
        self.buffer = (
            cpprb.PrioritizedReplayBuffer(size, fields, alpha=ALPHA)
            if prioritized
            else cpprb.ReplayBuffer(size, fields)
        )
        self.buffer.add(**self.prepare(data))

    @staticmethod
    def prepare(step: Steps) -> dict[str, Any]:
        return dict(zip(("obs", "act", "rew", "next_obs", "done"), step[:5], strict=True))

    def adding(self) -> Work:
        step = self.steps(self.prepare)
        return lambda: self.buffer.add(**step())

    def sampling(self, rows: int = BATCH) -> Work:
        return lambda: self.buffer.sample(rows)

    def prioritizing(self) -> Work:
        errors, buffer = next_errors(), self.buffer
        return lambda: buffer.update_priorities(buffer.sample(BATCH, BETA)["indexes"], errors())


class Sb3(Contender):
    def __init__(self, data: Steps, envs: int | None = None, n_step: int = 1) -> None:
        super().__init__(data, envs or 1)
        boxes = [spaces.Box(0, 1, (width,), np.float32) for width in self.shape]
        options: dict[str, Any] = {"device": "cpu", "n_envs": self.envs}
        self.buffer = (
            NStepReplayBuffer(len(data.obs), *boxes, n_steps=n_step, **options)
            if n_step > 1
            else ReplayBuffer(len(data.obs), *boxes, **options)
        )
        # It has no bulk add.
        names = "observations", "actions", "rewards", "next_observations", "dones", "timeouts"
        for name, column in zip(names, (*data[:4], data.truncated, data.truncated), strict=True):
            target = getattr(self.buffer, name)
            target[:] = column.reshape(target.shape)
        self.buffer.full = True

    def adding(self) -> Work:
        infos: list[dict[str, Any]] = [{}] * self.envs
        step = self.steps(lambda s: (s.obs, s.next_obs, s.action, s.reward, s.terminated, infos))
        return lambda: self.buffer.add(*step())

    def sampling(self, rows: int = BATCH) -> Work:
        return lambda: self.buffer.sample(rows)


class Tianshou(Contender):
    def __init__(self, data: Steps, envs: int | None = None, prioritized: bool = False) -> None:
        super().__init__(data, envs)
        size = self.size
        if envs:
            self.buffer = tianshou.data.VectorReplayBuffer(size, envs)
            return
        self.buffer = tianshou.data.ReplayBuffer.from_data(
            *data[:3], data.terminated, data.truncated, data.truncated, data.next_obs
        )
        if prioritized:
            source, self.buffer = (
                self.buffer,
                tianshou.data.PrioritizedReplayBuffer(size, ALPHA, BETA),
            )
            self.buffer.update(source)

    def adding(self) -> Work:
        names = "obs", "act", "rew", "obs_next", "terminated", "truncated"
        step = self.steps(lambda s: dict(zip(names, s, strict=True)))
        return lambda: self.buffer.add(tianshou.data.Batch(**step()))

    def sampling(self, rows: int = BATCH) -> Work:
        return lambda: self.buffer.sample(rows)

    def prioritizing(self) -> Work:
        errors, buffer = next_errors(), self.buffer
        return lambda: buffer.update_weight(buffer.sample(BATCH)[1], errors())


class TorchRl(Contender):
    def __init__(self, data: Steps, envs: int | None = None, prioritized: bool = False) -> None:
        super().__init__(data, envs)
        size = self.size
        sampler = torchrl.data.PrioritizedSampler(size, ALPHA, BETA) if prioritized else None
        self.buffer = torchrl.data.ReplayBuffer(
            storage=torchrl.data.LazyTensorStorage(size), sampler=sampler
        )
        self.buffer.extend(TensorDict(self.prepare(data), [size]))

    @staticmethod
    def prepare(step: Steps) -> dict[str, torch.Tensor]:
        return {name: torch.as_tensor(value) for name, value in step._asdict().items()}

    def adding(self) -> Work:
        step = self.steps(self.prepare)
        if self.envs:
            return lambda: self.buffer.extend(TensorDict(step(), [self.envs]))
        return lambda: self.buffer.add(TensorDict(step(), []))

    def sampling(self, rows: int = BATCH) -> Work:
        return lambda: self.buffer.sample(rows)

    def prioritizing(self) -> Work:
        errors, buffer = next_errors(), self.buffer

        def work() -> None:
            buffer.update_priority(buffer.sample(BATCH, return_info=True)[1]["index"], errors())

        return work


class Flashbax(Contender):
    """Every call is jitted, donates the state that it replaces, and is waited for."""

    def __init__(self, data: Steps, envs: int | None = None, prioritized: bool = False) -> None:
        super().__init__(data, envs)
        size = self.size

        def make(rows: int = BATCH, **options: Any) -> Any:
            if prioritized:
                return flashbax.make_prioritised_flat_buffer(
                    size, 64, rows, priority_exponent=ALPHA, **options
                )
            return flashbax.make_flat_buffer(size, 64, rows, add_batch_size=envs, **options)

        self.make, self.buffer, bulk = make, make(), make(add_sequences=True)
        self.state = self.buffer.init(self.prepare(data.at(0)))
        rows = (envs, -1) if envs else (-1,)
        columns = jax.tree.map(lambda x: x.reshape(*rows, *x.shape[1:]), self.prepare(data))
        self.state = bulk.add(self.state, columns)
        self.key = jax.random.key(0)

    @staticmethod
    def prepare(step: Steps) -> dict[str, Any]:
        # It reads the next observation from the following row.
        fields = {"obs": step.obs, "action": step.action, "reward": step.reward}
        return jax.device_put(fields | {"done": step.terminated})

    def adding(self) -> Work:
        step, add = self.steps(self.prepare), jax.jit(self.buffer.add, donate_argnums=0)

        def work() -> None:
            self.state = add(self.state, step())
            self.state.current_index.block_until_ready()

        return work

    def sampling(self, rows: int = BATCH) -> Work:
        buffer = self.make(rows)

        @jax.jit
        def sample(state: Any, key: Any) -> Any:
            key, used = jax.random.split(key)
            return buffer.sample(state, used), key

        def work() -> Any:
            batch, self.key = sample(self.state, self.key)
            self.key.block_until_ready()
            return batch

        return work

    def prioritizing(self) -> Work:
        errors, sample = next_errors(), self.sampling()
        update = jax.jit(self.buffer.set_priorities, donate_argnums=0)

        def work() -> None:
            self.state = update(self.state, sample().indices, errors())
            self.state.current_index.block_until_ready()

        return work


PEERS: dict[str, Any] = {
    "NumPy ring": NumpyRing,
    "rlox": Rlox,
    "cpprb": Cpprb,
    "SB3": Sb3,
    "Tianshou": Tianshou,
    "TorchRL": TorchRl,
    "Flashbax": Flashbax,
}


# TorchRL's prioritized sampler loads only with the torch that it was built for.
PRIORITIZED = ["rlox", "cpprb", "Tianshou", "Flashbax"]
PRIORITIZED += ["TorchRL"] if torch.__version__.startswith("2.14.1") else []
