"""The AgileRL adapters against AgileRL's own buffers: 200,000 steps, 16 envs, batches of 256."""

from itertools import cycle

import numpy as np
import torch
from agilerl.components import replay_buffer as stock
from tensordict import TensorDict

from benchmarks.data import make_steps
from benchmarks.timing import lead_over, race, show
from relive.integrations import agilerl as ours

SIZE, ENVS, BATCH = 200_000, 16, 256
KEYS = "obs", "action", "reward", "next_obs", "done"

if __name__ == "__main__":
    data = make_steps(500, ENVS)
    columns = [torch.from_numpy(column).float() for column in data[:5]]
    steps = [
        TensorDict({k: c[t] for k, c in zip(KEYS, columns, strict=True)}, [ENVS])
        for t in range(500)
    ]
    # Fresh indices for each draw, as in training: the same ones would stay in the cache.
    indices = cycle(torch.randint(SIZE, (1000, BATCH)).unbind())
    errors = np.random.default_rng(0).random(BATCH, np.float32)
    reads = {
        "ReplayBuffer": lambda b: b.sample(BATCH),
        "MultiStepReplayBuffer": lambda b: b.sample_from_indices(next(indices)),
        "PrioritizedReplayBuffer": lambda b: b.update_priorities(b.sample(BATCH)["idxs"], errors),
    }
    for kind, read in reads.items():
        buffers = {"relive": getattr(ours, kind)(SIZE), "AgileRL": getattr(stock, kind)(SIZE)}
        # The stock buffer reshapes what it is given, so each gets steps of its own.
        sources = {name: cycle([step.clone() for step in steps]) for name in buffers}
        adds = {name: lambda b=b, s=sources[name]: b.add(next(s)) for name, b in buffers.items()}
        for name, buffer in buffers.items():
            while len(buffer) < SIZE:
                adds[name]()
        draws = {name: lambda b=buffer, read=read: read(b) for name, buffer in buffers.items()}
        for verb, works in (("add", adds), ("sample", draws)):
            show(f"{kind}: {verb}", times := race(works))
            lead_over(times, ["AgileRL"], 2)
