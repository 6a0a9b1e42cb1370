"""Storage on a torch device: CUDA where there is one. test_transfers.py counts the waits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import relive
from support.casts import DTYPES, EDGES
from support.devices import DEVICE, on_host
from support.goals import reached, relabel, walk
from support.helpers import add_run, assert_same, varied_buffer


@pytest.mark.parametrize("target", DTYPES)
def test_casts_on_the_device_agree_with_those_on_the_host(target):
    buffers = [relive.Buffer(1), relive.Buffer(1, device=DEVICE)]
    with np.errstate(all="ignore"):
        values = [np.array(edge).astype(dtype) for edge in [*EDGES, np.nan] for dtype in DTYPES]
    refusals = []
    for value in [np.zeros((), target), *values]:
        outcomes = []
        for buffer in buffers:
            try:
                id = buffer.add(0.0, torch.as_tensor(value, device=DEVICE), 0, 0.0, False, False)
                outcomes.append(str(buffer.get(id).action.tolist()))
            except relive.SchemaError as error:
                outcomes.append(buffer.stats().added)
                refusals.append(str(error))
        assert outcomes[0] == outcomes[1], value
    expected = "0 or 1" if target == "?" else f"values that {np.dtype(target)} can hold"
    assert [text for text in refusals if not text.startswith(f"action: expected {expected}")] == []


def test_a_write_keeps_no_history():
    buffer = relive.Buffer(9, device=DEVICE)
    rows = torch.arange(4.0, device=DEVICE, requires_grad=True)
    step = rows[:, None] * 2, rows.bfloat16(), rows.double(), rows[:, None], rows * 0, rows < 0
    buffer.add_batch(*step)
    buffer.add_batch(*step)
    batch = buffer.sample(5)
    assert (batch.action.dtype, batch.obs.requires_grad) == (torch.float32, False)
    assert buffer.stats().breaks == 3


def test_hindsight_on_a_flat_observation():
    options = {"achieved": slice(1, 2), "desired": slice(2, 3), "terminated_fn": reached}
    batches = [
        relabel(walk(relive.Buffer(9, seed=0, device=device), flat=True), 0, 3, **options)
        for device in (DEVICE, None)
    ]
    assert_same(on_host(batches[0]), batches[1])


def test_checkpoints_move_between_the_host_and_a_device(tmp_path):
    buffer = varied_buffer(compress=True)
    buffer.save(tmp_path / "host")
    moved = relive.Buffer.load(tmp_path / "host", device=DEVICE)
    assert_same(on_host(moved.sample(20)), buffer.sample(20))
    moved.save(tmp_path / "device")
    assert relive.Buffer.load(tmp_path / "device").sample(20) == buffer.sample(20)


@pytest.mark.slow
def test_threads_never_see_half_a_row():
    buffer = relive.Buffer(4, device=DEVICE)
    add_run(buffer, [0])
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(add_run, buffer, range(1, 1500), start=1)
        while not writing.done():
            batch = buffer.sample(4)
            assert (batch.obs == batch.reward).all()
        writing.result()


@pytest.mark.parametrize(
    "options", [{"frame_stack": 4}, {"compress": True}, {"scratch_dir": "."}, {"device": "abacus"}]
)
def test_what_a_device_cannot_do_is_refused(options):
    (name,) = options
    cause = "'abacus' can't be used" if name == "device" else "works on the host's memory"
    with pytest.raises(ValueError, match=f"{name} {cause}"):
        relive.Buffer(9, **{"device": DEVICE} | options)


def test_inference_mode_and_odd_strides():
    buffer, out = relive.Buffer(2, device=DEVICE), torch.ones(1, 3, device=DEVICE)
    step = out, out[:, 0], out[:, 1], out, [0], [0]
    image = np.zeros((1, 2, 1), np.uint8)[..., ::-1]
    with torch.inference_mode():
        buffer.add_batch(*step, image=image)
    buffer.add_batch(*step, image=image)
    assert buffer.get([0, 1]).action.tolist() == [1, 1]


def test_an_interrupted_write_leaves_a_whole_row(monkeypatch):
    buffer = relive.Buffer(1, device=DEVICE)
    add_run(buffer, [0])

    def interrupt(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt("in the copy")

    monkeypatch.setattr(torch.Tensor, "copy_", interrupt)
    with pytest.raises(KeyboardInterrupt, match="in the copy"):
        add_run(buffer, [5], start=5)
    row = buffer.get(1)[0]
    assert (row.obs, row.reward, row.next_obs) == (5, 5, 6)
