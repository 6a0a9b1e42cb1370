"""Fast, exact experience replay for reinforcement learning."""

from relive.archive import Archive
from relive.batch import Batch
from relive.buffer import Buffer, Stats
from relive.errors import CheckpointError, NotEnoughData, ReliveError, ReliveWarning, SchemaError
from relive.mixture import Mixture
from relive.pacing import RateLimit
from relive.ragged import Ragged
from relive.samplers import PerEpisode, Prioritized, RankPrioritized, Recent, Shuffled, Uniform
from relive.schema import Schema
from relive.views.hindsight import Hindsight
from relive.views.sequences import sequence_priority
from relive.views.targets import td_target
from relive.writer import Writer

__version__ = "0.1.0"

__all__ = [
    "Archive",
    "Batch",
    "Buffer",
    "CheckpointError",
    "Hindsight",
    "Mixture",
    "NotEnoughData",
    "PerEpisode",
    "Prioritized",
    "Ragged",
    "RankPrioritized",
    "RateLimit",
    "Recent",
    "ReliveError",
    "ReliveWarning",
    "Schema",
    "SchemaError",
    "Shuffled",
    "Stats",
    "Uniform",
    "Writer",
    "sequence_priority",
    "td_target",
]
