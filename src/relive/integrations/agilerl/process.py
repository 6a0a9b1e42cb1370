"""What keeps the adapters right under threads and forks, and their draws apart."""

import os
import threading
from typing import Protocol
from weakref import WeakSet

import numpy as np
import torch


class Drawer(Protocol):
    _rng: np.random.Generator


# One lock for all buffers: a fork can then wait for it, and no pickle has to leave it out.
LOCK = threading.RLock()

# Those with a generator of their own, which a copy in a child process must not share.
DRAWERS: WeakSet[Drawer] = WeakSet()

_children = 0


def next_seed() -> int:
    """Follows from `torch.manual_seed`, and differs from one call to the next."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def count_a_child() -> int:
    global _children
    _children += 1
    return _children


def part_from_the_parent(drawer: Drawer, child: int) -> None:
    drawer._rng = np.random.default_rng([int(drawer._rng.integers(2**63)), child])


def _before_a_fork() -> None:
    LOCK.acquire()
    count_a_child()


def _in_the_child() -> None:
    LOCK.release()
    for drawer in DRAWERS:
        part_from_the_parent(drawer, _children)


os.register_at_fork(
    before=_before_a_fork, after_in_parent=LOCK.release, after_in_child=_in_the_child
)
