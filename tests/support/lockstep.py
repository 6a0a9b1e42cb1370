"""Drives either front of the lockstep buffer through the same calls, with NumPy in and out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import relive
from relive._util.nests import map_leaves
from relive.lockstep import jax as in_jax
from relive.lockstep import torch as in_torch
from support.devices import DEVICE, on_host

SCALARS = relive.Schema.from_example(obs=0.0, action=np.int32(0))


class InTorch:
    kind, options, id_limit = in_torch.LockstepBuffer, {"device": DEVICE, "seed": 0}, 2**63

    def __init__(self, *arguments, **options):
        converts = arguments and isinstance(arguments[0], relive.Buffer)
        make = self.kind.from_buffer if converts else self.kind
        self.buffer = make(*arguments, **self.options | options)

    @staticmethod
    def array(values):
        return torch.tensor(np.asarray(values), device=DEVICE)

    def call(self, method, *arguments, **options):
        arguments, options = map_leaves(
            lambda x: self.array(x) if isinstance(x, np.ndarray) else x, (arguments, options)
        )
        return getattr(self.buffer, method)(*arguments, **options)

    def change(self, method, *arguments, **options):
        self.call(method, *arguments, **options)

    def read(self, method, *arguments, **options):
        return relive.Batch(on_host(self.call(method, *arguments, **options)))


class InJax(InTorch):
    kind, options, id_limit = in_jax.LockstepBuffer, {}, 2**31
    array, draws = staticmethod(jnp.asarray), 0

    def change(self, method, *arguments, **options):
        self.buffer = self.call(method, *arguments, **options)

    def read(self, method, *arguments, **options):
        self.draws += 1
        key = () if method == "get" else (jax.random.key(self.draws),)
        return jax.device_get(self.call(method, *key, *arguments, **options))


both_fronts = pytest.mark.parametrize("front", [InTorch, InJax], ids=["torch", "jax"])


def counting_step(time, envs):
    """For `SCALARS`. Each env's observation is the time, and its action its number."""
    obs, never = np.full(envs, time, np.float32), np.zeros(envs, bool)
    return {
        "obs": obs,
        "action": np.arange(envs, dtype=np.int32),
        "reward": obs + 1,
        "next_obs": obs + 1,
        "terminated": never,
        "truncated": never,
    }


def counted_up(front, capacity, envs, steps, **options):
    ours = front(capacity, envs, SCALARS, **options)
    for time in range(steps):
        ours.change("add_batch", **counting_step(time, envs))
    return ours
