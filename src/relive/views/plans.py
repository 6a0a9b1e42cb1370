"""The arrays that every batch has, as a plan for the storage to fetch."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from relive import _kernel
from relive._core.outputs import Output, OutputKind, RowSet, Shifts, Timeline, stored_as
from relive._core.storage import Storage
from relive._util.nests import Nest, Path, keep_leaves, leaves, map_leaves, spellings_of
from relive.errors import SchemaError
from relive.schema import Field
from relive.views.wanted import OF_WINDOWS, Wanted

Plan: TypeAlias = Callable[[Storage, Wanted], Nest]

OTHER_BYTES_PER_STEP = 64  # the ids, the flags and the kernel's working memory
_TIMELINES = {"obs": Timeline.FROM_OBS, "next_obs": Timeline.FROM_NEXT_OBS}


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


def batch_plan(storage: Storage, wanted: Wanted) -> dict[str, Nest]:
    own = _own_keys(storage, wanted)
    optional = {name: nest for name, nest in storage.fields.items() if name not in OF_WINDOWS}
    if wanted.fields is None:
        paths: list[Path] = [(name,) for name in optional if wanted.fetches(name)]
    else:
        keys = wanted.fields - own.keys() - ({"is_pad"} if wanted.offsets else set())
        paths = [find_path("fields", key, optional) for key in keys]
    shifts, masks = _resolve_offsets(storage, wanted, paths)

    def output_for(field: Field) -> Output:
        name = str(field.path[0])
        if named := [path for path in shifts if _starts_with(field.path, path)]:
            return Output(RowSet.OFFSET, stored_as(field), shifts=shifts[max(named, key=len)])
        return own.get(name) or Output(
            RowSet.LAST if is_from_last_step(name) else RowSet.FIRST, field
        )

    def is_fetched(field: Field) -> bool:
        return any(_starts_with(field.path, path) for path in paths)

    plan = {
        name: map_leaves(output_for, keep_leaves(is_fetched, nest))
        for name, nest in optional.items()
        if any(path[0] == name for path in paths)
    }
    plan |= own | {name: output_for(storage.fields[name]) for name in OF_WINDOWS}
    return plan | {"is_pad": masks} if masks else plan


def find_path(option: str, key: str, fields: dict[str, Nest]) -> Path:
    """The path of the field, extra, leaf or group of leaves that `key` names."""
    if key in fields:
        return (key,)
    for field in leaves(fields):
        for end in range(1, len(field.path) + 1):
            if key in spellings_of(field.path[:end])[:2]:
                path: Path = field.path[:end]
                return path
    known = dict.fromkeys([*fields, *(spellings_of(field.path)[0] for field in leaves(fields))])
    raise ValueError(f"{option}: {key!r} is not one of {', '.join(known)}")


def _own_keys(storage: Storage, wanted: Wanted) -> dict[str, Nest]:
    """What a batch has whatever `fields=` says."""
    plan = {
        "reward": Output(RowSet.FIRST, OutputKind.RETURN),
        "terminated": Output(RowSet.LAST, OutputKind.TERMINATED),
        "truncated": Output(RowSet.LAST, OutputKind.TRUNCATED),
    }
    if wanted.with_discount:
        plan["discount"] = Output(RowSet.FIRST, OutputKind.DISCOUNT)
    plan["steps"] = Output(RowSet.FIRST, OutputKind.STEPS)
    plan["id"] = Output(RowSet.FIRST, OutputKind.ID)
    plan["weight"] = Output(RowSet.ANCHOR, OutputKind.WEIGHT)
    if storage.settings.sampler._has_priorities:
        plan["probability"] = Output(RowSet.ANCHOR, OutputKind.PROBABILITY)
    if storage.settings.max_uses:
        plan["uses"] = Output(RowSet.ANCHOR, OutputKind.USES)
    return plan


def _resolve_offsets(
    storage: Storage, wanted: Wanted, fetched: list[Path]
) -> tuple[dict[Path, Shifts], dict[str, Output]]:
    """Returns each named path's offsets, and each key's mask.

    A key under which nothing is `fetched` is added to those paths, since it was asked for.
    """
    if wanted.offsets and "is_pad" in storage.fields:
        raise SchemaError("is_pad: with offsets, batches have this key. Rename the extra")
    shifts: dict[Path, Shifts] = {}
    masks, unfetched = {}, []
    for key, values in wanted.offsets:
        path = find_path("offsets", key, storage.fields)
        if path in shifts:
            raise ValueError(f"offsets: {key!r} names what another key does")
        named = {key: path}
        if path[0] == "obs" and _overlaps(later := ("next_obs", *path[1:]), fetched):
            named[f"next_{key}"] = later
        if not any(_overlaps(one, fetched) for one in named.values()):
            unfetched.append(path)
        for mask, one in named.items():
            shifts[one] = Shifts(_timeline_of(str(one[0])), tuple(values))
            masks[mask] = Output(RowSet.OFFSET, OutputKind.IS_PAD, shifts=shifts[one])
    fetched += unfetched
    return shifts, masks


def _timeline_of(name: str) -> Timeline:
    of_steps = Timeline.FROM_LAST_STEP if is_from_last_step(name) else Timeline.FROM_FIRST_STEP
    return _TIMELINES.get(name, of_steps)


def _starts_with(path: Path, start: Path) -> bool:
    return path[: len(start)] == start


def _overlaps(path: Path, others: Iterable[Path]) -> bool:
    return any(_starts_with(path, other) or _starts_with(other, path) for other in others)
