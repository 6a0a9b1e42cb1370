"""Makes one draw of the draws of several sources: a mixture's members, or Ray's shards."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import floor
from typing import Any, NamedTuple

import numpy as np

from relive import _kernel
from relive._util.casting import Array, is_tensor
from relive._util.nests import Nest, map_leaves
from relive._util.transfer import upload
from relive.ragged import concatenate, take_rows

ID_KEYS = ("id", "anchor_id")


def bounds_of(shares: Iterable[float]) -> list[float]:
    """Where each source's part of a batch begins and ends, from 0 to 1."""
    totals = list(accumulate(shares, initial=0.0))
    return [total / totals[-1] for total in totals]


def split_by_shares(size: int, bounds: Sequence[float], fraction: float) -> list[int]:
    """Counts that add up to `size`, each of which is its share rounded up or down.

    `fraction` is uniform in [0, 1). Shifting all the bounds by that one number gives every source
    its exact share on average.
    """
    # The shift stays off 0 and 1, so that rounding errors can't move a bound that is whole.
    shift = 1e-6 + fraction * (1 - 2e-6)
    edges = [floor(size * bound + shift) for bound in bounds]
    return [end - start for start, end in pairwise(edges)]


def join_rows(parts: Sequence[Nest], rows: Array) -> Nest:
    """Takes `rows` of the parts, as if those lay end to end. A key that some part lacks is lost."""
    joined = _kernel.join_rows(parts, rows)  # it declines tensors, text and ragged fields
    if joined is not None:
        return joined
    common = {key: nest for key, nest in parts[0].items() if all(key in part for part in parts)}
    if not is_tensor(common["id"]):
        return map_leaves(lambda *leaves: take_rows(concatenate(*leaves), rows), common, *parts[1:])
    import torch

    (order,) = upload([rows], common["id"].device)
    return map_leaves(lambda *leaves: torch.cat(leaves).index_select(0, order), common, *parts[1:])


class IdCodec(NamedTuple):
    """Tells the ids of several sources apart: id = first + local id * sources + source's number.

    The padding id -1 stays what it is.
    """

    sources: int
    first: int = 0

    def encode(self, values: dict[Any, Nest], source: int, least_local: int = 0) -> None:
        """Replaces the ids in what a source has drawn. Its ids are counted from `least_local`."""
        offset = self.first + source - least_local * self.sources
        for key in ID_KEYS:
            if type(local := values.get(key)) is np.ndarray:
                values[key] = _kernel.scale_ids(local, self.sources, offset)
            elif local is not None:
                values[key] = (local * self.sources + offset).where(local >= 0, -1)

    def decode(self, ids: Array) -> tuple[Array, Array]:
        """Each id's source, which is -1 for padding, and its local id."""
        local, source = np.divmod(ids - self.first, self.sources)
        return np.where(ids == -1, -1, source), local

    def route(self, ids: Array, least_local: Sequence[int]) -> list[Array]:
        """For each source, its local ids in the shape of `ids`, with padding for the others'.

        So every source gets all of an update's values, and if one of those is bad, the first
        source refuses it before any has changed.
        """
        source, local = self.decode(ids)
        return [np.where(source == n, local + least, -1) for n, least in enumerate(least_local)]
