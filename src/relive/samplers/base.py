"""The private interface behind the samplers."""

import sys
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from relive import _kernel
from relive._util import arguments


class Sampler(ABC):
    """Not for subclassing: to draw by another rule, use `Buffer.draw_by`."""

    _has_priorities: ClassVar[bool] = False

    @abstractmethod
    def _factory(self) -> _kernel.SamplerFactory:
        """The factory with which each buffer builds its own state."""

    @property
    def _least_priority(self) -> float:
        """What an explicit priority from another sampler's checkpoint is raised to."""
        return getattr(self, "floor", sys.float_info.min)

    def _require_priorities(self, feature: str) -> None:
        if not self._has_priorities:
            raise ValueError(
                f"{feature} needs a sampler with priorities, and this buffer has {self}. "
                "Pass sampler=relive.Prioritized() to the buffer"
            )

    def _exponent(self, beta: float | None) -> float:
        """The exponent of a draw's importance weights: `beta`, checked, or else the sampler's."""
        if beta is None:
            return getattr(self, "beta", 0.0)
        self._require_priorities("beta=")
        return arguments.number("beta", beta, most=1)

    def _set_options(self, **checked: Any) -> None:
        """Replaces a frozen dataclass's options by their checked, plain values."""
        vars(self).update(checked)


class PrioritySampler(Sampler):
    """A sampler that keeps a priority for each step."""

    _has_priorities: ClassVar[bool] = True
    alpha: float
    beta: float
    normalize: Literal["batch", "buffer"]

    def __post_init__(self) -> None:
        self._set_options(
            alpha=arguments.number("alpha", self.alpha, most=10),
            beta=arguments.number("beta", self.beta, most=1),
            normalize=arguments.choice("normalize", self.normalize, ("batch", "buffer")),
        )
