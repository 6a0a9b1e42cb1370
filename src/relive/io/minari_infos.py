"""Maps extras to Minari's `infos` and back. An info has T + 1 rows: one for each observation."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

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
    """Lists the extras that have a twin named `next_*`, as `record(obs_info=...)` gives them."""
    forms = map_leaves(lambda field: (field.shape, field.dtype), schema.fields)
    return [
        name
        for name in schema.extras
        if not name.startswith("next_") and forms[name] == forms.get(f"next_{name}")
    ]


def jumps(before: Nest, after: Nest) -> Array:
    """Tells for each step but the last whether its `after` differs from the next one's `before`."""

    def differ(first: Array, second: Array) -> Array:
        if first.dtype == TEXT:
            return np.asarray(first[1:] != second[:-1])
        a, b = (rows.reshape(len(rows), -1).view(np.uint8) for rows in (first, second))
        return np.asarray((a[1:] != b[:-1]).any(axis=1))

    return np.asarray(np.any(list(leaves(map_leaves(differ, before, after))), axis=0))


def joined(before: Nest, after: Nest) -> Nest:
    """Joins T rows of `before` and the last row of `after` into T + 1 rows."""
    return map_leaves(lambda a, b: np.concatenate([a, b[-1:]]), before, after)


def to_infos(steps: Mapping[str, Nest], extras: Iterable[str], pairs: Collection[str]) -> Nest:
    """Makes an episode's infos. An extra that isn't in a pair gets 0 or "" in the reset's row."""
    twins = {f"next_{name}" for name in pairs}
    return {
        name: joined(steps[name], steps[f"next_{name}"])
        if name in pairs
        else map_leaves(lambda rows: spread(rows, np.arange(len(rows) + 1) > 0), steps[name])
        for name in extras
        if name not in twins
    }


def source_of(name: str, infos: Mapping[str, Nest]) -> str:
    """Finds the key of `infos` from which an extra comes."""
    return name if name in infos else name.removeprefix("next_")


def to_extras(
    infos: Mapping[str, Nest], names: Collection[str], pairs: Collection[str], steps: int, id: int
) -> dict[str, Nest]:
    """Takes the named extras from the infos of episode `id`, with a row for each step.

    An extra gets the rows that the steps returned, which go with `next_obs`. It gets the rows of
    `obs` if it is one of `pairs`, or if its `next_*` is named too and comes from the same info.
    """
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
        extras[name] = map_leaves(partial(_step_rows, steps, name in pairs or has_twin), infos[key])
    return extras


def _step_rows(steps: int, of_obs: bool, rows: Array) -> Array:
    """Takes a row for each step from one array of the infos."""
    if len(rows) == steps + 1:  # some datasets have no row for the reset
        rows = rows[:-1] if of_obs else rows[1:]
    if len(rows) and isinstance(rows[0], bytes):  # Minari leaves text as HDF5 gives it
        return np.array([row.decode() for row in rows], TEXT)
    return rows
