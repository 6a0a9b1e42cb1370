"""Samplers decide which steps are drawn. Each is an immutable description of a rule."""

from relive.samplers.base import Sampler
from relive.samplers.oldest import Oldest
from relive.samplers.per_episode import PerEpisode
from relive.samplers.prioritized import Prioritized
from relive.samplers.rank_prioritized import RankPrioritized
from relive.samplers.recent import Recent
from relive.samplers.shuffled import Shuffled
from relive.samplers.uniform import Uniform

__all__ = [
    "Oldest",
    "PerEpisode",
    "Prioritized",
    "RankPrioritized",
    "Recent",
    "Sampler",
    "Shuffled",
    "Uniform",
]
