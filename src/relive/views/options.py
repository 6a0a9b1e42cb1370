"""The views that the public methods' options stand for."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal

from relive import _kernel
from relive._core.storage import Storage
from relive.batch import Batch
from relive.views.base import View
from relive.views.hindsight import Hindsight, Relabelled
from relive.views.sequences import Sequences
from relive.views.wanted import Offsets, field_names, offset_pairs
from relive.views.windows import RewardTransform, Windows

# Checking the options would take a fifth of a small draw's time.
_cached_windows = lru_cache(maxsize=64)(Windows)
_cached_sequences = lru_cache(maxsize=64)(Sequences)


def windows_view(
    n_step: int = 1,
    gamma: float | None = None,
    hindsight: Hindsight | None = None,
    reward_transform: RewardTransform | None = None,
    fields: Iterable[str] | None = None,
    offsets: Offsets | None = None,
) -> Windows:
    """The view of n-step windows, which `sample` and `get` read, and other views build on."""
    names = None if fields is None else field_names(fields)
    pairs = () if offsets is None else offset_pairs(offsets)
    # Only Python's own numbers may key the cache: a tensor can change, and keep its hash.
    if reward_transform is None and type(n_step) is int and (gamma is None or type(gamma) is float):
        windows = _cached_windows(n_step, gamma, None, names, pairs)
    else:
        windows = Windows(n_step, gamma, reward_transform, names, pairs)
    return windows if hindsight is None else Relabelled.of(windows, hindsight)


def sequences_view(
    windows: Windows,
    length: int,
    burn_in: int,
    cross_episodes: bool,
    pad: bool,
    align: Literal["departure", "arrival"],
) -> Sequences:
    """The view of runs of those windows."""
    options = length, burn_in, cross_episodes, pad, align
    are_plain = tuple(map(type, options)) == (int, int, bool, bool, str)
    if are_plain and type(windows) is Windows and windows.reward_transform is None:
        return _cached_sequences(windows, *options)
    return Sequences(windows, *options)


def fast_reader(storage: Storage, default_beta: float) -> _kernel.FastReader | None:
    """The kernel's own plain `sample`, or None if Python has to wait, or to finish the arrays."""
    reads = (windows_view(gamma=gamma).batch_reader(storage) for gamma in (None, 1.0))
    plain, discounted = (getattr(read, "__self__", None) for read in reads)
    if storage.settings.draws_wait or not isinstance(plain, _kernel.Reader):
        return None
    assert isinstance(discounted, _kernel.Reader)
    return _kernel.FastReader(Batch, plain, discounted, default_beta)


def view_of(
    *,
    length: int | None = None,
    burn_in: int = 0,
    cross_episodes: bool = False,
    pad: bool = True,
    align: Literal["departure", "arrival"] = "departure",
    **of_windows: Any,
) -> View:
    """The view of the options of `sample` or, with a `length`, of `sample_sequences`."""
    windows = windows_view(**of_windows)
    if length is None:
        return windows
    return sequences_view(windows, length, burn_in, cross_episodes, pad, align)
