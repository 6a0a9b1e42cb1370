"""Checks a call's arguments. Shapes and dtypes are refused at once, and bad values are marked."""

from typing import Any, NamedTuple

import numpy as np

from relive._schema.fields import match_fields
from relive._util import arguments
from relive._util.casting import (
    BOOL,
    FLOAT32,
    INT64,
    Array,
    cast,
    same_but_for_unit_axes,
    to_array,
    to_ids,
)
from relive.errors import BufferFull, SchemaError
from relive.lockstep._arrays import Arrays, DType, Tensor, any_in_row
from relive.lockstep._offsets import read_offsets
from relive.lockstep._priorities import MAX_ENTRIES
from relive.lockstep._reads import SequenceShape, WindowShape
from relive.lockstep._spec import FLAGS, Spec, refuse_options
from relive.lockstep._state import State, largest_id
from relive.schema import STEP_KEYS, Field
from relive.views.plans import check_batch_size
from relive.views.wanted import Offsets
from relive.views.windows import require_gamma

MAX_N_STEP = 1024  # a compiler unrolls the window
# How far float32 may round a float64 extra. That lets a log-probability pass, but no timestamp.
MAX_ROUNDING = 1e-3

_MASKS = {name: Field((name,), (), BOOL) for name in (*FLAGS, "where")}


class NewSteps(NamedTuple):
    """A step of every env, in the stored dtypes."""

    values: tuple[Tensor, ...]  # for each column
    terminated: Tensor
    truncated: Tensor
    wanted: Tensor  # the `where` mask
    kept: Tensor  # wanted, with a finite reward, and no cast lost a value
    is_aliased: bool  # whether `obs` and `next_obs` were given as the same arrays


def read_steps(
    xp: Arrays, spec: Spec, state: State, core: tuple[Any, ...], extras: dict[str, Any], where: Any
) -> NewSteps:
    """Converts the arguments of `add_batch`. `core` has the first six, in their order."""
    refuse_options([name for name in ("stream", "streams", "priority") if name in extras])
    if not spec.may_evict:
        raise BufferFull(
            'this is a copy of a buffer with when_full="raise", and a lockstep buffer can\'t tell '
            "in time whether an add evicts. To allow adds, pass capacity= to from_buffer"
        )
    step = dict(zip(STEP_KEYS, core, strict=True)) | extras
    given = [*match_fields(spec.fields, {name: step[name] for name in step if name not in FLAGS})]
    checked = [
        _convert(xp, spec, field, value, column.dtype)
        for (field, value), column in zip(given, state.columns, strict=True)
    ]
    checked += [_convert(xp, spec, _MASKS[name], step[name], xp.lib.bool) for name in FLAGS]
    *values, terminated, truncated = [array for array, _ in checked]
    # In torch, `isfinite` is twice as many operations.
    is_good = abs(values[spec.column_of["reward"]]) < np.inf
    is_good = is_good if is_good.ndim == 1 else ~any_in_row(~is_good)
    for _, lost in checked:
        if lost is not None:
            is_good = is_good & ~any_in_row(lost)
    wanted = read_mask(xp, spec, where)
    kept = is_good if where is None else wanted & is_good
    is_aliased = all(given[obs][1] is given[later][1] for obs, later in spec.compared_columns)
    return NewSteps(tuple(values), terminated, truncated, wanted, kept, is_aliased)


def read_mask(xp: Arrays, spec: Spec, where: Any) -> Tensor:
    if where is None:
        return xp.full((spec.num_envs,), True, xp.lib.bool)
    # A list of env numbers could pass for a mask.
    dtype = where.dtype if xp.is_array(where) else to_array("where", where).dtype
    if not (xp.kind(dtype) == "b" if xp.is_array(where) else dtype == BOOL):
        raise SchemaError(f"where: expected a bool for each env, got {dtype}")
    return _convert(xp, spec, _MASKS["where"], where, xp.lib.bool)[0]


def read_ids(xp: Arrays, ids: Any) -> Tensor:
    if not xp.is_array(ids):
        given = to_ids(ids)  # a `Buffer`'s ids don't wrap
        wrapped = np.where(given < 0, given, given & largest_id(xp))
        return xp.from_host(cast("ids", wrapped, xp.held_as(INT64)))
    if xp.kind(ids.dtype) != "i":
        raise SchemaError(f"ids: expected integers, got {ids.dtype}")
    return xp.astype(xp.adopt(ids), xp.integer)


def read_ids_to_get(xp: Arrays, ids: Any) -> Tensor:
    ids = read_ids(xp, ids)
    return ids if ids.ndim else ids.reshape(1)


def read_update(xp: Arrays, spec: Spec, ids: Any, errors: Any) -> tuple[Tensor, Tensor]:
    """The ids and the errors of `update_priorities`, flattened."""
    spec.sampler._require_priorities("update_priorities")
    ids = read_ids(xp, ids)
    if not xp.is_array(errors):
        errors = xp.from_host(cast("errors", to_array("errors", errors), FLOAT32))
    if xp.kind(errors.dtype) == "other":
        raise SchemaError(f"errors: expected real numbers, got {errors.dtype}")
    shape, given = tuple(ids.shape), tuple(errors.shape)
    if not same_but_for_unit_axes(shape, given):
        raise SchemaError(f"errors: expected the ids' shape {shape}, got {given}")
    ids = ids.reshape(-1)
    if len(ids) > MAX_ENTRIES:
        raise ValueError(f"an update takes at most {MAX_ENTRIES:,} ids, got {len(ids):,}")
    return ids, xp.adopt(xp.astype(errors, xp.lib.float32)).reshape(-1)


def read_batch_size(spec: Spec, batch_size: int, width: int = 1) -> int:
    count = arguments.integer("batch_size", batch_size)
    check_batch_size(count * width, spec.step_bytes)
    return count


def read_sequences(
    spec: Spec, batch_size: int, length: int, burn_in: int, cross_episodes: bool
) -> tuple[int, SequenceShape]:
    length = arguments.integer("length", length)
    burn_in = arguments.integer("burn_in", burn_in, least=0)
    shape = SequenceShape(burn_in, length, arguments.boolean("cross_episodes", cross_episodes))
    return read_batch_size(spec, batch_size, burn_in + length), shape


def read_windows(spec: Spec, n_step: int, gamma: Any, offsets: Offsets | None) -> WindowShape:
    n_step = arguments.integer("n_step", n_step, most=MAX_N_STEP)
    require_gamma(n_step, gamma)
    return WindowShape(n_step, read_offsets(spec, offsets, gamma is not None))


def read_draw(spec: Spec, batch_size: int, shape: WindowShape) -> tuple[int, WindowShape]:
    width = max([1, *[len(shift.values) for shift in shape.shifts]])
    return read_batch_size(spec, batch_size, width), shape


def read_gamma(xp: Arrays, gamma: Any) -> Any:
    if xp.is_array(gamma):
        return _read_scalar(xp, "gamma", gamma)
    return None if gamma is None else arguments.number("gamma", gamma, most=1)


def read_beta(xp: Arrays, spec: Spec, beta: Any) -> Any:
    if not xp.is_array(beta):
        return spec.sampler._exponent(beta)
    spec.sampler._require_priorities("beta=")
    return _read_scalar(xp, "beta", beta)


def as_held(xp: Arrays, field: Field, array: Array) -> Array:
    """Casts a field's values to the dtype in which the device holds them, which may be narrower."""
    result = cast(field.name, array, xp.held_as(field.dtype))
    if result.dtype != field.dtype and field.dtype.kind == "f" and field.path[0] not in STEP_KEYS:
        with np.errstate(invalid="ignore"):
            is_rounded = np.abs(result - array) > MAX_ROUNDING
        if is_rounded.any():
            raise SchemaError(
                f"{field.name}: float64 is held as float32 here, which would turn "
                f"{array[is_rounded][0]} into {float(result[is_rounded][0])}. Make the field "
                "np.float32 in the schema if that will do. Else store an offset from a start or, "
                'in JAX, call jax.config.update("jax_enable_x64", True)'
            )
    return result


def _read_scalar(xp: Arrays, name: str, value: Tensor) -> Tensor:
    """A scalar on the device, clipped to [0, 1], since a check of its range would have to wait."""
    if value.ndim or xp.kind(value.dtype) not in ("i", "f"):
        raise TypeError(f"{name} must be a number, got {value.dtype}{list(value.shape)}")
    return xp.lib.clip(xp.adopt(xp.astype(value, xp.lib.float32)), 0, 1)


def _convert(
    xp: Arrays, spec: Spec, field: Field, value: Any, dtype: DType
) -> tuple[Tensor, Tensor | None]:
    """Casts a field's value. Also returns a mask of what was lost, or None if nothing can be."""
    rows = (spec.num_envs,)
    if not xp.is_array(value):
        return xp.from_host(as_held(xp, field, field.convert(value, rows))), None
    field.check_shape(tuple(value.shape), rows)
    value = xp.adopt(value).reshape(rows + field.shape)
    if value.dtype == dtype:
        return value, None
    source, target, lib = xp.kind(value.dtype), xp.kind(dtype), xp.lib
    if source == "other" or (source == "f" and target != "f" and field.path[0] not in FLAGS):
        raise SchemaError(f"{field.name}: expected {dtype}, got {value.dtype}")
    result = xp.astype(value, dtype)
    if source == "b" or (source == target == "f" and dtype.itemsize > value.dtype.itemsize):
        return result, None
    if source == target == "f":
        return result, lib.isinf(result) & lib.isfinite(value)
    lost = xp.astype(result, value.dtype) != value
    if target == "b":
        return result, lost
    # A round trip misses a changed sign, and a cast that saturates on the way back.
    before, after = xp.astype(value, lib.float32), xp.astype(result, lib.float32)
    lost = lost | ((before < 0) != (after < 0))
    if target == "f":
        real = result if dtype.itemsize == 8 else after
        lost = lost | lib.isinf(real) | (real >= lib.iinfo(value.dtype).max + 1.0)
    return result, lost
