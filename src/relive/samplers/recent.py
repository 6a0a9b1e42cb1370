from dataclasses import dataclass

from relive import _kernel
from relive._util import arguments
from relive.samplers.base import Sampler


@dataclass(frozen=True)
class Recent(Sampler):
    """Draws a stored step in proportion to 2^(-age / half_life).

    Age counts the steps added since, over all streams. The bias is the point, so weights are 1.
    """

    half_life: float

    def __post_init__(self) -> None:
        self._set_options(half_life=arguments.number("half_life", self.half_life, 0.01, 1e18))

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.recent(self.half_life)
