"""The steps that the checks of a collection loop look at: stored ones, or those of a call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from relive import _kernel
from relive._core.outputs import Output, OutputKind, RowSet
from relive._core.storage import Storage
from relive._schema.fields import match_fields
from relive._util.casting import Array, is_tensor, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive.schema import Field

MAX_STEPS = 1 << 16  # whose flags one look reads
USUAL_STREAMS = 256  # a writer's streams are sought below this number, and in its present call


class Values(NamedTuple):
    """Of some steps, with a flat row for each. Ragged leaves and text are left out."""

    obs: list[Array]
    next_obs: list[Array]
    reward: Array


class RecentSteps(NamedTuple):
    """A row for each step, stream after stream, and oldest first within a stream.

    Attributes:
        follows: Whether the row before is the step before on the same stream.
        read: Fetches the values of some rows.
    """

    terminated: Array
    truncated: Array
    follows: Array
    read: Callable[[Array], Values]


def fixed_leaves(storage: Storage, name: str) -> tuple[Field, ...]:
    return tuple(field for field in leaves(storage.fields[name]) if not field.ragged)


def stored_steps(
    storage: Storage, streams: _kernel.Streams, numbers: Array, first_id: int
) -> RecentSteps | None:
    """One writer's newest steps from `first_id` on. `numbers` are some of its streams."""
    numbers = numbers[(numbers >= USUAL_STREAMS) & (numbers < _kernel.MAX_STREAMS)]
    newest = streams.newest_ids(np.append(np.arange(USUAL_STREAMS), np.unique(numbers)))
    newest = newest[newest >= first_id]
    if not len(newest):
        return None
    # Few streams are followed far back, rather than many a little, so that rare ends are found.
    depth = min(min(streams.steps_written, storage.store.size()) // len(newest) + 1, MAX_STEPS)
    back = _kernel.SequenceShape(depth - 1, 1, True, True, False)
    anchors = newest[: MAX_STEPS // depth].copy()
    found = storage.to_host(storage.reader(_plan_of_flags)(anchors, 1, 0.0, 0.0, back))
    is_own = found[0] >= first_id  # padding has a negative id
    follows = np.zeros_like(is_own)
    follows[:, 1:] = is_own[:, :-1]
    ids, terminated, truncated, is_last = (column[is_own] for column in found)

    def read(rows: Array) -> Values:
        values = storage.reader(_plan_of_values)(ids[rows], 1, 0.0, 0.0, None)
        return _flat(*storage.to_host(values))

    # A flag in mid-episode is no end, so a respawn beside it is no reset.
    return RecentSteps(terminated & is_last, truncated & is_last, follows[is_own], read)


def given_steps(
    storage: Storage, step: Mapping[str, Any], count: int, numbers: Array
) -> RecentSteps:
    """The last steps of a call that has `count` rows, on the streams `numbers`."""
    given = dict(match_fields(storage.fields, step))
    start = max(count - MAX_STEPS, 0)
    numbers = np.broadcast_to(numbers.ravel(), count)[start:]
    order = np.argsort(numbers, kind="stable")

    def column(field: Field, rows: Array) -> Array:
        value = given[field]
        if not (is_tensor(value) or isinstance(value, np.ndarray)):
            value = given[field] = field.convert(value, (count,))
        field.check_shape(tuple(value.shape), (count,))
        if value.shape[:1] != (count,):  # it has a leading axis of size 1
            value = value.reshape(count, *field.shape)
        return to_array(field.name, field.convert(value[start + order[rows]], (len(rows),)))

    def read(rows: Array) -> Values:
        return _flat(*map_leaves(lambda field: column(field, rows), _fields_read(storage)))

    flags = (storage.fields[name] for name in ("terminated", "truncated"))
    terminated, truncated = (column(flag, np.arange(len(order))).ravel() for flag in flags)
    follows = np.append(False, np.diff(numbers[order]) == 0)
    return RecentSteps(terminated, truncated, follows, read)


def _flat(obs: Nest, next_obs: Nest, reward: Array) -> Values:
    def flat(array: Array) -> Array:
        return array.reshape(len(reward), array.size // len(reward))

    return Values([flat(leaf) for leaf in obs], [flat(leaf) for leaf in next_obs], flat(reward))


def _fields_read(storage: Storage) -> Nest:
    return fixed_leaves(storage, "obs"), fixed_leaves(storage, "next_obs"), storage.fields["reward"]


def _plan_of_values(storage: Storage) -> Nest:
    return map_leaves(lambda field: Output(RowSet.FIRST, field), _fields_read(storage))


def _plan_of_flags(storage: Storage) -> Nest:
    kinds = OutputKind.ID, OutputKind.TERMINATED, OutputKind.TRUNCATED, OutputKind.IS_LAST
    return tuple(Output(RowSet.FIRST, kind) for kind in kinds)
