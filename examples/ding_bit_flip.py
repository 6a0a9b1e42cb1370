"""DI-engine's own bit-flip HER pipeline, with relive's episode buffer and hindsight model.

python examples/ding_bit_flip.py
"""

import torch
from ding.worker import InteractionSerialEvaluator
from dizoo.bitflip.config import bitflip_her_dqn_config as config
from dizoo.bitflip.entry import bitflip_dqn_main as pipeline

from relive.integrations.ding import EpisodeReplayBuffer, HerRewardModel

# In a pipeline of your own, change the two imports.
pipeline.EpisodeReplayBuffer, pipeline.HerRewardModel = EpisodeReplayBuffer, HerRewardModel

# The pipeline returns nothing, so keep its evaluator's verdicts.
evaluate, verdicts = InteractionSerialEvaluator.eval, []


def evaluate_and_remember(*arguments: object) -> tuple[bool, object]:
    solved, details = evaluate(*arguments)
    verdicts.append(solved)
    return solved, details


InteractionSerialEvaluator.eval = evaluate_and_remember
torch.set_num_threads(1)
config.policy.eval.evaluator.eval_freq = 200
pipeline.main(config, seed=0, max_train_iter=5000)
print("Solved" if verdicts[-1] else "Not solved", f"with {config.env.n_bits} bits.")
