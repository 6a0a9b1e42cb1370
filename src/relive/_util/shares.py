"""Splits a batch among several sources."""

from collections.abc import Sequence
from itertools import pairwise
from math import floor


def split_by_shares(size: int, bounds: Sequence[float], fraction: float) -> list[int]:
    """Counts that add up to `size`, each of which is its share rounded up or down.

    `bounds` are the running totals of the shares, from 0 to 1, and `fraction` is uniform in [0, 1).
    Shifting all the boundaries by that one number gives every source its exact share on average.
    """
    # It stays off 0 and 1, so that rounding errors can't move a boundary that is whole.
    shift = 1e-6 + fraction * (1 - 2e-6)
    edges = [floor(size * bound + shift) for bound in bounds]
    return [end - start for start, end in pairwise(edges)]
