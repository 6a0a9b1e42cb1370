"""Reads from a store whose frame log holds something that stands for each frame."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from relive import _kernel
from relive._core.columns import prepare_read
from relive._core.outputs import AnyRows, Output, OutputKind, Read, RowRule, RowSet
from relive._core.row_format import FrameField, RowFormat
from relive._core.storage import undoing_on_error
from relive._util.casting import Array
from relive._util.nests import Nest, leaves, map_leaves

# Makes the frames' bytes from so many of the log's entries, which lie end to end.
Decode: TypeAlias = Callable[[Array, int], Array]


def prepare_decoding_read(
    store: _kernel.Store,
    row_format: RowFormat,
    plan: Nest,
    needs_next_obs: bool,
    decoders: Mapping[FrameField, Decode],
) -> Read:
    frame_field_of = row_format.frame_field_of

    def as_numbers(output: Output) -> Output:
        if output.what not in frame_field_of:
            return output
        return replace(output, form=OutputKind.FRAME_NUMBERS)

    # `obs` and `next_obs` share most frames, and a field's table has each only once.
    tables = {
        framed: tuple(
            Output(RowSet.FIRST, framed.obs, part)
            for part in (OutputKind.FRAME_DATA, OutputKind.FRAME_SIZES)
        )
        for output in leaves(plan)
        if (framed := frame_field_of.get(output.what))
    }
    read_kernel = prepare_read(
        store, row_format, (map_leaves(as_numbers, plan), tables), needs_next_obs
    )

    def read(steps: AnyRows, n_step: int, gamma: float, beta: float, rule: RowRule) -> Nest:
        values, tables = read_kernel(steps, n_step, gamma, beta, rule)
        frames = {
            framed: (
                decoders[framed](data, len(sizes)) if len(sizes) else data,
                len(sizes),
            )
            for framed, (data, sizes) in tables.items()
        }

        def stacked(output: Output, numbers: Array) -> Any:
            if (framed := frame_field_of.get(output.what)) is None:
                return numbers
            joined = _kernel.join_frames(*frames[framed], numbers, *framed.stack)
            return joined.view(framed.obs.dtype).reshape(numbers.shape[:-1] + framed.obs.shape)

        return map_leaves(stacked, plan, values)

    return undoing_on_error(store, read)
