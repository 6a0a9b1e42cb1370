"""The DI-engine adapters against DI-engine's own, on 4,000 bit-flip episodes of 20 steps.

A cycle is all that happens to experience between the collector and the network: a push of 8
episodes, a draw of 32, and the learner's collation. Under "relive", only the imports change.
"""

import contextlib
import tempfile
from functools import partial
from itertools import chain, cycle
from typing import Any

import torch
from ding.policy.common_utils import default_preprocess_learn
from ding.reward_model import HerRewardModel
from ding.worker import EpisodeReplayBuffer
from easydict import EasyDict

from benchmarks.timing import lead_over, race, show
from relive.integrations import ding as ours

BITS, SIZE, PUSHED, DRAWN = 20, 4000, 8, 32


def episode() -> list[dict[str, object]]:
    states = [state.clone() for state in torch.randint(2, (BITS + 1, 2 * BITS)).float()]
    return [
        {
            "obs": states[t],
            "next_obs": states[t + 1],
            "action": torch.zeros(1, dtype=torch.int64),
            "reward": torch.zeros(1),
            "done": False,
        }
        for t in range(BITS)
    ]


def collated(buffer: Any, model: Any) -> Any:
    return buffer.sample_collated(DRAWN, 0, her_model=model)


def step_by_step(buffer: Any, model: Any) -> Any:
    episodes = buffer.sample(DRAWN, 0)
    if model:
        episodes = chain.from_iterable(map(model.estimate, episodes))
    return list(chain.from_iterable(episodes))


def main() -> None:
    cfg = EasyDict(EpisodeReplayBuffer.default_config(), replay_buffer_size=SIZE)
    her = EasyDict(her_strategy="future", sample_per_episode=4)
    contenders = {
        "sample_collated": (ours.EpisodeReplayBuffer(cfg), ours.HerRewardModel(her), collated),
        "relive": (ours.EpisodeReplayBuffer(cfg), ours.HerRewardModel(her), step_by_step),
        "DI-engine": (EpisodeReplayBuffer(cfg), HerRewardModel(her), step_by_step),
    }
    # Each episode has tensors of its own, as in training: the buffers keep references.
    pushes = cycle([[episode() for _ in range(PUSHED)] for _ in range(SIZE // PUSHED)])
    for name in contenders:
        while contenders[name][0].count() < SIZE:
            contenders[name][0].push(next(pushes), 0)

    def run(buffer: Any, model: Any, draw: Any, draws: int, relabels: bool, lists: bool) -> None:
        buffer.push(next(pushes), 0)
        for _ in range(draws):
            data = draw(buffer, model if relabels else None)
            default_preprocess_learn(data, use_nstep=True)
            if lists:  # as `learner.train` does after a step that gives priorities
                [step.get("replay_buffer_idx") for step in data]
                [step.get("replay_unique_id") for step in data]

    for title, target, *options in [
        ("a cycle", 0.9, 1, False, False),
        ("a cycle, and the learner's two lists of ids", 0.9, 1, False, True),
        ("a relabelled cycle, and those lists", 3, 1, True, True),
        ("bit-flip's loop, which has 10 such draws for each push", 3, 10, True, True),
    ]:
        works = {name: partial(run, *parts, *options) for name, parts in contenders.items()}
        show(f"DI-engine adapter: {title}", times := race(works))
        lead_over(times, ["DI-engine"], target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for the stock logs
        main()
