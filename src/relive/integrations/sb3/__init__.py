"""Replay buffers for Stable-Baselines3's `replay_buffer_class=`, and prioritized algorithms."""

from relive.errors import needs

with needs("stable-baselines3", "sb3"):
    from relive.integrations.sb3.her import HerReplayBuffer
    from relive.integrations.sb3.prioritized import PrioritizedDQN, PrioritizedSAC
    from relive.integrations.sb3.replay import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

__all__ = [
    "DictReplayBuffer",
    "HerReplayBuffer",
    "NStepReplayBuffer",
    "PrioritizedDQN",
    "PrioritizedSAC",
    "ReplayBuffer",
]
