from dataclasses import dataclass
from typing import Literal

from relive import _kernel
from relive._util import arguments
from relive.samplers.base import PrioritySampler


@dataclass(frozen=True)
class Prioritized(PrioritySampler):
    """Proportional prioritized replay (Schaul et al., 2016).

        p = max(|error| + eps, floor)
        P(i) = p_i^alpha / sum_k p_k^alpha
        weight = (P(i) / P_min)^-beta

    P_min is taken over the batch or, with `normalize="buffer"`, over all steps that can be drawn.
    A batch takes one step from each of `batch_size` equal slices of the total, in shuffled order.
    A step with p = 0 is never drawn. `floor=1, beta=0` gives LAP (Fujimoto et al., 2020).

    A step added without `priority=` inherits the largest p that was set explicitly on a step still
    stored. If there is none, or that is 0, it gets 1, which counts as explicit while it is held.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    floor: float = 0.0
    normalize: Literal["batch", "buffer"] = "batch"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_options(
            eps=arguments.number("eps", self.eps, most=1e20),
            floor=arguments.number("floor", self.floor, most=1e20),
        )

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.proportional(self.alpha, self.eps, self.floor, self.normalize == "buffer")
