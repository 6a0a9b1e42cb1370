"""Fast, exact experience replay for reinforcement learning."""

from relive._util.prefetch import Batches, Epoch
from relive.archive import Archive
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import (
    BufferFull,
    CheckpointError,
    NotEnoughData,
    ReliveError,
    ReliveWarning,
    SchemaError,
)
from relive.mixture import Mixture
from relive.options import (
    BufferOptions,
    DrawOptions,
    HostOptions,
    LoadOptions,
    ReadOptions,
    StorageOptions,
)
from relive.pacing import RateLimit
from relive.ragged import Ragged
from relive.samplers import (
    Oldest,
    PerEpisode,
    Prioritized,
    RankPrioritized,
    Recent,
    Sampler,
    Shuffled,
    Uniform,
)
from relive.schema import Field, Schema
from relive.selection import Selection
from relive.source import Source
from relive.stats import Stats
from relive.views.episodes import Episodes
from relive.views.hindsight import Hindsight
from relive.views.sequences import sequence_priority
from relive.views.targets import td_target
from relive.writer import Writer

__version__ = "0.2.0"

__all__ = [
    "Archive",
    "Batch",
    "Batches",
    "Buffer",
    "BufferFull",
    "BufferOptions",
    "CheckpointError",
    "DrawOptions",
    "Episodes",
    "Epoch",
    "Field",
    "Hindsight",
    "HostOptions",
    "LoadOptions",
    "Mixture",
    "NotEnoughData",
    "Oldest",
    "PerEpisode",
    "Prioritized",
    "Ragged",
    "RankPrioritized",
    "RateLimit",
    "ReadOptions",
    "Recent",
    "ReliveError",
    "ReliveWarning",
    "Sampler",
    "Schema",
    "SchemaError",
    "Selection",
    "Shuffled",
    "Source",
    "Stats",
    "StorageOptions",
    "Uniform",
    "Writer",
    "sequence_priority",
    "td_target",
]
