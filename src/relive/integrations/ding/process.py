"""What keeps the adapters right under threads and forks, and their draws apart."""

import os
import threading
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

# One lock for all buffers: a fork can then wait for it, and no pickle has to leave it out.
LOCK = threading.RLock()


class Drawer:
    """Has a generator of its own, which a forked copy doesn't share.

    It isn't NumPy's global one, which some of DI-engine's envs reseed at every reset.
    """

    def __init__(self, cfg: Any) -> None:
        seed = cfg.get("seed")
        if seed is None:  # follows from `torch.manual_seed`, and differs for each drawer
            seed = torch.randint(2**63 - 1, (), device="cpu")
        self._rng = np.random.default_rng(int(seed))
        _drawers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _drawers.add(self)

    def _part_from_the_parent(self, fork: int) -> None:
        self._rng = np.random.default_rng([int(self._rng.integers(2**63)), fork])


_drawers: WeakSet[Drawer] = WeakSet()
_forks = 0


def _before_a_fork() -> None:
    global _forks
    LOCK.acquire()
    _forks += 1


def _in_the_child() -> None:
    LOCK.release()
    for drawer in _drawers:
        drawer._part_from_the_parent(_forks)


os.register_at_fork(
    before=_before_a_fork, after_in_parent=LOCK.release, after_in_child=_in_the_child
)
