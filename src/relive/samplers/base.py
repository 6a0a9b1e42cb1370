"""The private interface behind the samplers."""

from abc import ABC, abstractmethod
from typing import Any

from relive import _kernel
from relive._util import arguments


class Sampler(ABC):
    """Not for subclassing: to draw by another rule, choose ids and call `Buffer.get`."""

    @abstractmethod
    def _factory(self) -> _kernel.SamplerFactory:
        """The factory with which each buffer builds its own state."""

    def _set_options(self, **checked: Any) -> None:
        """Replaces a frozen dataclass's options by their checked, plain values."""
        vars(self).update(checked)


class PrioritySampler(Sampler):
    """A sampler that keeps a priority for each step."""

    alpha: float
    beta: float
    normalize: str

    def __post_init__(self) -> None:
        self._set_options(
            alpha=arguments.number("alpha", self.alpha, most=10),
            beta=arguments.number("beta", self.beta, most=1),
            normalize=arguments.choice("normalize", self.normalize, ("batch", "buffer")),
        )


def require_priorities(sampler: Sampler, feature: str) -> None:
    if not isinstance(sampler, PrioritySampler):
        raise ValueError(
            f"{feature} needs a sampler with priorities, and this buffer has {sampler}. "
            "Pass sampler=relive.Prioritized() to the buffer"
        )


def resolve_beta(sampler: Sampler, beta: float | None) -> float:
    """The exponent of a draw's importance weights."""
    if beta is None:
        return getattr(sampler, "beta", 0.0)
    require_priorities(sampler, "beta=")
    return arguments.number("beta", beta, most=1)
