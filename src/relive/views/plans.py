"""The arrays that every batch has, as a plan for the storage to fetch."""

from collections.abc import Iterable
from typing import TypeAlias

from relive.nests import Nest, map_leaves
from relive.samplers.base import PrioritySampler
from relive.storage.host import Storage
from relive.storage.interface import Quantity, Rows, Take

Names: TypeAlias = tuple[str, ...] | None


def field_names(fields: Iterable[str] | str | None) -> Names:
    """The `fields=` option, in a form that can key a cache."""
    if fields is None:
        return None
    return (fields,) if isinstance(fields, str) else tuple(fields)


def take(rows: Rows, fields: Nest) -> Nest:
    return map_leaves(lambda field: Take(rows, field), fields)


def is_from_last_step(name: str) -> bool:
    return name.startswith("next_")


def batch_plan(storage: Storage, names: Names, with_discount: bool) -> dict[str, Nest]:
    optional = ("obs", "action", "next_obs", *storage.schema.extras)
    plan = {
        name: take(Rows.LAST if is_from_last_step(name) else Rows.FIRST, storage.fields[name])
        for name in optional
        if names is None or name in names
    }
    plan["reward"] = Take(Rows.FIRST, Quantity.RETURN)
    plan["terminated"] = Take(Rows.LAST, Quantity.TERMINATED)
    plan["truncated"] = Take(Rows.LAST, Quantity.TRUNCATED)
    if with_discount:
        plan["discount"] = Take(Rows.FIRST, Quantity.DISCOUNT)
    plan["steps"] = Take(Rows.FIRST, Quantity.STEPS)
    plan["id"] = Take(Rows.FIRST, Quantity.ID)
    plan["weight"] = Take(Rows.ANCHOR, Quantity.WEIGHT)
    if isinstance(storage.settings.sampler, PrioritySampler):
        plan["probability"] = Take(Rows.ANCHOR, Quantity.PROBABILITY)
    for name in names or ():
        if name not in plan:
            raise ValueError(f"fields: {name!r} is not one of {', '.join(optional)}")
    return plan
