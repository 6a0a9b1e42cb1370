"""AgileRL's three replay buffers, over relive buffers."""

from relive.errors import needs

with needs("agilerl", "agilerl"):
    from relive.integrations.agilerl.multi_step import MultiStepReplayBuffer
    from relive.integrations.agilerl.prioritized import PrioritizedReplayBuffer
    from relive.integrations.agilerl.uniform import ReplayBuffer
    from relive.integrations.agilerl.watching import Watcher

__all__ = ["MultiStepReplayBuffer", "PrioritizedReplayBuffer", "ReplayBuffer"]

_Watcher = Watcher  # the name that pickles of release 0.1 hold
