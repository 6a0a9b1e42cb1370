"""Makes sure that what is offered is one episode, before anything changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relive._core.settings import Settings
from relive._schema.fields import convert_step
from relive._util.casting import Array, is_tensor, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.transfer import download_nest
from relive.batch import Batch
from relive.errors import SchemaError
from relive.ragged import Ragged, take_rows
from relive.schema import RESERVED, STEP_KEYS, Schema, infer_schema


def checked_steps(episode: Any, schema: Schema | None, settings: Settings) -> dict[str, Nest]:
    """The episode's fields, as a buffer's own `get` would give them on the host."""
    if not isinstance(episode, Mapping):
        raise TypeError(f"an episode is a Batch, or a dict of arrays, got {type(episode).__name__}")
    if missing := [name for name in STEP_KEYS if name not in episode]:
        raise SchemaError(f"{missing[0]}: the episode lacks it. Read episodes without fields=")
    if "valid" in episode:
        raise SchemaError("this is a batch of sequences. An episode has a row for each step")
    values = download_nest(dict(episode))
    if (to_array("steps", values.get("steps", 1)) > 1).any():
        raise SchemaError(
            "steps: the rows are windows of several steps. Read episodes without n_step"
        )
    shape = to_array("terminated", values["terminated"]).shape
    if not shape or not shape[0]:
        raise SchemaError(f"terminated: expected a row for each of some steps, got shape {shape}")

    extras = [name for name in values if name not in RESERVED]
    if schema is None:
        examples = {name: values[name] for name in (*STEP_KEYS[:3], *extras)}
        schema = infer_schema(examples, True, settings.ragged)
    given = {name: values[name] for name in (*STEP_KEYS, *extras)}
    steps: dict[str, Nest] = map_leaves(
        convert_step(schema.fields, given, shape[:1]).__getitem__, schema.fields
    )
    if not np.isfinite(steps["reward"]).all():
        raise SchemaError("reward: expected finite values")
    if (ends := np.flatnonzero((steps["terminated"] | steps["truncated"])[:-1])).size:
        raise SchemaError(f"the episode ends at row {ends[0]} of {shape[0]}. Offer one at a time")
    for field, obs, next_obs in zip(
        *map(leaves, (schema.fields["obs"], steps["obs"], steps["next_obs"])), strict=True
    ):
        if settings.check_continuity and not _same(obs[1:], next_obs[:-1]):
            raise SchemaError(
                f"{field.name}: the rows aren't consecutive steps, since one's obs isn't the "
                "next_obs of the one before. If that is meant, give the archive "
                "check_continuity=False"
            )
    return steps


def select_steps(steps: Nest, rows: Array) -> Nest:
    """Distinct rows, in order."""
    if len(rows) == len(steps["reward"]):
        return steps
    return map_leaves(lambda leaf: take_rows(leaf, rows), steps)


def read_only(episode: Batch) -> Batch:
    """For a score function, which must not change the arrays that are about to be kept."""

    def protected(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return Ragged(protected(leaf.values), protected(leaf.offsets), leaf.shape)
        if not isinstance(leaf, np.ndarray):
            return leaf.clone() if is_tensor(leaf) else leaf  # a tensor can't be made read-only
        view = leaf.view()
        view.flags.writeable = False
        return view

    return Batch(map_leaves(protected, dict(episode)))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and one.dtype != object:  # by bytes, as a buffer compares
        return bool(one.tobytes() == other.tobytes())
    return Batch({"obs": one}) == Batch({"obs": other})
