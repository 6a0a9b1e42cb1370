"""Adds that come with `next_obs=None`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relive import _kernel
from relive._schema.fields import convert_step
from relive._util.casting import Array, to_flags
from relive._util.nests import map_leaves
from relive.errors import SchemaError
from relive.ragged import take_rows
from relive.schema import FLAG_KEYS, Schema


def with_next_obs(
    schema: Schema, step: Mapping[str, Any], rows: tuple[int, ...], are_consecutive: bool
) -> tuple[dict[str, Any], Array]:
    """Returns the step with a `next_obs`, and its `ends`.

    Among consecutive steps, one without a flag leads to the next one's `obs`. A step with a flag
    is a last row, whose own `obs` stands in for the `next_obs` that it lacks.
    """
    terminated, truncated = (to_flags(name, step[name], rows) for name in FLAG_KEYS)
    is_last = np.reshape(terminated | truncated, -1)
    if not (is_last[-1] if are_consecutive else is_last.all()):
        raise SchemaError(
            "next_obs: None says that an episode ends with no final observation, so "
            f"{'the last' if are_consecutive else 'each'} step needs terminated or truncated set"
        )
    next_obs = step["obs"]
    if not is_last.all():
        fields, following = {"obs": schema.fields["obs"]}, np.arange(len(is_last)) + ~is_last
        obs = convert_step(fields, {"obs": step["obs"]}, rows)
        next_obs = map_leaves(lambda field: take_rows(obs[field], following), fields["obs"])
    ends = is_last * np.uint8(_kernel.IS_LAST | _kernel.LACKS_NEXT_OBS)
    return {**step, "next_obs": next_obs}, ends
