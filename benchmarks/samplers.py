"""The other samplers and mixtures, on 1,000,000 steps with batches of 256."""

from typing import Any

import numpy as np

import relive
from benchmarks.data import make_steps
from benchmarks.peers import BATCH, PEERS, PRIORITIZED, next_errors
from benchmarks.timing import at_most, lead_over, race, show

if __name__ == "__main__":
    data = make_steps(1_000_000)

    def filled(sampler: Any) -> relive.Buffer:
        buffer = relive.Buffer(len(data.obs), sampler=sampler, seed=0)
        buffer.extend(*data)
        return buffer

    samplers = relive.Uniform(), relive.Recent(200_000), relive.Shuffled()
    buffers = {type(sampler).__name__: filled(sampler) for sampler in samplers}
    times = race(
        {name: lambda b=buffer: b.sample(BATCH, gamma=0.99) for name, buffer in buffers.items()}
    )
    show("sample, by sampler", times)
    for name in ("Recent", "Shuffled"):
        at_most(f"{name} against Uniform", times[name] / times["Uniform"], 2)

    members = buffers["Uniform"], filled(relive.Uniform())
    mixture = relive.Mixture({"one": (members[0], 0.5), "other": (members[1], 0.5)}, seed=0)
    times = race(
        {
            "the members' own draws of 128": lambda: [
                m.sample(BATCH // 2, gamma=0.99) for m in members
            ],
            "Mixture": lambda: mixture.sample(BATCH, gamma=0.99),
        }
    )
    show("a mixture of two", times)
    own, mixed = times.values()
    at_most("against its members", mixed / own, 2)

    ranked, errors = filled(relive.RankPrioritized()), next_errors()
    ranked.update_priorities(ranked.ids(), np.random.default_rng(0).exponential(size=len(ranked)))
    works = {
        "relive": lambda: ranked.update_priorities(ranked.sample(BATCH, gamma=0.99).id, errors())
    }
    peers = {name: PEERS[name](data, prioritized=True).prioritizing() for name in PRIORITIZED}
    times = race(works | peers)
    show("rank-based sample + update, against the peers' proportional ones", times)
    lead_over(times, peers, 1)
