from dataclasses import dataclass

from relive import _kernel
from relive._util import arguments
from relive.samplers.base import Sampler


@dataclass(frozen=True)
class PerEpisode(Sampler):
    """Draws `batch_size / steps` whole episodes uniformly, then `steps` steps from each.

    Both draws are with replacement, and an episode's steps lie side by side in the batch. A step of
    a short episode is more likely than one of a long episode.
    """

    steps: int

    def __post_init__(self) -> None:
        self._set_options(steps=arguments.integer("steps", self.steps))

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.per_episode(self.steps)
