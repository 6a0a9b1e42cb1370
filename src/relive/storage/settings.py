"""The options of a buffer, checked."""

from dataclasses import dataclass

from relive import _kernel, arguments
from relive.samplers import Sampler


@dataclass
class Settings:
    capacity: int
    sampler: Sampler
    seed: int | None
    check_continuity: bool

    def __post_init__(self) -> None:
        self.capacity = arguments.integer("capacity", self.capacity, most=_kernel.MAX_CAPACITY)
        if not isinstance(self.sampler, Sampler):
            raise TypeError(
                f"sampler must be an instance such as relive.Uniform(), got {self.sampler!r}"
            )
        if self.seed is not None:
            self.seed = arguments.integer("seed", self.seed, least=0, most=2**128)
        self.check_continuity = arguments.switch("check_continuity", self.check_continuity)
