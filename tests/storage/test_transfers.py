"""What crosses to and from an accelerator, counted on the meta device, which holds no data."""

import io

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import relive
from relive._util.transfer import upload
from support.devices import DEVICE
from support.helpers import assert_same, varied_buffer


class Crossings(TorchDispatchMode):
    """Whatever is fetched from the meta device is zeros."""

    def __init__(self):
        super().__init__()
        self.sources, self.waits, self.dtypes = [], 0, set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator is torch.ops.aten._to_copy.default and "device" in options:
            source, to_meta = arguments[0], options["device"].type == "meta"
            if source.is_meta != to_meta:
                self.waits += not (to_meta and options.get("non_blocking"))
                if not to_meta:
                    return torch.zeros(source.shape, dtype=source.dtype)
                self.sources.append(source)
        result = operator(*arguments, **options)  # any other way to the host raises
        if isinstance(result, torch.Tensor) and result.is_meta:
            self.dtypes.add(result.dtype)
        return result


def count(call):
    with Crossings() as crossings:
        call()
    return len(crossings.sources), crossings.waits


OBS, ZEROS = np.ones((4, 3), np.float32), np.zeros(4, np.int64)
STEP = OBS, ZEROS, ZEROS, OBS, ZEROS, ZEROS
ON_META = [torch.from_numpy(values).to("meta") for values in STEP]


def buffer_on(device):
    buffer = relive.Buffer(9, sampler=relive.Prioritized(), device=device)
    assert count(lambda: buffer.add_batch(*ON_META, state=ON_META[0]))[1] <= 2  # one for the schema
    return buffer


@pytest.mark.parametrize("device", [None, "meta"])
def test_a_write_waits_once(device):
    buffer = buffer_on(device)
    ids, errors = ON_META[1], ON_META[0][:, 0]
    mixture = relive.Mixture({"a": (buffer, 1)})
    assert count(lambda: buffer.add_batch(*ON_META, state=ON_META[0], priority=errors))[1] == 1
    assert count(lambda: buffer.update_priorities(ids, errors)) == (0, 1)
    assert count(lambda: buffer.update(ids, state=ON_META[0], reward=errors))[1] == 1
    assert count(lambda: mixture.update_priorities(np.full(4, -1), errors))[1] == 1
    casts = [ON_META[0].double(), ON_META[1].bfloat16(), ON_META[2].double(), *ON_META[3:]]
    assert count(lambda: buffer.add_batch(*casts, state=OBS))[1] == 1


def test_a_draw_makes_one_upload_and_never_waits():
    buffer = buffer_on("meta")
    assert count(lambda: buffer.sample(4, n_step=3, gamma=0.9)) == (1, 0)
    assert count(lambda: buffer.sample_sequences(4, 1, gamma=0.9)) == (1, 0)
    batch = buffer_on(None).sample(4, n_step=3, gamma=0.9)
    assert count(lambda: batch.to_torch("meta")) == (1, 0)
    assert count(lambda: batch.to_tensordict("meta")) == (1, 0)


def test_an_add_is_done_with_the_callers_memory_when_it_returns():
    buffer = buffer_on("meta")
    with Crossings() as crossings:
        buffer.add_batch(*STEP, state=OBS)
    assert crossings.sources
    assert not any(np.shares_memory(source.numpy(), OBS) for source in crossings.sources)


def test_casts_make_no_float64_which_some_devices_lack():
    buffer = buffer_on("meta")
    with Crossings() as crossings:
        buffer.add_batch(*ON_META[:1], ON_META[1].float(), *ON_META[2:], state=ON_META[0].long())
    assert torch.int64 in crossings.dtypes
    assert torch.float64 not in crossings.dtypes


@pytest.mark.needs_gradients
def test_uploaded_tensors_are_ordinary_ones():
    batch = varied_buffer().sample(8, n_step=2, gamma=0.5)[::-1]
    tensors = batch.to_torch(DEVICE)
    assert_same(
        relive.Batch({k: v.cpu() for k, v in tensors.items() if k[-3:] != "obs"}),
        {k: v for k, v in batch.items() if k[-3:] != "obs"},
    )
    loss = (tensors.state * torch.ones(2, device=DEVICE, requires_grad=True)).sum()
    tensors.reward *= 2  # which must not count as a change of `state`
    loss.backward()
    torch.save(dict(tensors), io.BytesIO())
    odd = [np.zeros((0, 3)), np.array(2.5), np.uint16([[1, 2]]).T, np.bool_([1, 0, 1])]
    assert_same(tuple(tensor.cpu() for tensor in upload(odd, torch.device(DEVICE))), tuple(odd))


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_hindsight_takes_unsigned_goals_on_a_device(dtype):
    def reached(achieved, desired, info):
        return (achieved == desired).all(axis=1)

    at, zeros = np.arange(5, dtype=dtype)[:, None], np.zeros(5)
    obs, next_obs = ({"achieved_goal": at + shift, "desired_goal": at * 0} for shift in (0, 1))
    batches = []
    for device in (None, DEVICE):
        buffer = relive.Buffer(9, seed=0, device=device)
        buffer.extend(obs, zeros, zeros, next_obs, zeros, zeros)
        hindsight = relive.Hindsight(reached, terminated_fn=reached)
        mixture = relive.Mixture({"a": (buffer, 1), "b": (buffer, 1)}, seed=0)
        batches.append(mixture.sample(40, n_step=3, gamma=1, hindsight=hindsight).to_torch("cpu"))
    assert_same(*batches)
