"""DI-engine's episode buffer and hindsight model."""

from relive.errors import needs

with needs("DI-engine", "ding"):
    from relive.integrations.ding.buffer import EpisodeReplayBuffer
    from relive.integrations.ding.hindsight import HerRewardModel

__all__ = ["EpisodeReplayBuffer", "HerRewardModel"]
