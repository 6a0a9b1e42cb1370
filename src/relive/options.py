"""The keyword options that several methods take, as types for a checker."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from relive._core.settings import WhenFull
    from relive._core.stacks import FrameStack
    from relive._util.kinds import Device
    from relive.pacing import RateLimit
    from relive.samplers import Sampler
    from relive.schema import Schema
    from relive.views.hindsight import Hindsight
    from relive.views.wanted import Offsets
    from relive.views.windows import RewardTransform


class StorageOptions(TypedDict, total=False):
    """The options of `Buffer` that say how steps are kept."""

    schema: Schema | None
    check_continuity: bool
    frame_stack: FrameStack
    stack_axis: int
    compress: bool
    scratch_dir: str | os.PathLike[str] | None
    ragged: Iterable[str]


class HostOptions(StorageOptions, total=False):
    """The keyword options of a `Buffer` in the host's memory: all but `device`."""

    sampler: Sampler
    seed: int | None
    shared: bool
    limit: RateLimit | None
    check_collection: bool
    when_full: WhenFull
    timeout: float | None
    max_uses: int | None


class BufferOptions(HostOptions, total=False):
    """All the keyword options of `Buffer`."""

    device: Device | None


class LoadOptions(BufferOptions, total=False):
    """What a load can override: the options of `Buffer`, and its capacity."""

    capacity: int


class ReadOptions(TypedDict, total=False):
    """The options of `Buffer.get_episode`."""

    n_step: int
    gamma: float | None
    hindsight: Hindsight | None
    reward_transform: RewardTransform | None
    fields: Iterable[str] | None
    offsets: Offsets | None


class DrawOptions(TypedDict, total=False):
    """The options of `sample` and `sample_sequences`, or functions that give them, in `batches`."""

    n_step: int | Callable[[], int]
    gamma: float | Callable[[], float] | None
    beta: float | Callable[[], float] | None
    hindsight: Hindsight | Callable[[], Hindsight | None] | None
    reward_transform: RewardTransform | None
    fields: Iterable[str] | Callable[[], Iterable[str]] | None
    offsets: Offsets | Callable[[], Offsets] | None
    length: int | Callable[[], int]
    burn_in: int | Callable[[], int]
    cross_episodes: bool | Callable[[], bool]
    pad: bool | Callable[[], bool]
    align: Literal["departure", "arrival"] | Callable[[], Literal["departure", "arrival"]]
