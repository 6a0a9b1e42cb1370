"""Which calls wait for the device, and how much of its memory a large copy takes."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import relive
from relive.lockstep.torch import LockstepBuffer
from support.devices import keep_the_stream_busy, never_waiting, on_host
from support.helpers import assert_same, filled
from support.lockstep_turns import ENVS, SCHEMA, SETUPS, every_call_in_torch, step_at, twins


@SETUPS
def test_no_lockstep_call_waits(options):
    (buffer, _), times = twins(options), torch.arange(1, 12, device="cuda").unbind()
    with never_waiting():
        for time in times:
            every_call_in_torch(buffer, time)
    assert buffer.stats().added == 33


def test_tensors_from_the_host_go_to_a_lockstep_buffer_without_a_wait_and_may_then_change():
    buffer = LockstepBuffer(9, ENVS, SCHEMA, sampler=relive.Prioritized(), device="cuda")
    step, options = step_at(torch.tensor(1), torch.arange(ENVS))
    keep_the_stream_busy()
    with never_waiting():
        buffer.add_batch(*step, **options)
        batch = buffer.sample(99, gamma=torch.tensor(0.5), beta=torch.tensor(0.5))
        buffer.update_priorities(torch.arange(2), torch.ones(2))
    step[0]["x"].zero_()
    assert batch.obs["x"].unique(dim=0).tolist() == [[1, 2]]


@pytest.mark.parametrize("place", [None, "cpu", "cuda"])
def test_a_draw_goes_to_the_device_without_a_wait(place):
    buffer, twin = (filled(9, seed=0, device=device) for device in (place, None))
    with never_waiting():
        batch = buffer.sample(4, n_step=2, gamma=0.5).to_torch("cuda")
    assert_same(on_host(batch), twin.sample(4, n_step=2, gamma=0.5))


class DeviceMemory(TorchDispatchMode):
    """The most bytes that tensors have held on the device at once, and the largest upload."""

    def __init__(self):
        super().__init__()
        self.peak, self.largest_upload, self._sizes = 0, 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        tensors = [one for one in tree_leaves((arguments, result)) if isinstance(one, torch.Tensor)]
        for tensor in tensors:
            if tensor.is_cuda:
                storage = getattr(tensor, "held", tensor).untyped_storage()
                self._sizes[storage] = storage.nbytes()
            elif any(one.is_cuda for one in tensors):
                self.largest_upload = max(self.largest_upload, tensor.nbytes)
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


STEPS, WIDTH = 3000, 40_000  # 240 MB of obs and next_obs


def extended(buffer):
    obs, zeros = (np.arange(STEPS + 1) % 251).astype(np.uint8), np.zeros(STEPS, np.float32)
    obs = obs[:, None].repeat(WIDTH, 1)
    next_obs = obs[1:].copy()
    next_obs[999::1000, -1] += 1  # two breaks, in later runs
    buffer.extend(obs[:-1], zeros, zeros, next_obs, zeros, zeros)
    return buffer


@pytest.mark.parametrize(
    ("fill", "copies"),
    [
        (lambda source: LockstepBuffer.from_buffer(source, 1, device="cuda"), 2),
        (lambda source: LockstepBuffer.from_buffer(source, 1, max_episodes=4, device="cuda"), 1),
        (lambda source: extended(relive.Buffer(STEPS, device="cuda")), 2),
    ],
)
def test_filling_a_buffer_takes_little_more_than_the_buffer(fill, copies):
    source = extended(relive.Buffer(STEPS))
    with DeviceMemory() as memory:
        buffer = fill(source)
    assert 0 <= memory.peak - copies * STEPS * WIDTH < 40e6
    assert 0 < memory.largest_upload <= 16 << 20
    ids = np.arange(5, STEPS, 71)
    rows = (one.get(ids, n_step=99, gamma=0.5) for one in (buffer, source))
    assert_same(on_host(next(rows)), next(rows))
    assert buffer.stats().breaks == 2


def test_a_large_batch_goes_to_the_device_in_runs():
    batch = extended(relive.Buffer(STEPS)).sample(1000)
    with DeviceMemory() as memory, never_waiting():
        tensors = batch.to_torch("cuda")
    assert (memory.peak < 81e6, memory.largest_upload) == (True, 16 << 20)
    assert_same(on_host(tensors), batch)
