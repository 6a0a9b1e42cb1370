import os
import signal
import time
from contextlib import contextmanager

import numpy as np
import ray

from support.helpers import add_run


def fill_unevenly(buffer):
    """With three shards of 12, one wraps, one has 3 steps and one is empty. Returns the stored."""
    add_run(buffer, range(20), stream=0)
    add_run(buffer, range(100, 103), start=100, stream=1, end="terminated")
    return [*range(8, 20), *range(100, 103)]


def draws(buffer, batches, size, key="reward"):
    return np.concatenate([buffer.sample(size)[key] for _ in range(batches)])


def ask(actor, question):
    """Calls a function on the object inside an actor."""
    return ray.get(actor.__ray_call__.remote(question))


def process_of(buffer, shard):
    return ask(buffer._cluster.shards[shard], lambda _: os.getpid())


def kill(actor):
    os.kill(ask(actor, lambda _: os.getpid()), signal.SIGKILL)


@contextmanager
def stopped(buffer, shard, then=signal.SIGCONT):
    os.kill(process := process_of(buffer, shard), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, then)


@contextmanager
def spying(buffer):
    """Gives the list of the calls that the buffer sends to its shards."""
    cluster, calls = buffer._cluster, []
    send = cluster.send
    cluster.send = lambda *call: (calls.append(call), send(*call))[1]
    try:
        yield calls
    finally:
        del cluster.send


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
