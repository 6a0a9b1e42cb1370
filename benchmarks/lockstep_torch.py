"""The torch lockstep buffer against a hand-written ring, on a GPU if there is one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import relive
from benchmarks.data import SHAPES, Shape, Steps, make_steps
from benchmarks.timing import Work, at_least, at_most, race, show
from benchmarks.torch_ring import TorchRing
from relive.lockstep.torch import LockstepBuffer

SIZE, ENVS, BATCH = 1_000_000, 2048, 16_384
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ONCE, PRIORITIZED = {"max_episodes": 10_000}, {"sampler": relive.Prioritized()}
SETUPS: dict[str, dict[str, Any]] = {
    "relive": {},
    "max_episodes": ONCE,
    "prioritized and updated": PRIORITIZED,
    "both": ONCE | PRIORITIZED,
}


def repeatable_step(shape: Shape) -> Steps:
    """Each observation is its own successor, but for those of one env in 200, which times out."""
    step = Steps(
        *(torch.tensor(rows[0], device=DEVICE) for rows in make_steps(2, ENVS, shape=shape))
    )
    truncated = torch.arange(ENVS, device=DEVICE) % 200 == 0
    return step._replace(next_obs=step.obs + truncated[:, None], truncated=truncated)


def full(step: Steps, size: int = SIZE, **options: Any) -> LockstepBuffer:
    schema = relive.Schema.from_example(step.obs[0], step.action[0])
    buffer = LockstepBuffer(size, ENVS, schema, device=DEVICE, seed=0, **options)
    for _ in range(size // ENVS + 1):
        buffer.add_batch(*step)
    return buffer


def turn(buffer: LockstepBuffer, step: Steps) -> relive.Batch:
    buffer.add_batch(*step)
    batch = buffer.sample(BATCH, n_step=3, gamma=0.99)
    if isinstance(buffer.sampler, relive.Prioritized):
        buffer.update_priorities(batch.id, batch.reward)
    return batch


def ring_turn(ring: TorchRing, step: Steps) -> list[Any]:
    ring.add(*step)
    return ring.sample_n_step(BATCH, 3, 0.99)


class Operations(TorchDispatchMode):
    """Counts the operations that would each launch a kernel on a GPU."""

    count = 0

    def __torch_dispatch__(
        self, operator: Any, _: Any, given: Any = (), options: Any = None
    ) -> Any:
        self.count += not operator.is_view
        return operator(*given, **options or {})


def operations_in(work: Work) -> int:
    with Operations() as operations:
        work()
    return operations.count


def as_cuda_graph(work: Work) -> Work:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def waited_for(work: Work) -> Work:
    return (lambda: (work(), torch.cuda.synchronize())) if DEVICE == "cuda" else work


def compare(shape: Shape, modes: dict[str, Callable[[Work], Work]]) -> None:
    step = repeatable_step(shape)
    with torch.device(DEVICE):
        ring = TorchRing(make_steps(SIZE, shape=shape), ENVS)
    buffers = {name: full(step, **options) for name, options in SETUPS.items()}
    works: dict[str, Work] = {name: partial(turn, one, step) for name, one in buffers.items()}
    works["torch ring"] = partial(ring_turn, ring, step)
    for mode, prepare in modes.items():
        times = race({name: waited_for(prepare(work)) for name, work in works.items()}, rounds=9)
        show(f"{DEVICE}, {mode}, {shape}: {ENVS:,} envs + a 3-step draw of {BATCH:,}", times)
        at_least("speed against the ring", times["torch ring"] / times["relive"], 1)
        at_most("time with max_episodes", times["max_episodes"] / times["relive"], 1.15)
        at_most("the same, prioritized", times["both"] / times["prioritized and updated"], 1.15)
    if shape == SHAPES[0]:
        show(
            "operations in a turn", {name: operations_in(work) for name, work in works.items()}, ""
        )
        sizes = {name: buffer.stats().nbytes / SIZE for name, buffer in buffers.items()}
        sizes["torch ring"] = sum(column.nbytes for column in ring.flat) / ring.size
        show("memory per step", sizes, "bytes")


def main() -> None:
    eager: dict[str, Callable[[Work], Work]] = {"eager": lambda work: work}
    compiled = {"compiled": partial(torch.compile, fullgraph=True)}
    if DEVICE == "cuda":
        # The ring's head is a Python number, so its graph always writes to one place.
        eager["as a CUDA graph"] = as_cuda_graph
        compiled = {"compiled, as a CUDA graph": lambda work: as_cuda_graph(torch.compile(work))}
    for shape in SHAPES[1:]:
        compare(shape, eager)
    compare(SHAPES[0], eager | compiled)

    step, sizes = repeatable_step(SHAPES[0]), (SIZE // 10, SIZE)
    adds = {f"{n:,} steps": partial(full(step, n, **PRIORITIZED).add_batch, *step) for n in sizes}
    times = race({name: waited_for(add) for name, add in adds.items()})
    show("a prioritized add by capacity", times)
    at_most("ten times the capacity", max(times.values()) / min(times.values()), 1.5)


if __name__ == "__main__":
    main()
