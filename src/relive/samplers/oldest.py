from dataclasses import dataclass

from relive import _kernel
from relive.samplers.base import Sampler


@dataclass(frozen=True)
class Oldest(Sampler):
    """Draws the oldest steps that aren't retired, in order. With `max_uses=1` it is a queue's."""

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.oldest()
