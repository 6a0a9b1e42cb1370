from dataclasses import dataclass

from relive import _kernel
from relive.samplers.base import Sampler


@dataclass(frozen=True)
class Kept(Sampler):
    """The private sampler of an archive's ring, which draws every step of a whole episode alike."""

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.kept()
