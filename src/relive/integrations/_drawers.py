"""The lock and the random generators that make AgileRL's and DI-engine's adapters safe to fork."""

import threading
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from relive._util.system import on_fork

# All buffers share one lock, so that a fork can wait for every thread, and no pickle holds a lock.
LOCK = threading.RLock()


def next_seed() -> int:
    """A new seed from torch's generator, so that `torch.manual_seed` settles it."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


class Drawer:
    """Gives an adapter a random generator of its own, which a child process reseeds.

    NumPy's global generator won't do: some of DI-engine's envs reseed it at every reset.
    """

    def _seed_generator(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(next_seed() if seed is None else int(seed))
        _drawers.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_child": _count_a_child()} if get_spawning_popen() else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if child := vars(self).pop("_child", 0):
            self._reseed_in_child(child)
        _drawers.add(self)

    def _reseed_in_child(self, child: int) -> None:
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
        drawer._reseed_in_child(_children)


on_fork(before=_before_a_fork, after_in_parent=LOCK.release, after_in_child=_in_the_child)
