"""The DI-engine adapters against DI-engine's own, on 4,000 bit-flip episodes of 20 steps."""

import contextlib
import tempfile

import torch
from ding.reward_model import HerRewardModel
from ding.worker import EpisodeReplayBuffer
from easydict import EasyDict

from benchmarks.timing import lead_over, race, show
from relive.integrations import ding as ours

BITS = 20


def episode() -> list[dict[str, object]]:
    states = torch.randint(2, (BITS + 1, 2 * BITS)).float()
    fixed = {"action": torch.zeros(1, dtype=torch.int64), "reward": torch.zeros(1), "done": False}
    return [{"obs": states[t], "next_obs": states[t + 1], **fixed} for t in range(BITS)]


def main() -> None:
    cfg = EasyDict(EpisodeReplayBuffer.default_config(), replay_buffer_size=4000)
    her = EasyDict(her_strategy="future", sample_per_episode=4)
    pairs = {
        "relive": (ours.EpisodeReplayBuffer(cfg), ours.HerRewardModel(her)),
        "DI-engine": (EpisodeReplayBuffer(cfg), HerRewardModel(her)),
    }
    episodes = [episode() for _ in range(8)]
    for buffer, _ in pairs.values():
        for _ in range(500):
            buffer.push(episodes, 0)

    for title, work in {
        "push 8 episodes": lambda buffer, _: buffer.push(episodes, 0),
        "sample 32 episodes": lambda buffer, _: buffer.sample(32, 0),
        "sample 32 and relabel them": lambda b, model: list(map(model.estimate, b.sample(32, 0))),
    }.items():
        times = race({name: lambda w=work, p=pair: w(*p) for name, pair in pairs.items()})
        show(f"DI-engine adapter: {title}", times)
        lead_over(times, ["DI-engine"], 2)

    column, rows = torch.zeros(32 * BITS, 2 * BITS), [step["obs"] for e in episodes for step in e]
    parts = {
        "a sample's 2,560 tensors": lambda: [column.unbind() for _ in range(4)],
        "stacking a push's 640 tensors": lambda: [torch.stack(rows) for _ in range(4)],
    }
    show("of which, the host's objects (the stock buffer only keeps references)", race(parts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for the stock logs
        main()
