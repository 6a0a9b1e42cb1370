"""On a CUDA device, against a torch ring there. Each call is waited for."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch

import relive
from benchmarks.data import Steps, make_steps
from benchmarks.timing import Work, race, show
from benchmarks.torch_ring import TorchRing

SIZE = 1_000_000


def waited_for(work: Work) -> Work:
    return lambda: (work(), torch.cuda.synchronize())


def adding(add: Callable[..., Any], envs: int) -> Work:
    steps = Steps(*(torch.tensor(column, device="cuda") for column in make_steps(200, envs)))
    step = cycle([steps.at(t) for t in range(200)]).__next__
    return lambda: add(*step())


def compare(data: Steps, envs: int, batch_size: int) -> None:
    on_host, on_device = relive.Buffer(SIZE, seed=0), relive.Buffer(SIZE, seed=0, device="cuda")
    with torch.device("cuda"):
        ring = TorchRing(data, envs)
    adds = {
        "on the host": adding(on_host.add_batch, envs),
        "device=": adding(on_device.add_batch, envs),
        "torch ring": adding(ring.add, envs),
    }
    on_host.extend(*data)
    on_device.extend(*data)
    times = race({name: waited_for(work) for name, work in adds.items()})
    show(f"a step of {envs:,} envs, from the device", times)

    def key_by_key() -> list[Any]:
        batch = on_host.sample(batch_size, n_step=3, gamma=0.99)
        return [torch.as_tensor(array, device="cuda") for array in batch.values()]

    draws = {
        "on the host": lambda: on_host.sample(batch_size, n_step=3, gamma=0.99).to_torch("cuda"),
        "the same, copied key by key": key_by_key,
        "device=": lambda: on_device.sample(batch_size, n_step=3, gamma=0.99),
        "torch ring": lambda: ring.sample_n_step(batch_size, 3, 0.99),
    }
    times = race({name: waited_for(work) for name, work in draws.items()})
    show(f"3-step sample of {batch_size:,}, to the device", times)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    steps = make_steps(SIZE)
    compare(steps, 16, 256)
    compare(steps, 2048, 16_384)
