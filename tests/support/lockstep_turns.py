"""A turn that makes every hot call of a lockstep buffer, with no value from the host."""

import pytest
import torch

import relive
from relive.lockstep.torch import LockstepBuffer
from support.devices import DEVICE

ENVS = 4
SCHEMA = relive.Schema.from_example(obs={"x": [0.0, 0.0]}, action=0, cost=0.0)
OFFSETS = {"obs/x": [-1, 0, 2], "action": range(2)}
_SETUPS = {
    "uniform": {},
    "prio": {"sampler": relive.Prioritized(normalize="buffer")},
    "recent-once": {"sampler": relive.Recent(9), "max_episodes": 9},
    "prio-once": {"sampler": relive.Prioritized(), "max_episodes": 3},
}
SETUPS = pytest.mark.parametrize("options", _SETUPS.values(), ids=_SETUPS)


def step_at(time, envs):
    """`time` and `envs` are a scalar and a range, of either library."""
    obs = time + 0.0 * envs[:, None] + envs[None, :2]
    flags = ((time + envs) % 7 == 0) * 1.0, (time + envs) % 5 == 0
    step = {"x": obs}, envs, (time + envs) % 3, {"x": obs + 1}, *flags
    return step, {"where": (time + envs) % 4 > 0, "cost": obs[:, 0]}


def every_call_in_torch(buffer, time):
    envs = torch.arange(ENVS, device=time.device)
    step, options = step_at(time, envs)
    buffer.add_batch(*step, **options)
    buffer.end_episode((time + envs) % 11 == 0)
    beta = time / 30 if isinstance(buffer.sampler, relive.Prioritized) else None
    batch = buffer.sample(8, n_step=3, gamma=0.5, beta=beta, offsets={"obs": [-1, 1]})
    if beta is not None:
        buffer.update_priorities(batch.id, batch.reward)
    sequences = buffer.sample_sequences(3, 2, burn_in=1)
    return batch, sequences, buffer.get(batch.id, offsets=OFFSETS), buffer.size


def twins(options):
    return [LockstepBuffer(25, ENVS, SCHEMA, device=DEVICE, seed=0, **options) for _ in range(2)]


def assert_follows_eager(run, buffer, eager):
    for time in torch.arange(1, 30, device=DEVICE):  # it fills, and wraps thrice
        for got, expected in zip(run(buffer, time), every_call_in_torch(eager, time), strict=True):
            torch.testing.assert_close(got, expected)
    assert buffer.stats() == eager.stats()
