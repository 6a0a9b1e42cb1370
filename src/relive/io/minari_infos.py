"""Maps extras to Minari's `infos` and back. An info has T + 1 rows: one for each observation."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from relive._schema.items import TEXT
from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import SchemaError
from relive.ragged import spread
from relive.schema import Schema

# The key, in a dataset's metadata, of the infos that `to_minari` made from a pair of extras.
PAIRS_KEY = "relive_obs_info"


def possible_pairs(schema: Schema) -> list[str]:
    """The extras that have a twin named `next_*`, as `record(obs_info=...)` gives them."""
    forms = map_leaves(lambda field: (field.shape, field.dtype), schema.fields)
    return [
        name
        for name in schema.extras
        if not name.startswith("next_") and forms[name] == forms.get(f"next_{name}")
    ]


def jumps(before: Nest, after: Nest) -> Array:
    """For each step but the last, whether the next step starts elsewhere than this one led."""

    def differ(first: Array, second: Array) -> Array:
        if first.dtype == TEXT:
            return np.asarray(first[1:] != second[:-1])
        a, b = (rows.reshape(len(rows), -1).view(np.uint8) for rows in (first, second))
        return np.asarray((a[1:] != b[:-1]).any(axis=1))

    return np.asarray(np.any(list(leaves(map_leaves(differ, before, after))), axis=0))


def joined(before: Nest, after: Nest) -> Nest:
    """The T + 1 rows of a chain of steps."""
    return map_leaves(lambda a, b: np.concatenate([a, b[-1:]]), before, after)


def to_infos(steps: Mapping[str, Nest], extras: Iterable[str], pairs: Collection[str]) -> Nest:
    """An extra of the step gets zeros, or "", in the first row, which is the reset's."""
    twins = {f"next_{name}" for name in pairs}
    return {
        name: joined(steps[name], steps[f"next_{name}"])
        if name in pairs
        else map_leaves(lambda rows: spread(rows, np.arange(len(rows) + 1) > 0), steps[name])
        for name in extras
        if name not in twins
    }


def with_lists(nest: Nest) -> Nest:
    """Minari takes a column of text as a list."""
    return map_leaves(lambda rows: rows.tolist() if rows.dtype == TEXT else rows, nest)


def source_of(name: str, infos: Mapping[str, Nest]) -> str:
    """The key of `infos` from which an extra comes."""
    return name if name in infos else name.removeprefix("next_")


def to_extras(
    infos: Mapping[str, Nest], names: Collection[str], pairs: Collection[str], steps: int, id: int
) -> dict[str, Nest]:
    """An info is as the step gave it, unless it is one of `pairs` or its `next_*` is named too."""
    extras = {}
    for name in names:
        if (key := source_of(name, infos)) not in infos:
            raise SchemaError(f"{name}: missing from the infos of episode {id}")
        if key != name and any(len(rows) != steps + 1 for rows in leaves(infos[key])):
            raise SchemaError(
                f"{name}: missing from the infos of episode {id}, and {key!r} doesn't have a row "
                "for every observation"
            )
        has_twin = f"next_{name}" in names and f"next_{name}" not in infos
        extras[name] = _step_rows(infos[key], steps, of_obs=name in pairs or has_twin)
    return extras


def _step_rows(nest: Nest, steps: int, of_obs: bool) -> Nest:
    """Some datasets have no row for the reset."""
    part = slice(None, -1) if of_obs else slice(1, None)
    return map_leaves(lambda rows: _decoded(rows[part] if len(rows) == steps + 1 else rows), nest)


def _decoded(rows: Array) -> Array | list[str]:
    """Minari hands the text in `infos` over as HDF5 does, in bytes."""
    return [row.decode() for row in rows] if len(rows) and isinstance(rows[0], bytes) else rows
