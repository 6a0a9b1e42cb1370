"""Rate limits. The kernel decides who has to wait."""

from dataclasses import dataclass

from relive import _kernel
from relive._util import arguments


@dataclass(frozen=True)
class RateLimit:
    """Makes the adds and the draws of different threads or processes wait for each other.

        lead = samples_per_insert * (steps added - min_size) - steps sampled

    An add waits while one more step would take `lead` above `tolerance`, and a draw while one would
    take it below `-tolerance`. A call is never split, so `lead` may pass the tolerance by the rest
    of one call. While fewer than `min_size` steps are stored, every draw waits and no add does.
    `get` is neither counted nor held back.

    Attributes:
        samples_per_insert: How many steps are to be drawn for each one added.
        min_size: How many must be stored before the first draw.
        tolerance: In sampled steps. With a few batches, neither side waits often.
        timeout: The seconds after which a waiting call raises `TimeoutError`, having changed
            nothing. With None it waits for ever.
    """

    samples_per_insert: float
    min_size: int
    tolerance: float
    timeout: float | None = 60.0

    def __post_init__(self) -> None:
        ratio = arguments.number("samples_per_insert", self.samples_per_insert, 1e-12, 1e12)
        vars(self).update(
            samples_per_insert=ratio,
            min_size=arguments.integer("min_size", self.min_size, most=_kernel.MAX_CAPACITY),
            tolerance=arguments.number("tolerance", self.tolerance),
            timeout=None if self.timeout is None else arguments.number("timeout", self.timeout),
        )
        if self.tolerance < (least := (ratio + 1) / 2):
            raise ValueError(
                f"tolerance must be at least {least:g}, got {self.tolerance:g}: with less, an add "
                "and a draw can wait for each other for ever"
            )
