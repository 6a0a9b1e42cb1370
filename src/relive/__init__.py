"""Fast, exact experience replay for reinforcement learning."""

from relive.batch import Batch
from relive.buffer import Buffer, Stats
from relive.errors import CheckpointError, NotEnoughData, ReliveError, ReliveWarning, SchemaError
from relive.samplers import PerEpisode, Prioritized, Uniform
from relive.schema import Schema
from relive.views.hindsight import Hindsight
from relive.views.sequences import sequence_priority
from relive.writer import Writer

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Buffer",
    "CheckpointError",
    "Hindsight",
    "NotEnoughData",
    "PerEpisode",
    "Prioritized",
    "ReliveError",
    "ReliveWarning",
    "Schema",
    "SchemaError",
    "Stats",
    "Uniform",
    "Writer",
    "sequence_priority",
]
