"""Adds, draws and memory, on 1,000,000 steps of 17 + 6 float32 with batches of 256."""

from typing import Any

from benchmarks.bare import Nothing, gathering
from benchmarks.data import make_steps
from benchmarks.peers import BATCH, PEERS, Relive, Sb3, prioritized_peers
from benchmarks.timing import Work, at_most, lead_over, race, resident_bytes, show

SIZE = 1_000_000
ROW_BYTES = 192  # a step's 166 bytes, in whole cache lines
EVERYONE = {"relive": Relive, **PEERS}


def empty_call(envs: int | None) -> dict[str, Work]:
    nobody = Relive(make_steps(1), envs)
    nobody.buffer = Nothing()
    return {"(an empty Python call)": nobody.adding()}


def main() -> None:
    data = make_steps(SIZE)
    kept: list[Any] = []

    def bytes_per_step(kind: Any, **options: Any) -> float:
        before = resident_bytes()
        kept.append(kind(data, **options))
        return (resident_bytes() - before) / SIZE

    memory = {
        "relive": bytes_per_step(Relive),
        "relive, prioritized": bytes_per_step(Relive, prioritized=True),
        "SB3": bytes_per_step(Sb3),
    }
    show("memory per step, as growth of the process", memory, "bytes")
    at_most("memory against SB3", memory["relive"] / memory["SB3"], 1.25)
    kept.clear()

    buffers = {name: kind(data) for name, kind in EVERYONE.items()}
    bare = {"(a bare gather)": gathering(SIZE, ROW_BYTES, BATCH)}
    times = race({name: buffer.sampling() for name, buffer in buffers.items()} | bare)
    show("sample", times)
    lead_over(times, PEERS, 10)
    at_most("time against a bare gather", times["relive"] / times["(a bare gather)"], 1.5)

    times = race(
        {
            "relive": buffers["relive"].sampling(3),
            "SB3": Sb3(data, n_step=3).sampling(),
            "(a bare gather)": gathering(SIZE, ROW_BYTES, BATCH, run=3),
        }
    )
    show("sample, 3-step", times)
    lead_over(times, PEERS, 15)

    times = race({name: buffer.adding() for name, buffer in buffers.items()} | empty_call(None))
    show("add one step", times)
    lead_over(times, PEERS, 12)
    buffers.clear()

    times = race(
        {name: kind(data, envs=16).adding() for name, kind in EVERYONE.items()} | empty_call(16)
    )
    show("add a step of 16 envs", times)
    lead_over(times, PEERS, 10)

    ours = Relive(data, prioritized=True).prioritizing()
    times = race({"relive": ours, **prioritized_peers(data), **bare})
    show("prioritized sample + update", times)
    lead_over(times, PEERS, 12)


if __name__ == "__main__":
    main()
