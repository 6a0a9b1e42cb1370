"""DI-engine's own bit-flip HER pipeline, with relive's episode buffer and hindsight model.

python examples/ding_bit_flip.py
"""

import torch
from ding.worker import InteractionSerialEvaluator
from dizoo.bitflip.config import bitflip_her_dqn_config as config
from dizoo.bitflip.entry import bitflip_dqn_main as pipeline

from relive.integrations.ding import EpisodeReplayBuffer, HerRewardModel


class Evaluator(InteractionSerialEvaluator):
    """The pipeline returns nothing, so this keeps its verdict."""

    solved = False

    def eval(self, *arguments, **options):
        Evaluator.solved, details = super().eval(*arguments, **options)
        return Evaluator.solved, details


# In a pipeline of your own, change the two imports.
pipeline.EpisodeReplayBuffer, pipeline.HerRewardModel = EpisodeReplayBuffer, HerRewardModel
pipeline.InteractionSerialEvaluator = Evaluator

torch.set_num_threads(1)
config.policy.eval.evaluator.eval_freq = 200
pipeline.main(config, seed=0, max_train_iter=5000)
print("Solved" if Evaluator.solved else "Not solved", f"with {config.env.n_bits} bits.")
