"""Which arrays a read is to fetch, and at which time offsets: `fields=` and `offsets=`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from relive._util.casting import Array, to_ids
from relive.errors import SchemaError
from relive.schema import FLAG_KEYS

Offsets: TypeAlias = Mapping[str, Sequence[int] | Array]
Names: TypeAlias = frozenset[str] | None
OffsetPairs: TypeAlias = tuple[tuple[str, Sequence[int]], ...]  # each list a tuple or a range

OF_WINDOWS = ("reward", *FLAG_KEYS)  # with gamma, these describe a window and not a step
MAX_OFFSETS = 2**20  # for one key


class Wanted(NamedTuple):
    """The options that settle which arrays a batch has. It keys the cache of prepared reads."""

    fields: Names
    offsets: OffsetPairs
    with_discount: bool

    def fetches(self, name: str) -> bool:
        """Whether the batch has any leaf of this field or extra."""
        if self.fields is None:
            return name != "next_obs" or self.with_discount or not self.offsets
        return any(field_of(key) == name for key in (*self.fields, *dict(self.offsets)))

    def bytes_per_step(self, field_bytes: Mapping[str, int]) -> int:
        """The least that a row takes. It leaves out the fields that are named by their leaves."""
        if self.fields is None and not self.offsets:
            return sum(field_bytes.values())
        widths = {key: len(values) for key, values in self.offsets}
        by_leaves = {field_of(key) for key in (*(self.fields or ()), *widths) if "/" in key}
        whole = (name for name in field_bytes.keys() - by_leaves if self.fetches(name))
        return sum(field_bytes[name] * widths.get(name, 1) for name in whole) + sum(widths.values())


def field_of(key: str) -> str:
    """The field or extra that a path such as `obs/state` lies in."""
    return key.partition("/")[0]


def field_names(fields: Iterable[str] | str) -> frozenset[str]:
    """The `fields=` option, in a form that can key a cache."""
    return frozenset((fields,) if isinstance(fields, str) else fields)


def offset_pairs(offsets: Offsets) -> OffsetPairs:
    """The `offsets=` option, in a form that can key a cache."""
    if type(offsets) is not dict and not isinstance(offsets, Mapping):  # the first is quicker
        raise TypeError(f'offsets must be a dict such as {{"action": range(16)}}, got {offsets!r}')
    return tuple([(key, _integers(key, values)) for key, values in offsets.items()])


def check_keys(wanted: Wanted) -> None:
    """Refuses what no schema could make right."""
    for option, keys in (("fields", wanted.fields or ()), ("offsets", dict(wanted.offsets))):
        for key in keys:
            if not isinstance(key, str):
                raise TypeError(f"{option}: expected names such as 'obs/state', got {key!r}")
    for key, values in wanted.offsets:
        if not values:
            raise ValueError(f"offsets: {key!r} has an empty list")
        if values[MAX_OFFSETS:]:
            raise ValueError(f"offsets: {key!r} has more than {MAX_OFFSETS:,} entries")
        if not -(2**63) <= min(values) <= max(values) < 2**63:
            raise SchemaError(f"offsets: {key!r}: expected integers of at most 64 bits")
        if field_of(key) == "next_obs":
            raise ValueError(f"offsets: next_obs takes those of obs, so name {key[5:]!r}")
        if key in OF_WINDOWS and wanted.with_discount:
            raise ValueError(
                f"offsets: with gamma, {key!r} is that of the n-step window. Leave gamma out to "
                "get single steps' values"
            )


def _integers(key: str, values: Any) -> Sequence[int]:
    if type(values) is range:
        return values
    if type(values) in (list, tuple) and set(map(type, values)) == {int}:
        return tuple(values)
    name = f"offsets: {key!r}"
    if isinstance(values, list | tuple) and any(isinstance(v, bool | np.bool_) for v in values):
        raise TypeError(f"{name}: expected integers, got {values!r}")
    array = to_ids(values, name)
    if array.ndim != 1 or np.isscalar(values):
        raise ValueError(f"{name}: expected a list of integers, such as [-1, 0], got {values!r}")
    return tuple(array.tolist())
