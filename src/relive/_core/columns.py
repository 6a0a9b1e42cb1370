"""Translates fields into the numbered columns by which the kernel knows them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relive import _kernel
from relive._core.outputs import AnyRows, Output, OutputKind, Read, RowRule, Shifts
from relive._core.row_format import RowFormat
from relive._core.saved import SavedSteps
from relive._schema.fields import match_fields, names_of
from relive._schema.items import TEXT, as_bytes, decode_texts
from relive._util.casting import BOOL, FLOAT32, INT64, UINT8, Array
from relive._util.nests import Nest, leaves, map_leaves
from relive.ragged import Ragged
from relive.schema import FLAG_KEYS, STEP_KEYS, Field

_DTYPES: dict[OutputKind, np.dtype[Any]] = {
    OutputKind.FRAME_DATA: UINT8,
    OutputKind.FRAME_SIZES: INT64,
    OutputKind.ITEM_DATA: UINT8,
    OutputKind.ITEM_OFFSETS: INT64,
    OutputKind.ID: INT64,
    OutputKind.STEPS: INT64,
    OutputKind.START: INT64,
    OutputKind.SUBSTITUTE_ROW: INT64,
    OutputKind.SUBSTITUTE_STEP: INT64,
    OutputKind.STREAM: INT64,
    OutputKind.USES: INT64,
    OutputKind.ENDS: UINT8,
    OutputKind.IS_PAD: BOOL,
    OutputKind.TERMINATED: BOOL,
    OutputKind.TRUNCATED: BOOL,
    OutputKind.IS_FIRST: BOOL,
    OutputKind.IS_LAST: BOOL,
    OutputKind.VALID: BOOL,
}


class _NamedPattern(tuple[Nest, ...]):
    """A tuple's pattern, with the names that a namedtuple's members must have."""

    _fields: tuple[str | None, ...]


def fast_writer(
    row_format: RowFormat,
    streams: _kernel.Streams,
    compressor: _kernel.FrameCompressor | None = None,
) -> _kernel.FastWriter:
    """The kernel's writer, which finds each column's value by a pattern of the user's nesting."""
    numbers = {field: number for number, field in enumerate(row_format.write_order)}

    def pattern_of(fields: Nest, depth: int) -> Nest:
        if isinstance(fields, Field):
            return numbers[fields]
        if isinstance(fields, dict):
            return {key: pattern_of(child, depth + 1) for key, child in fields.items()}
        pattern = _NamedPattern(pattern_of(child, depth + 1) for child in fields)
        if any(names := names_of(fields, depth)):
            pattern._fields = names
        return pattern

    patterns = pattern_of(row_format.fields, 0)
    arguments = [patterns.pop(key) for key in STEP_KEYS]
    types = [(None if f.dtype == TEXT else f.dtype, f.shape) for f in row_format.write_order]
    return _kernel.FastWriter(streams, types, (*arguments, patterns), compressor)


def convert_columns(
    row_format: RowFormat, ids: Array, values: Mapping[str, Any]
) -> list[tuple[int, Any]]:
    """The values of an update other than its flags, as the kernel takes them."""
    converted = (
        (field, field.convert(value, ids.shape))
        for name in values
        if name not in FLAG_KEYS
        for field, value in match_fields(row_format.fields[name], values[name], (name,))
    )
    return [(row_format.column_of[f], as_bytes(v) if f.ragged else v) for f, v in converted]


def restore_columns(
    restorer: _kernel.Restorer,
    row_format: RowFormat,
    steps: SavedSteps,
    compressor: _kernel.FrameCompressor | None = None,
) -> None:
    arrays = row_format.in_write_order(steps.values)
    restorer.append(len(steps.streams), arrays, *steps[1:], compressor)


def prepare_read(
    store: _kernel.Store, row_format: RowFormat, plan: Nest, needs_next_obs: bool
) -> Read:
    """The kernel returns a ragged field as bytes and offsets, which this read puts together."""
    if not any(map(_has_items, leaves(plan))):
        return _prepare_in_kernel(store, row_format, plan, needs_next_obs)

    def in_parts(output: Output) -> Nest:
        kinds = OutputKind.ITEM_DATA, OutputKind.ITEM_OFFSETS
        return tuple(replace(output, form=kind) for kind in kinds) if _has_items(output) else output

    read_parts = _prepare_in_kernel(store, row_format, map_leaves(in_parts, plan), needs_next_obs)

    def read(steps: AnyRows, n_step: int, gamma: float, beta: float, rule: RowRule) -> Nest:
        length = rule.width if isinstance(rule, _kernel.SequenceShape) else None

        def joined(output: Output, parts: Any) -> Any:
            field = output.what
            if not (isinstance(field, Field) and field.ragged):
                return parts
            data, offsets = parts
            count, width = len(offsets) - 1, len(output.shifts.values) if output.shifts else length
            rows = (count // width, width) if width else (count,)
            if field.dtype == TEXT:
                return decode_texts(data, offsets, rows)
            return Ragged(data.view(field.dtype).reshape(-1, *field.shape), offsets, rows)

        return map_leaves(joined, plan, read_parts(steps, n_step, gamma, beta, rule))

    return read


def _has_items(output: Output) -> bool:
    return isinstance(output.what, Field) and output.what.ragged


def _prepare_in_kernel(
    store: _kernel.Store, row_format: RowFormat, plan: Nest, needs_next_obs: bool
) -> Read:
    outputs: list[_kernel.OutputSpec] = []
    lists: dict[Shifts, int] = {}

    def number(output: Output) -> int:
        shifts = lists.setdefault(output.shifts, len(lists)) if output.shifts else 0
        outputs.append((output.rows, *_specify(row_format, output), shifts))
        return len(outputs) - 1

    pattern = map_leaves(number, plan)
    return _kernel.Reader(store, outputs, pattern, list(lists), needs_next_obs).read


def _specify(
    row_format: RowFormat, output: Output
) -> tuple[OutputKind, int, np.dtype[Any], tuple[int, ...]]:
    """An output's kind, column, dtype and shape."""
    what, form = output.what, output.form
    if isinstance(what, OutputKind):
        shape = row_format.fields["reward"].shape if what is OutputKind.RETURN else ()
        return what, 0, _DTYPES.get(what, FLOAT32), shape
    column = row_format.column_of[what]
    if form is OutputKind.COLUMN:
        return form, column, what.dtype, what.shape
    if form is OutputKind.FRAME_NUMBERS:
        return form, column, INT64, (row_format.frame_field_of[what].stack.frames,)
    return form, column, _DTYPES[form], ()
