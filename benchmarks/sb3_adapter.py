"""The SB3 adapter against SB3's own buffer, tensors included, on 1,000,000 steps."""

import numpy as np
from gymnasium import spaces

from benchmarks.data import ACTION, OBS, make_steps
from benchmarks.peers import Sb3
from benchmarks.timing import lead_over, race, show
from relive.integrations.sb3 import ReplayBuffer

SIZE = 1_000_000

if __name__ == "__main__":
    data = make_steps(SIZE)
    boxes = [spaces.Box(0, 1, (width,), np.float32) for width in (OBS, ACTION)]
    for envs in (1, 16):
        ours, theirs = Sb3(data.at(slice(envs)), envs), Sb3(data, envs)
        ours.buffer = ReplayBuffer(SIZE, *boxes, "cpu", envs)
        ours.buffer.buffer.extend(*data)
        for verb in ("sampling", "adding"):
            times = race({"relive": getattr(ours, verb)(), "SB3": getattr(theirs, verb)()})
            show(f"SB3 adapter, {envs} envs: {verb}", times)
            lead_over(times, ["SB3"], 2)
