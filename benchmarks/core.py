"""Adds, draws and memory, on 1,000,000 steps of 17 + 6 float32 with batches of 256."""

from typing import Any

from benchmarks.data import make_steps
from benchmarks.peers import PEERS, NumpyRing, Relive, Sb3, prioritized_peers
from benchmarks.timing import at_most, lead_over, race, resident_bytes, show

SIZE = 1_000_000
EVERYONE = {"relive": Relive, "NumPy ring": NumpyRing, **PEERS}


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
    times = race({name: buffer.sampling() for name, buffer in buffers.items()})
    show("sample", times)
    lead_over(times, PEERS, 5)
    lead_over(times, ["NumPy ring"], 2)

    times = race({"relive": buffers["relive"].sampling(3), "SB3": Sb3(data, n_step=3).sampling()})
    show("sample, 3-step", times)
    lead_over(times, PEERS, 10)

    times = race({name: buffer.adding() for name, buffer in buffers.items()})
    show("add one step", times)
    lead_over(times, PEERS, 6)
    buffers.clear()

    times = race({name: kind(data, envs=16).adding() for name, kind in EVERYONE.items()})
    show("add a step of 16 envs", times)
    lead_over(times, PEERS, 3)

    ours = Relive(data, prioritized=True).prioritizing()
    times = race({"relive": ours, **prioritized_peers(data)})
    show("prioritized sample + update", times)
    lead_over(times, PEERS, 5)
    lead_over(times, ["cpprb"], 7)


if __name__ == "__main__":
    main()
