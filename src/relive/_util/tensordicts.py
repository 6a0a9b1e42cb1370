"""Arranges a batch's tensors for a TensorDict."""

from typing import Any

from relive._util.nests import Nest
from relive.errors import SchemaError

_RENAMED = {"id": "index", "weight": "priority_weight"}
_AS_COLUMNS = {"steps": "steps_to_next_obs", "is_first": "is_init"}


def with_string_keys(nest: Nest) -> Nest:
    if not isinstance(nest, dict | tuple):
        return nest
    children = nest.items() if isinstance(nest, dict) else enumerate(nest)
    return {str(key): with_string_keys(child) for key, child in children}


def as_in_torchrl(batch: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The keys that TorchRL's losses read. `shape` is that of the rows, with any axis of time."""
    now: dict[str, Any] = {}
    later: dict[str, Any] = {}

    def put(group: dict[str, Any], key: str, value: Any) -> None:
        if key in group:
            raise SchemaError(f"{key}: TorchRL's layout would have two arrays of this name")
        group[key] = value

    for key, value in batch.items():
        if not isinstance(value, dict) and value.ndim < len(shape):  # one for each sequence
            value = value[..., None].expand(shape)
        group = later if key.startswith("next_") else now
        if key in ("obs", "next_obs"):
            for name, leaf in (
                value if isinstance(value, dict) else {"observation": value}
            ).items():
                put(group, name, leaf)
        elif key in ("reward", "terminated", "truncated"):
            put(later, key, value[..., None] if value.shape == shape else value)
        elif key in _AS_COLUMNS:
            put(now, _AS_COLUMNS[key], value[..., None])
        elif key == "valid":
            put(now, "collector", {"mask": value})
        else:
            put(group, _RENAMED.get(key, key.removeprefix("next_")), value)
    put(later, "done", later["terminated"] | later["truncated"])
    put(now, "next", later)
    return now
