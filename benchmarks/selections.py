"""Selections, rules, retired steps, epochs, columns and queues."""

import multiprocessing
import time
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import relive
from benchmarks.timing import at_least, at_most, race, show

STEPS, OBS, ACTION, BATCH = 1_000_000, 17, 6, 256
QUEUED = 400 * BATCH
rng = np.random.default_rng(0)


def filled(obs_size: int = OBS, action_size: int = ACTION) -> relive.Buffer:
    obs = rng.random((STEPS + 1, obs_size), np.float32)
    action, reward = rng.random((STEPS, action_size), np.float32), rng.random(STEPS, np.float32)
    buffer, ends = relive.Buffer(STEPS, seed=0), np.arange(STEPS) % 1000 == 999
    buffer.extend(obs[:-1], action, reward, obs[1:], ends, np.zeros(STEPS, bool))
    return buffer


def draws(buffer: relive.Buffer) -> None:
    half = buffer.select(np.flatnonzero(rng.random(STEPS) < 0.5), seed=0)
    sparse = filled()
    sparse.retire(rng.permutation(STEPS)[100:])
    batches = len(buffer.epoch(BATCH, seed=0))
    times = race(
        {
            "a plain draw": partial(buffer.sample, BATCH),
            "a fixed selection": partial(half.sample, BATCH),
            "99.99% retired": partial(sparse.sample, BATCH),
            "an epoch": lambda: all(buffer.epoch(BATCH, seed=0)),
        }
    )
    times["an epoch"] /= batches
    show("a batch of 256, with the epoch's shuffle spread over its batches", times)
    for name, target in {"a fixed selection": 1.5, "an epoch": 1.5, "99.99% retired": 3}.items():
        at_most(f"time of {name}", times[name] / times["a plain draw"], target)

    choices = cycle(rng.integers(STEPS, size=(4096, BATCH)))
    by_rule = buffer.draw_by(lambda count, rng: next(choices))
    times = race(
        {"get": lambda: buffer.get(next(choices)), "draw_by": partial(by_rule.sample, BATCH)}
    )
    show("256 ids that are chosen beforehand", times)
    at_most("time of draw_by", times["draw_by"] / times["get"], 1.5)


def column(buffer: relive.Buffer) -> None:
    rows = np.ones((STEPS, buffer.nbytes // STEPS // 4), np.float32)
    times = race({"NumPy": rows[:, 6].copy, "relive": partial(buffer.column, "reward")})
    show("one float of every step", {name: t / 1000 for name, t in times.items()}, "ms")
    at_most("time against a strided copy", times["relive"] / times["NumPy"], 3)


def epochs_to_torch() -> None:
    buffer = filled(4, 1)
    tensors = [torch.from_numpy(buffer.column(name)) for name in relive.schema.STEP_KEYS]
    loader = DataLoader(TensorDataset(*tensors), BATCH, shuffle=True)

    def by_hand() -> None:
        for rows in torch.randperm(STEPS).split(BATCH):
            [tensor.index_select(0, rows) for tensor in tensors]

    ours = {"relive": lambda: all(buffer.epoch(BATCH, seed=0, device="cpu"))}
    times = race(ours | {"randperm and index_select": by_hand}, rounds=7)
    start = time.perf_counter()
    all(loader)  # it takes too long for turns
    times["DataLoader"] = (time.perf_counter() - start) * 1e6
    show("an epoch of 4 + 1 floats, to torch", {name: t / 1000 for name, t in times.items()}, "ms")
    at_least("speed", times["randperm and index_select"] / times["relive"], 1.5)


def produce(queue: Any) -> None:
    obs = np.zeros(4, np.float32)
    put = queue.add if isinstance(queue, relive.Buffer) else lambda *step: queue.put(step)
    for _ in range(QUEUED):
        put(obs, 0, 1.0, obs, False, False)


def through_a_queue(is_ours: bool) -> None:
    context = multiprocessing.get_context("fork")
    queue: Any = context.Queue(16 * BATCH)
    if is_ours:
        schema = relive.Schema.from_example(np.zeros(4, np.float32), 0)
        options = {"sampler": relive.Oldest(), "max_uses": 1, "when_full": "wait"}
        queue = relive.Buffer(16 * BATCH, schema=schema, shared=True, **options)
    producer = context.Process(target=produce, args=[queue])
    producer.start()
    for _ in range(QUEUED // BATCH):
        if is_ours:
            queue.sample(BATCH)
        else:
            [np.array(values) for values in zip(*(queue.get() for _ in range(BATCH)), strict=True)]
    producer.join()


def queues() -> None:
    kinds = {"relive": True, "multiprocessing.Queue": False}
    times = race({name: partial(through_a_queue, ours) for name, ours in kinds.items()}, rounds=3)
    show("a step from one process to another", {name: t / QUEUED for name, t in times.items()})
    at_least("speed", times["multiprocessing.Queue"] / times["relive"], 5)


if __name__ == "__main__":
    vectors = filled()
    draws(vectors)
    column(vectors)
    epochs_to_torch()
    if relive._kernel.CAN_SHARE:
        queues()
