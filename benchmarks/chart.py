"""Draws the chart in the docs from the output of a run.

make bench | tee bench.log && .venv/bin/python -m benchmarks.chart bench.log
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.data import SHAPES

SHOWN = {
    f"add one step, {SHAPES[0]}": "add",
    f"add a step of 16 envs, {SHAPES[0]}": "add of 16 envs",
    f"add_batch of 2,048 envs, tensors, {SHAPES[0]}": "add of 2,048 envs, tensors",
    f"sample(32), {SHAPES[0]}": "sample of 32",
    f"sample(256), {SHAPES[0]}": "sample of 256",
    "sample(256).to_torch()": "sample of 256, to torch",
    f"3-step sample, {SHAPES[0]}": "3-step sample of 256",
    f"3-step sample of 16,384, to torch, {SHAPES[0]}": "3-step sample of 16,384, to torch",
    f"prioritized sample + update, {SHAPES[0]}": "prioritized sample + update",
    "a hindsight batch of 256, reward function included": "hindsight",
    "32 full sequences of 64 steps": "sequences",
}

if __name__ == "__main__":
    log = Path(sys.argv[1]).read_text()
    figure, axes = plt.subplots(figsize=(7, 4.4), layout="constrained")
    for title, label in SHOWN.items():
        table = log[log.index(f"\n{title}\n") :]
        peer, lead = re.findall(r"speed against ([\w ]+)[^:]*: ([\d.]+)", table)[0]
        bars = axes.barh(label, float(lead), color="tab:blue")
        axes.bar_label(bars, [f"{float(lead):.1f}x {peer}"], padding=4)
    axes.axvline(1, color="lightgray", zorder=0)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set_xlabel("relive's speed, as a multiple of the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("docs/images/performance.png", dpi=120)
