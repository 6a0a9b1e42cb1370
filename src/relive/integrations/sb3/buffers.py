"""Pickles and models saved by release 0.1 name their classes by this module, so it must stay."""

from relive.integrations.sb3.her import HerReplayBuffer
from relive.integrations.sb3.replay import ReplayBuffer

__all__ = ["HerReplayBuffer", "ReplayBuffer"]
