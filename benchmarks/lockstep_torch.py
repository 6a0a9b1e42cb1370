"""The torch lockstep buffer against a hand-written ring, on a GPU if there is one."""

from collections.abc import Callable
from typing import Any

import torch

import relive
from benchmarks.data import Steps, make_steps
from benchmarks.timing import Work, at_least, at_most, race, show
from benchmarks.torch_ring import TorchRing
from relive.lockstep.torch import LockstepBuffer

SIZE, ENVS, BATCH = 1_000_000, 2048, 16_384
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# An observation that is its own successor, so that one step can be added again and again.
STEP = Steps(*(torch.tensor(column[0], device=DEVICE) for column in make_steps(2, ENVS)))
STEP = STEP._replace(next_obs=STEP.obs.clone())


def full(size: int = SIZE, **options: Any) -> LockstepBuffer:
    schema = relive.Schema.from_example(STEP.obs[0], STEP.action[0])
    buffer = LockstepBuffer(size, ENVS, schema, device=DEVICE, seed=0, **options)
    for _ in range(size // ENVS + 1):
        buffer.add_batch(*STEP)
    return buffer


def turn_of(buffer: LockstepBuffer) -> Work:
    def turn() -> relive.Batch:
        buffer.add_batch(*STEP)
        batch = buffer.sample(BATCH, n_step=3, gamma=0.99)
        if isinstance(buffer.sampler, relive.Prioritized):
            buffer.update_priorities(batch.id, batch.reward)
        return batch

    return turn


def compiled(work: Work) -> Work:
    return torch.compile(work, fullgraph=True)


def as_cuda_graph(work: Work) -> Work:
    work()  # compiles, which can't be captured
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def waited_for(work: Work) -> Work:
    return (lambda: (work(), torch.cuda.synchronize())) if DEVICE == "cuda" else work


def main() -> None:
    with torch.device(DEVICE):
        ring = TorchRing(make_steps(SIZE), ENVS)

    def ring_turn() -> list[Any]:
        ring.add(*STEP)
        return ring.sample_n_step(BATCH, 3, 0.99)

    uniform, prioritized = full(), full(sampler=relive.Prioritized())
    modes: dict[str, Callable[[Work], Work]] = {"eager": lambda work: work, "compiled": compiled}
    if DEVICE == "cuda":
        # The ring's head is a Python number, so its graph always writes to one place.
        modes["as a CUDA graph"] = as_cuda_graph
        modes["compiled, as a CUDA graph"] = lambda work: as_cuda_graph(compiled(work))
    for name, prepare in modes.items():
        works = {"relive": turn_of(uniform), "torch ring": ring_turn}
        works["relive, prioritized and updated"] = turn_of(prioritized)
        times = race({label: waited_for(prepare(work)) for label, work in works.items()})
        show(f"on {DEVICE}, {name}: a step of {ENVS:,} envs + a 3-step draw of {BATCH:,}", times)
        at_least("speed against the ring", times["torch ring"] / times["relive"], 1)

    buffers = {f"{n:,} steps": full(n, sampler=relive.Prioritized()) for n in (SIZE // 10, SIZE)}
    adds = {name: compiled(lambda b=b: b.add_batch(*STEP)) for name, b in buffers.items()}
    times = race({name: waited_for(add) for name, add in adds.items()})
    show("a compiled, prioritized add by capacity", times)
    at_most("ten times the capacity", max(times.values()) / min(times.values()), 1.5)

    sizes = {"relive": uniform.stats().nbytes, "relive, prioritized": prioritized.stats().nbytes}
    sizes["torch ring"] = sum(column.nbytes for column in ring.flat) * SIZE // ring.size
    show("memory per step", {name: size / SIZE for name, size in sizes.items()}, "bytes")


if __name__ == "__main__":
    main()
