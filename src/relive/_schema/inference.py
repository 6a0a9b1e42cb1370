"""The fields that an example or a Gymnasium space stands for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relive import _kernel
from relive._schema.fields import Field, to_regular_array, with_names
from relive._schema.items import TEXT, is_text, split_rows
from relive._util.casting import FLOAT64, Array, natural_dtype, to_array
from relive._util.nests import Nest, Path, format_path, spellings_of
from relive.errors import SchemaError
from relive.ragged import Ragged


def infer_fields(path: Path, value: Any, batched: bool, ragged: Collection[str] = ()) -> Nest:
    name = format_path(path)
    if len(path) > _kernel.MAX_DEPTH:
        raise SchemaError(f"{path[0]}: nested more than {_kernel.MAX_DEPTH} deep")
    if is_space(value):
        return _fields_of_space(path, value)
    if isinstance(value, Mapping):
        for key in value.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
            if type(key) not in (str, int):
                raise SchemaError(f"{name}: expected keys of type str or int, got {key!r}")
        return {k: infer_fields((*path, k), child, batched, ragged) for k, child in value.items()}
    if is_text(value, batched) and path != ("reward",):
        return Field(path, (), TEXT, ragged=True)
    if isinstance(value, Ragged):
        return _infer_ragged(path, [value.values])
    if ragged and set(ragged) & set(spellings_of(path)):
        return _infer_ragged(path, split_rows(name, value) if batched else [value])
    if isinstance(value, tuple) and path != ("reward",):
        children = (infer_fields((*path, i), v, batched, ragged) for i, v in enumerate(value))
        return with_names(tuple(children), len(path), getattr(value, "_fields", None))
    array = to_regular_array(path, value)
    return Field(path, array.shape[batched:], _stored_dtype(path, value, array))


def _infer_ragged(path: Path, items: list[Any]) -> Field:
    """Infers a ragged field from its first item. Empty lists have no dtype, and are skipped."""
    name = format_path(path)
    for item in items:
        if not isinstance(item, list | tuple) or item:
            array = to_array(name, item)
            if not array.ndim:
                raise SchemaError(f"{name}: a ragged field needs an axis to vary, got a scalar")
            return Field(path, array.shape[1:], _stored_dtype(path, item, array), ragged=True)
    raise SchemaError(
        f"{name}: an empty list can't settle the schema. Give an empty array, or pass schema="
    )


def _stored_dtype(path: Path, value: Any, array: Array) -> np.dtype[Any]:
    """Networks take float32. But an extra may be a timestamp, which needs all of a Python float."""
    is_extra = path[0] not in ("obs", "action", "reward")
    return FLOAT64 if is_extra and array.dtype == FLOAT64 else natural_dtype(value, array)


def _fields_of_space(path: Path, space: Any) -> Nest:
    kinds = {base.__name__ for base in type(space).__mro__}
    if kinds & {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}:
        return Field(path, tuple(map(int, space.shape)), np.dtype(space.dtype))
    if kinds & {"Dict", "Tuple"}:
        return infer_fields(path, space.spaces, False)
    if kinds & {"Text", "MissionSpace"}:
        return Field(path, (), TEXT, ragged=True)
    if "Sequence" in kinds:
        return _repeated(path, _fields_of_space(path, space.feature_space))
    if "Graph" in kinds:
        parts = {"nodes": _fields_of_space((*path, "nodes"), space.node_space)}
        if space.edge_space is not None:
            parts["edges"] = _fields_of_space((*path, "edges"), space.edge_space)
            parts["edge_links"] = Field((*path, "edge_links"), (2,), np.dtype(np.int32))
        return _repeated(path, parts)
    raise SchemaError(
        f"{format_path(path)}: a {type(space).__name__} space can't be stored, since its values "
        "have no fixed form. Use a wrapper that pads or encodes it as a Box"
    )


def _repeated(path: Path, fields: Nest) -> Nest:
    """The fields of any number of such values."""
    if isinstance(fields, dict):
        return {key: _repeated(path, child) for key, child in fields.items()}
    if isinstance(fields, tuple) or fields.ragged:
        raise SchemaError(
            f"{format_path(path)}: a Sequence or a Graph can hold arrays and Dicts of them, but no "
            "Tuple, and nothing else of varying size"
        )
    return replace(fields, ragged=True)


def is_space(value: Any) -> bool:
    # By name, so that Gymnasium need not be imported.
    return any(base.__name__ == "Space" for base in type(value).__mro__)
