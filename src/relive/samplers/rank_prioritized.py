from dataclasses import dataclass
from typing import Literal

from relive import _kernel
from relive.samplers.base import PrioritySampler


@dataclass(frozen=True)
class RankPrioritized(PrioritySampler):
    """Rank-based prioritized replay (Schaul et al., 2016), which an outlier can't take over.

        P(i) = rank_i^-alpha / sum_r r^-alpha

    The largest p = |error| has rank 1, and among equals the newest step comes first. Ranks are
    exact at every size, and a step whose error is 0 is still drawn. Weights, stratification and a
    new step's priority are as in `Prioritized`.
    """

    alpha: float = 0.7
    beta: float = 0.5
    normalize: Literal["batch", "buffer"] = "batch"

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.rank_based(self.alpha, self.normalize == "buffer")
