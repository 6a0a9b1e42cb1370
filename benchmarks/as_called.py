"""The calls as users make them: with tensors, float64 and float flags, and ending in `to_torch`."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import relive
from benchmarks.data import SHAPES, Shape, Steps, make_steps
from benchmarks.peers import BATCH, Relive, Sb3, next_errors, step_source
from benchmarks.timing import Work, at_most, lead_over, on_all_cores, on_one_thread, race, show
from benchmarks.torch_ring import TorchRing
from relive.integrations.gymnasium import record

SIZE = 1_000_000
MANY_ENVS, LARGE_BATCH = 2048, 16_384


def as_tensors(step: Steps) -> tuple[Any, ...]:
    return tuple(map(torch.tensor, step))


def as_float64(step: Steps) -> tuple[Any, ...]:
    obs, next_obs = step.obs.astype(np.float64), step.next_obs.astype(np.float64)
    return obs, step.action, 1, next_obs, bool(step.terminated), bool(step.truncated)


def with_float_flags(step: Steps) -> tuple[Any, ...]:
    return *step[:4], step.terminated.astype(np.float32), step.truncated.astype(np.float32)


def calling(
    add: Callable[..., Any], shape: Shape, envs: int | None, prepare: Callable[[Steps], Any]
) -> Work:
    step = step_source(shape, envs, prepare)
    return lambda: add(*step())


def adds(data: Steps) -> None:
    """SB3 gets the NumPy arrays that suit it best."""
    for title, envs, prepare, target in (
        ("add of tensors", None, as_tensors, 2),
        ("add of float64, with an int reward", None, as_float64, 2),
        ("add_batch of 16 envs, float flags", 16, with_float_flags, 5),
    ):
        buffer = Relive(data).buffer
        ours = calling(buffer.add_batch if envs else buffer.add, data.shape, envs, prepare)
        times = race({"relive": ours, "SB3": Sb3(data, envs).adding()})
        show(title, times)
        lead_over(times, ["SB3"], target)


def draws(data: Steps) -> None:
    buffer, ring = Relive(data).buffer, TorchRing(data)
    times = race(
        {
            "relive": lambda: buffer.sample(BATCH, gamma=0.99).to_torch(),
            "torch ring": lambda: ring.sample(BATCH),
        }
    )
    show("sample(256).to_torch()", times)
    lead_over(times, ["torch ring"], 3)

    ours, errors = Relive(data, prioritized=True), next_errors()
    tensors = cycle([torch.tensor(errors()) for _ in range(61)])

    def in_tensors() -> None:
        batch = ours.buffer.sample(BATCH, gamma=0.99).to_torch()
        ours.buffer.update_priorities(batch.id, next(tensors))

    times = race({"in NumPy": ours.prioritizing(), "in tensors": in_tensors})
    show("prioritized sample + update, in tensors", times)
    at_most("time against NumPy's", times["in tensors"] / times["in NumPy"], 1.4)


def many_envs(data: Steps) -> None:
    buffer, ring = relive.Buffer(SIZE, seed=0), TorchRing(data, MANY_ENVS)
    add = calling(buffer.add_batch, data.shape, MANY_ENVS, as_tensors)
    while len(buffer) < SIZE:
        add()
    times = race(
        {"relive": add, "torch ring": calling(ring.add, data.shape, MANY_ENVS, as_tensors)}
    )
    show(f"add_batch of 2,048 envs, tensors, {data.shape}", times)
    lead_over(times, ["torch ring"], 0.7)

    def ours() -> None:
        buffer.sample(LARGE_BATCH, n_step=3, gamma=0.99).to_torch()

    theirs = partial(ring.sample_n_step, LARGE_BATCH, 3, 0.99)
    rings = {"torch ring": theirs, "torch ring, all cores": on_all_cores(theirs)}
    times = race({"relive": ours, "relive, one thread": on_one_thread(ours), **rings})
    show(f"3-step sample of 16,384, to torch, {data.shape}", times)
    lead_over(times, rings, 3)


def stepping(envs: Any) -> Work:
    envs.reset(seed=0)
    actions = cycle(np.random.default_rng(0).integers(2, size=(997, envs.num_envs)))
    return lambda: envs.step(next(actions))


def recording() -> None:
    for count in (8, 256):
        buffer = relive.Buffer(100_000)
        recorded = stepping(record(gym.make_vec("CartPole-v1", count), buffer))
        while len(buffer) < buffer.capacity:
            recorded()
        times = race({"bare": stepping(gym.make_vec("CartPole-v1", count)), "recorded": recorded})
        show(f"a step of {count} CartPoles", times)
        at_most("time against the bare env's", times["recorded"] / times["bare"], 1.25)


if __name__ == "__main__":
    steps = make_steps(SIZE)
    adds(steps)
    draws(steps)
    many_envs(steps)
    many_envs(make_steps(SIZE, shape=SHAPES[1]))
    recording()
