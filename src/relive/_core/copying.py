"""Copies steps as they are stored, with the ends of their episodes, from one buffer to another."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relive import _kernel
from relive._core.appender import Appender
from relive._core.core import Core
from relive._core.outputs import Output, OutputKind, RowSet, stored_output
from relive._core.storage import Storage
from relive._schema.fields import first_difference, match_fields
from relive._schema.inference import infer_fields
from relive._util.casting import INT64, Array
from relive._util.nests import Nest, map_leaves
from relive._util.transfer import download_nest
from relive.errors import BufferFull, SchemaError
from relive.schema import STEP_KEYS, Field, Schema

COPIED_AT_ONCE = 4 << 20  # bytes


def read_stored(storage: Storage, ids: Array) -> tuple[dict[str, Nest], Array]:
    """Every field of these steps, and their `ends`. No flag is made up, as a window's may be."""
    values, ends = storage.reader(_plan_of_steps)(ids, 1, 0.0, 0.0, None)
    return values, ends


def holds_retired_steps(storage: Storage, ids: Array) -> bool:
    """Whether the user has retired any of them. One whose uses are up doesn't count."""
    _, _, ends = storage.reader(_plan_of_links)(ids, 1, 0.0, 0.0, None)
    return bool((ends & _kernel.IS_RETIRED).any())


def steps_at_once(storage: Storage) -> int:
    step_bytes = storage.counts()["nbytes"] // max(storage.store.size(), 1)
    return max(COPIED_AT_ONCE // (step_bytes + sum(storage.field_bytes.values())), 1)


def copy_steps(source: Core, ids: Array, target: Core, extras: Mapping[str, Any]) -> Array:
    """Adds the source's steps `ids`, which ascend, to the target. Returns their new ids."""
    storage, ready = source.if_built(), target.if_built()
    if storage is None or not len(ids):
        return np.empty(0, INT64)
    schema = _schema_with(storage.schema, extras, ready.schema if ready else None)
    constants = {
        name: _checked_constant(schema.fields[name], name, extras[name]) for name in extras
    }
    _require_room(source, target, len(ids))
    streams, ends = _links_of_copies(storage, ids)
    appender, size, new_ids = Appender(target), steps_at_once(storage), []
    size = 1 if target.settings.when_full == "wait" else size  # a queue's room comes bit by bit
    try:
        for start in range(0, len(ids), size):
            rows = slice(start, start + size)
            values, _ = read_stored(storage, ids[rows])
            count = len(ids[rows])
            values |= map_leaves(lambda constant, count=count: constant.rows(count), constants)
            if target.settings.device != source.settings.device:
                values = download_nest(values)
            first = appender.write_copies(schema, values, streams[rows], ends[rows])
            new_ids.append(np.arange(first, first + count, dtype=INT64))
    finally:
        appender.close()
    return np.concatenate(new_ids)


class _Constant:
    """One leaf of an extra that has the same value in every step."""

    def __init__(self, field: Field, value: Any) -> None:
        converted = field.convert(value, ())
        self._is_ragged, self._value = field.ragged, value if field.ragged else converted

    def rows(self, count: int) -> Any:
        return [self._value] * count if self._is_ragged else self._value[None].repeat(count, 0)


def _checked_constant(fields: Nest, name: str, value: Any) -> Nest:
    given = dict(match_fields(fields, value, (name,)))
    return map_leaves(lambda field: _Constant(field, given[field]), fields)


def _schema_with(source: Schema, extras: Mapping[str, Any], target: Schema | None) -> Schema:
    """The schema of the copies, which must be the target's if that has one."""
    if taken := extras.keys() & STEP_KEYS:
        raise SchemaError(f"{min(taken)}: the keywords of extend_from can only be extras")
    fields = {name: source.fields[name] for name in (*STEP_KEYS[:3], *source.extras)}
    for name, value in extras.items():
        known = target.fields if target and name in target.fields else fields
        fields[name] = known[name] if name in known else infer_fields((name,), value, False)
    schema = Schema(fields)
    if target is None:
        return schema
    if difference := first_difference(schema.fields, target.fields):
        name, theirs, ours = difference
        cure = ". Give its value as a keyword" if theirs == "nothing" else ""
        raise SchemaError(f"{name}: the source has {theirs}, and this buffer {ours}{cure}")
    return target


def _require_room(source: Core, target: Core, count: int) -> None:
    storage, settings = target.if_built(), target.settings
    size = storage.store.size() if storage else 0
    if size + count <= settings.capacity:
        return
    facts = f"the buffer holds {size:,} of {settings.capacity:,} steps, and {count:,} more"
    if settings.when_full == "raise":
        raise BufferFull(f'{facts} would evict the oldest, while it has when_full="raise"')
    if source is target:
        raise ValueError(f"{facts} would evict those that are being copied")


def _links_of_copies(storage: Storage, ids: Array) -> tuple[Array, Array]:
    """Each copy's stream and `ends`. A run of an episode's steps is cut, unless it is all of it."""
    streams, is_first, ends = storage.reader(_plan_of_links)(ids, 1, 0.0, 0.0, None)
    episodes, before, _ = _kernel.locate(storage.store, ids)
    order = np.argsort(episodes, kind="stable")
    goes_on = (np.diff(episodes[order]) == 0) & (np.diff(before[order]) == 1)
    firsts, lasts = order[np.append(True, ~goes_on)], order[np.append(~goes_on, True)]
    is_whole = is_first[firsts] & (ends[lasts] & _kernel.IS_LAST != 0)
    ends[lasts[~is_whole]] |= _kernel.IS_LAST | _kernel.IS_CUT
    numbers, streams = np.unique(streams, return_inverse=True)
    if len(numbers) > _kernel.MAX_STREAMS:
        raise ValueError(f"one copy can take the steps of at most {_kernel.MAX_STREAMS:,} streams")
    return streams.astype(INT64), ends


def _plan_of_steps(storage: Storage) -> Nest:
    return map_leaves(stored_output, storage.fields), Output(RowSet.ANCHOR, OutputKind.ENDS)


def _plan_of_links(storage: Storage) -> Nest:
    kinds = OutputKind.STREAM, OutputKind.IS_FIRST, OutputKind.ENDS
    return tuple(Output(RowSet.ANCHOR, kind) for kind in kinds)
