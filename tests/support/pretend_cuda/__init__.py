"""A pytest plugin that gives a torch without CUDA a pretend device: `-p support.pretend_cuda`.

Its tensors have real values. It refuses mixed devices and `numpy()`, lists the waits for the
device, and fails any test in which two streams use memory in an order that CUDA doesn't promise.
It has no CUDA graphs, no compiler and no gradients, and tells nothing of speed.
"""

import functools
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from support import devices
from support.pretend_cuda import streams, tensors

aten = torch.ops.aten
_kernels = torch.library.Library("aten", "IMPL")


def pytest_configure():
    _load_the_guard()
    # Every other way to make a tensor leads to one of these.
    arange = aten.arange.default, aten.arange.start, aten.arange.start_step
    for maker in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.scalar_tensor.default,
        *arange,
    ):
        _kernels.impl(maker, functools.partial(tensors.run, maker), "CUDA")
    torch.empty = _without_pinning(torch.empty)
    torch.tensor, torch.as_tensor = map(_through_the_host, (torch.tensor, torch.as_tensor))
    for name in ("Stream", "current_stream", "set_stream", "stream"):
        setattr(torch.cuda, name, getattr(streams, name))
    torch.cuda.synchronize = streams.wait_for_device
    torch.cuda.is_initialized = lambda: True
    torch.cuda._lazy_init = lambda: None
    devices.DEVICE, devices.pretence = "cuda", streams


@pytest.fixture(autouse=True)
def _no_stream_is_raced():
    streams.faults.clear()
    yield
    assert streams.faults == []


def _load_the_guard():
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("guard.cpp")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "guard.so")
        paths = f"-I{root}/include", f"-L{root}/lib"
        command = ["c++", "-std=c++20", "-shared", "-fPIC", *paths, source, "-lc10", "-o", library]
        subprocess.run(command, check=True)
        torch.ops.load_library(library)


def _without_pinning(empty):
    return lambda *given, pin_memory=False, **options: empty(*given, **options)


def _through_the_host(make):
    """torch builds a tensor from Python's values below the dispatcher, out of our reach."""

    def made(values, *given, device=None, requires_grad=False, **options):
        if device is None or torch.device(device).type != "cuda":
            result = make(values, *given, device=device, **options)
        else:
            result = make(values, *given, **options).to(device)
        return result.requires_grad_() if requires_grad else result

    return made
