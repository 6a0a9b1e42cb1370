"""Makes sure that what is offered is one episode, before anything changes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from relive import _kernel
from relive._core.copying import read_stored
from relive._core.settings import Settings
from relive._core.storage import Storage
from relive._schema.fields import convert_step
from relive._util.casting import UINT8, Array, is_tensor, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.transfer import download_nest
from relive.batch import Batch
from relive.errors import SchemaError
from relive.ragged import Ragged, take_rows
from relive.schema import RESERVED, STEP_KEYS, Field, Schema, infer_schema


class Offered(NamedTuple):
    """Steps on the host, converted for the archive's schema."""

    schema: Schema
    values: dict[str, Nest]
    ends: Array  # for each step, `LACKS_NEXT_OBS` or 0

    def select(self, rows: Array) -> "Offered":
        """Distinct rows, in order."""
        if len(rows) == len(self.ends):
            return self
        values = map_leaves(lambda leaf: take_rows(leaf, rows), self.values)
        return Offered(self.schema, values, self.ends[rows])

    def first_jump(self) -> Field | None:
        """A leaf in which some step's `obs` isn't the `next_obs` of the step before."""
        nests = self.schema.fields["obs"], self.values["obs"], self.values["next_obs"]
        triples = zip(*map(leaves, nests), strict=True)
        return next((f for f, obs, later in triples if not _same(obs[1:], later[:-1])), None)

    def may_end_in_a_stand_in(self) -> bool:
        """Whether the last step's `next_obs` is its `obs`, as that of a last row is in a batch."""
        pairs = zip(leaves(self.values["obs"]), leaves(self.values["next_obs"]), strict=True)
        return all(_same(obs[-1:], later[-1:]) for obs, later in pairs)

    def require_continuity(self) -> None:
        if field := self.first_jump():
            raise SchemaError(
                f"{field.name}: the rows aren't consecutive steps, since one's obs isn't the "
                "next_obs of the one before. If that is meant, give the archive "
                "check_continuity=False"
            )


def stored_steps(
    storage: Storage, ids: Array, schema: Schema | None, settings: Settings
) -> Offered:
    values, ends = read_stored(storage, ids)
    return _converted(download_nest(values), ends & _kernel.LACKS_NEXT_OBS, schema, settings)


def checked_steps(episode: Any, schema: Schema | None, settings: Settings) -> Offered:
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

    if schema and "uses" not in schema.extras:
        values.pop("uses", None)  # its buffer has `max_uses`
    steps = _converted(values, np.zeros(shape[0], UINT8), schema, settings)
    if not np.isfinite(steps.values["reward"]).all():
        raise SchemaError("reward: expected finite values")
    may_be_last_row = isinstance(episode, Batch) and steps.may_end_in_a_stand_in()
    if may_be_last_row and "weight" in values and values["weight"][-1] == 0:
        # That is how `get` marks a last row with no next_obs. It has truncated the row before.
        steps.ends[-1] = _kernel.LACKS_NEXT_OBS
        steps.values["truncated"] = steps.values["truncated"].copy()
        steps.values["truncated"][-2:-1] = False
    elif may_be_last_row and steps.values["terminated"][-1]:
        steps.ends[-1] = _kernel.LACKS_NEXT_OBS  # so that hindsight never takes it for an outcome
    flagged = np.flatnonzero((steps.values["terminated"] | steps.values["truncated"])[:-1])
    if flagged.size and (not isinstance(episode, Batch) or steps.first_jump()):
        raise SchemaError(
            f"the episode ends at row {flagged[0]} of {shape[0]}. Offer one at a time"
        )
    if settings.check_continuity:
        steps.require_continuity()
    return steps


def _converted(values: Nest, ends: Array, schema: Schema | None, settings: Settings) -> Offered:
    extras = [name for name in values if name not in RESERVED]
    if schema is None:
        examples = {name: values[name] for name in (*STEP_KEYS[:3], *extras)}
        schema = infer_schema(examples, True, settings.ragged)
    given = {name: values[name] for name in (*STEP_KEYS, *extras)}
    converted = convert_step(schema.fields, given, ends.shape)
    return Offered(schema, map_leaves(converted.__getitem__, schema.fields), ends)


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
