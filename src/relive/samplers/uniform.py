from dataclasses import dataclass

from relive import _kernel
from relive._util import arguments
from relive.samplers.base import Sampler


@dataclass(frozen=True)
class Uniform(Sampler):
    """Draws every stored step alike.

    With `replace=False` the steps of a batch are distinct, and a batch larger than the buffer
    raises `NotEnoughData`.
    """

    replace: bool = True

    def __post_init__(self) -> None:
        self._set_options(replace=arguments.boolean("replace", self.replace))

    def _factory(self) -> _kernel.SamplerFactory:
        return _kernel.uniform(self.replace)
