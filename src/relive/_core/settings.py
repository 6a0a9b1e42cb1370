"""The options of a buffer, checked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from relive import _kernel
from relive._core.memory import new_files
from relive._core.stacks import FrameStack, checked_frame_stack
from relive._util import arguments
from relive.errors import needs
from relive.pacing import RateLimit
from relive.samplers import Sampler

WhenFull: TypeAlias = Literal["evict", "raise", "wait"]


@dataclass
class Settings:
    capacity: int
    sampler: Sampler
    seed: int | None
    check_continuity: bool
    frame_stack: FrameStack
    stack_axis: int
    compress: bool
    device: Any = None
    scratch_dir: Any = None
    shared: bool = False
    limit: RateLimit | None = None
    ragged: Any = ()
    check_collection: bool = True
    when_full: WhenFull = "evict"
    timeout: float | None = 60.0
    max_uses: int | None = None

    def __post_init__(self) -> None:
        self.capacity = arguments.integer("capacity", self.capacity, most=_kernel.MAX_CAPACITY)
        if not isinstance(self.sampler, Sampler):
            raise TypeError(
                f"sampler must be an instance such as relive.Uniform(), got {self.sampler!r}"
            )
        if not type(self.sampler).__module__.startswith("relive.samplers."):
            raise TypeError(
                f"{type(self.sampler).__name__} derives from a sampler, but the kernel would "
                "ignore its methods, and no checkpoint could name it. To draw by a rule of your "
                "own, use buffer.draw_by(rule)"
            )
        self.check_collection = arguments.boolean("check_collection", self.check_collection)
        arguments.choice("when_full", self.when_full, get_args(WhenFull))
        if self.timeout is not None:
            self.timeout = arguments.number("timeout", self.timeout)
        if self.max_uses is not None:
            self.max_uses = arguments.integer("max_uses", self.max_uses, most=2**31 - 1)
        if self.seed is not None:
            self.seed = arguments.integer("seed", self.seed, least=0, most=2**128)
        self.check_continuity = arguments.boolean("check_continuity", self.check_continuity)
        self.frame_stack = checked_frame_stack(self.frame_stack)
        self.stack_axis = arguments.integer("stack_axis", self.stack_axis, least=-32, most=31)
        if self.stack_axis and self.frame_stack is None:
            raise ValueError("stack_axis means nothing without frame_stack")
        self.compress = arguments.boolean("compress", self.compress)
        self.ragged = (self.ragged,) if isinstance(self.ragged, str) else tuple(self.ragged or ())
        if not all(isinstance(name, str) for name in self.ragged):
            raise TypeError(f"ragged must list paths such as 'obs/points', got {self.ragged!r}")
        self._check_placement()
        self._check_limit()

    @property
    def draws_wait(self) -> bool:
        """Whether a draw that can't be made yet waits, rather than fail."""
        return bool(self.limit) or self.when_full == "wait"

    def _check_placement(self) -> None:
        self.shared = arguments.boolean("shared", self.shared)
        if self.shared and not _kernel.CAN_SHARE:
            raise ValueError(
                "shared=True needs Linux, which frees a lock when its holder dies. Here, use "
                "threads or relive.integrations.ray.RemoteBuffer"
            )
        if self.device is not None:
            for name in ("frame_stack", "compress", "scratch_dir", "shared", "ragged"):
                if getattr(self, name):
                    raise ValueError(
                        f"{name} works on the host's memory, so it can't go with device"
                    )
            self.device = _usable_device(self.device)
        if self.scratch_dir is not None:
            self.scratch_dir = Path(self.scratch_dir).expanduser().absolute()
            with new_files(self.scratch_dir, shared=False):
                pass  # fails now, not at the first add

    def _check_limit(self) -> None:
        if not isinstance(self.limit, RateLimit | None):
            raise TypeError(f"limit must be a relive.RateLimit, got {self.limit!r}")
        if self.limit and self.limit.min_size > self.capacity:
            raise ValueError(
                f"draws would wait for ever: the limit's min_size, {self.limit.min_size:,}, is "
                f"more than the capacity, {self.capacity:,}. Pass another limit=, or None"
            )


def _usable_device(device: Any) -> Any:
    """The device in full, as tensors report it: "cuda" is some particular GPU."""
    with needs("torch", "torch"):
        import torch
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(
            f"device {device!r} can't be used: {str(error).splitlines()[0]}"
        ) from error
