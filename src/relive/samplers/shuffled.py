from dataclasses import dataclass

from relive import _kernel
from relive.samplers.base import Sampler


@dataclass(frozen=True)
class Shuffled(Sampler):
    """Draws in passes, as in the epochs of offline training.

    Each step that was stored when a pass began comes once in it, unless it is evicted first. A
    batch that a pass can't fill goes on into the next, and so may hold a step twice. Under
    `pad=False`, a step whose sequence isn't full misses its turn.
    """

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.shuffled()
