"""The arrays that every batch has, as a plan for the storage to fetch."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from relive import _kernel
from relive._core.outputs import Output, OutputKind, RowSet
from relive._core.storage import Storage
from relive._util.nests import Nest, map_leaves

Names: TypeAlias = frozenset[str] | None
Plan: TypeAlias = Callable[[Storage, Names, bool], Nest]

OTHER_BYTES_PER_STEP = 64  # the ids, the flags and the kernel's working memory


def field_names(fields: Iterable[str] | str | None) -> Names:
    """The `fields=` option, in a form that can key a cache."""
    if fields is None:
        return None
    return frozenset((fields,) if isinstance(fields, str) else fields)


def outputs_for(rows: RowSet, fields: Nest) -> Nest:
    return map_leaves(lambda field: Output(rows, field), fields)


def is_from_last_step(name: str) -> bool:
    return name.startswith("next_")


def check_batch_size(steps: int, step_bytes: int) -> int:
    """Returns a batch's bytes, or refuses it, as the kernel would if it made it in one call."""
    if (total := steps * (step_bytes + OTHER_BYTES_PER_STEP)) > _kernel.MAX_BATCH_BYTES:
        raise ValueError(
            f"a batch of {steps:,} steps is past the limit of {_kernel.MAX_BATCH_BYTES >> 30} GiB"
        )
    return total


def batch_plan(storage: Storage, names: Names, with_discount: bool) -> dict[str, Nest]:
    optional = ("obs", "action", "next_obs", *storage.schema.extras)
    plan = {
        name: outputs_for(
            RowSet.LAST if is_from_last_step(name) else RowSet.FIRST, storage.fields[name]
        )
        for name in optional
        if names is None or name in names
    }
    plan["reward"] = Output(RowSet.FIRST, OutputKind.RETURN)
    plan["terminated"] = Output(RowSet.LAST, OutputKind.TERMINATED)
    plan["truncated"] = Output(RowSet.LAST, OutputKind.TRUNCATED)
    if with_discount:
        plan["discount"] = Output(RowSet.FIRST, OutputKind.DISCOUNT)
    plan["steps"] = Output(RowSet.FIRST, OutputKind.STEPS)
    plan["id"] = Output(RowSet.FIRST, OutputKind.ID)
    plan["weight"] = Output(RowSet.ANCHOR, OutputKind.WEIGHT)
    if storage.settings.sampler._has_priorities:
        plan["probability"] = Output(RowSet.ANCHOR, OutputKind.PROBABILITY)
    for name in names or ():
        if name not in plan:
            raise ValueError(f"fields: {name!r} is not one of {', '.join(optional)}")
    return plan
