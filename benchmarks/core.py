"""Adds, draws and memory, on 1,000,000 steps of several shapes."""

import ctypes
from typing import Any

from benchmarks.bare import Nothing, gathering
from benchmarks.data import ANT, SHAPES, Steps, make_steps
from benchmarks.peers import BATCH, PEERS, PRIORITIZED, NumpyRing, Relive, Sb3
from benchmarks.timing import Work, at_most, lead_over, race, resident_bytes, show

SIZE = 1_000_000
BARE = "(a bare gather)"
# The others trail far behind these, so they race at the first shape only.
FASTEST = "NumPy ring", "rlox", "cpprb", "SB3"


def gather(data: Steps, rows: int, run: int = 1) -> dict[str, Work]:
    """Of a step's own bytes, in whole cache lines."""
    step_bytes = sum(column[0].nbytes for column in data)
    return {BARE: gathering(SIZE, step_bytes + -step_bytes % 64, rows, run)}


def empty_call(data: Steps, envs: int | None) -> dict[str, Work]:
    nobody = Relive(data.at(slice(1)), envs)
    nobody.buffer = Nothing()
    return {"(an empty Python call)": nobody.adding()}


def memory(data: Steps) -> None:
    kept: list[Any] = []

    def bytes_per_step(kind: Any, **options: Any) -> float:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed would be used again unseen
        before = resident_bytes()
        kept.append(kind(data, **options))
        return (resident_bytes() - before) / SIZE

    sizes = {
        "relive": bytes_per_step(Relive),
        "relive, prioritized": bytes_per_step(Relive, prioritized=True),
        "SB3": bytes_per_step(Sb3),
    }
    show(f"memory per step, as growth of the process, {data.shape}", sizes, "bytes")
    if data.shape == ANT:
        at_most("memory against SB3", sizes["relive"] / sizes["SB3"], 0.65)


def draws(data: Steps, buffers: dict[str, Any]) -> None:
    for rows, target in ((32, 2), (BATCH, 3)):
        times = race(
            {name: one.sampling(rows) for name, one in buffers.items()} | gather(data, rows)
        )
        show(f"sample({rows}), {data.shape}", times)
        lead_over(times, PEERS, target)
    at_most("time against a bare gather", times["relive"] / times[BARE], 1.35)

    windows = {
        "relive": buffers["relive"].sampling(n_step=3),
        "NumPy ring": NumpyRing(data).sampling_windows(3),
        "SB3": Sb3(data, n_step=3).sampling(),
    }
    times = race(windows | gather(data, BATCH, run=3))
    show(f"3-step sample, {data.shape}", times)
    lead_over(times, PEERS, 15)
    lead_over(times, ["SB3"], 15)


def adds(data: Steps, buffers: dict[str, Any], envs: int | None) -> None:
    times = race({name: one.adding() for name, one in buffers.items()} | empty_call(data, envs))
    show(f"add {f'a step of {envs} envs' if envs else 'one step'}, {data.shape}", times)
    lead_over(times, PEERS, 1)
    if envs:
        lead_over(times, ["SB3"], 10)


def priorities(data: Steps, kinds: dict[str, Any]) -> None:
    names = ["relive", *(name for name in PRIORITIZED if name in kinds)]
    works = {name: kinds[name](data, prioritized=True).prioritizing() for name in names}
    times = race(works | gather(data, BATCH))
    show(f"prioritized sample + update, {data.shape}", times)
    lead_over(times, PEERS, 10)


def main() -> None:
    for shape in (*SHAPES, ANT):
        data = make_steps(SIZE, shape=shape)
        kinds = {"relive": Relive}
        kinds |= PEERS if shape == SHAPES[0] else {name: PEERS[name] for name in FASTEST}
        memory(data)
        buffers = {name: kind(data) for name, kind in kinds.items()}
        draws(data, buffers)
        adds(data, buffers, None)
        buffers.clear()
        adds(data, {name: kind(data, envs=16) for name, kind in kinds.items()}, 16)
        priorities(data, kinds | {"Tianshou": PEERS["Tianshou"]})  # which is among the fastest here


if __name__ == "__main__":
    main()
