"""The pretend device catches what it is there to catch."""

import pytest
import torch

from support.devices import never_waiting, pretence


def ones():
    return torch.ones(3, device="cuda")


def test_the_host_and_the_device_do_not_mix():
    assert (ones() * torch.tensor(2)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="on the same device"):
        ones() + torch.ones(3)
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        ones().numpy()


@pytest.mark.parametrize(
    "call",
    [
        lambda: ones().cpu(),
        lambda: ones().sum().item(),
        lambda: torch.ones(3).to("cuda"),
        lambda: ones()[ones() > 0],
        lambda: ones()[torch.tensor([0, 2])],
    ],
)
def test_a_wait_is_seen(call):
    with pytest.raises(RuntimeError, match="synchronizing"), never_waiting():
        call()


@pytest.mark.parametrize(
    ("waits", "records", "fault"),
    [(False, True, "may run before"), (True, False, "is freed while"), (True, True, None)],
)
def test_a_race_between_streams_is_seen(waits, records, fault):
    values, side = ones(), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if records:
        values.record_stream(side)
    del values
    assert [fault in found for found in pretence.faults] == [True] * bool(fault)
    pretence.faults.clear()
