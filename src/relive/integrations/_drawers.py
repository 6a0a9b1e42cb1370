"""What keeps the adapters of AgileRL and DI-engine right under threads and forks."""

import threading
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from relive._util.system import on_fork

# One lock for all buffers: a fork can then wait for it, and no pickle has to leave it out.
LOCK = threading.RLock()


def next_seed() -> int:
    """Follows from `torch.manual_seed`, and differs from one call to the next."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


class Drawer:
    """Has a generator of its own, which a copy in a child process doesn't share.

    It isn't NumPy's global one, which some of DI-engine's envs reseed at every reset.
    """

    def _seed_generator(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(next_seed() if seed is None else int(seed))
        _drawers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_child": _count_a_child()} if get_spawning_popen() else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if child := vars(self).pop("_child", 0):
            self._part_from_the_parent(child)
        _drawers.add(self)

    def _part_from_the_parent(self, child: int) -> None:
        self._rng = np.random.default_rng([int(self._rng.integers(2**63)), child])


_drawers: WeakSet[Drawer] = WeakSet()
_children = 0


def _count_a_child() -> int:
    global _children
    _children += 1
    return _children


def _before_a_fork() -> None:
    LOCK.acquire()
    _count_a_child()


def _in_the_child() -> None:
    LOCK.release()
    for drawer in _drawers:
        drawer._part_from_the_parent(_children)


on_fork(before=_before_a_fork, after_in_parent=LOCK.release, after_in_child=_in_the_child)
