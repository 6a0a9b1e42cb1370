"""Adds one writer's steps to a buffer."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from relive import _kernel
from relive._core.collection_checks import Call, CollectionChecks
from relive._core.core import Core
from relive._core.last_rows import with_next_obs
from relive._core.storage import NewSteps, NoFastPath, Storage, StorageWriter
from relive._schema.fields import convert_step
from relive._util import arguments
from relive._util.casting import (
    INT64,
    Array,
    is_tensor,
    same_but_for_unit_axes,
    to_array,
    to_flags,
    to_floats,
    to_ids,
)
from relive._util.nests import Nest
from relive._util.transfer import download_nest, is_on_accelerator
from relive.errors import SchemaError
from relive.schema import FLAG_KEYS, STEP_KEYS, Schema, infer_schema, with_ragged

Method: TypeAlias = Literal["add", "add_batch", "extend"]


class Appender:
    """Holds a writer's streams, which it opens in the storage at its first add.

    An add tries `fast_path` first, and calls `write` with whatever that declines.
    """

    __slots__ = ("_checks", "_closed", "_core", "_is_own", "_streams", "_writer", "fast_path")

    def __init__(self, core: Core, is_own: bool = False) -> None:
        """The buffer's own appender writes on `core.own_streams`."""
        self.fast_path: _kernel.FastWriter | NoFastPath = NoFastPath()
        self._core, self._is_own, self._closed = core, is_own, False
        self._streams: _kernel.Streams | None = None
        self._writer: StorageWriter | None = None
        self._checks: CollectionChecks | None = None

    def write(
        self,
        method: Method,
        values: tuple[Any, ...],
        extras: dict[str, Any],
        streams: Any,
        priority: Any,
        ends: Array | None = None,
    ) -> int | Array:
        """Converts the values or says what is wrong with them. Returns what `method` does.

        `ends` is as in `NewSteps`.
        """
        self._require_open()
        core = self._core
        step = dict(zip(STEP_KEYS, values, strict=True)) | extras
        given = step  # the caller's own arrays, and not copies from a device
        if "stream" in extras or "streams" in extras:
            right, wrong = ("streams", "stream") if method == "add_batch" else ("stream", "streams")
            raise SchemaError(
                f"{wrong}: {method} takes {right}=, and an extra can't have this name"
            )
        if core.settings.device is None or core.storage is None or step["next_obs"] is None:
            step, streams, priority = download_nest((step, streams, priority))
        rows = () if method == "add" else (_count_rows(method, step["terminated"]),)
        if rows == (0,):
            _require_no_rows(step["reward"])
            return np.empty(0, INT64)
        count = math.prod(rows)
        streams = _convert_streams(method, streams, count)
        if priority is not None:
            core.settings.sampler._require_priorities("priority=")
            priority = _convert_priority(priority, count, core.settings.device)

        if step["next_obs"] is None:
            schema = core.storage.schema if core.storage else self._schema_of(step, rows)
            step, ends = with_next_obs(schema, step, rows, method == "extend")
        # Without the final observations, the checks would see bugs where there are none.
        is_checked = ends is None or not (ends & _kernel.LACKS_NEXT_OBS).any()
        if is_checked and ends is not None:  # a flag in mid-episode is followed by no reset
            is_last = (ends & _kernel.IS_LAST != 0).reshape(rows)
            given = given | {key: to_flags(key, step[key], rows) & is_last for key in FLAG_KEYS}
        call = Call(given, count, streams) if is_checked else None
        first = self._add(NewSteps(step, rows, streams, priority, ends), call)
        return np.arange(first, first + count, dtype=INT64) if rows else first

    def write_copies(self, schema: Schema, step: Nest, streams: Array, ends: Array) -> int:
        """Adds steps that were read from a buffer with this schema. Returns the first id."""
        self._require_open()
        steps = NewSteps(step, (len(ends),), streams, None, ends, are_copies=True)
        return self._add(steps, None, with_ragged(schema, self._core.settings.ragged))

    def end_episode(self, stream: int | None) -> None:
        if stream is not None:
            stream = arguments.integer("stream", stream, least=0, most=_kernel.MAX_STREAMS - 1)
        self._require_open()
        if streams := self._core.own_streams if self._is_own else self._streams:
            streams.end_episodes(stream)
        if self._checks:
            self._checks.ends_by_hand += 1

    def close(self) -> None:
        with self._core.setup_lock:
            self._closed = True
        if self._streams:
            self._streams.close()

    def _add(self, steps: NewSteps, call: Call | None, schema: Schema | None = None) -> int:
        """Without a `call` to look at, this writer's steps are never looked over again."""
        first = None if self._writer else self._begin(steps, call, schema)
        assert self._writer is not None
        if first is None:
            if self._checks and call:
                self._checks.before_add(call)
            first = self._core.waiting(partial(self._writer.write, steps))
        if self._checks and self._streams and not call:
            self._checks, self._streams.pause_at = None, arguments.MAX_COUNT
        return first

    def _schema_of(self, step: Mapping[str, Any], rows: tuple[int, ...]) -> Schema:
        examples = {key: step[key] for key in step if key not in STEP_KEYS[3:]}
        return infer_schema(examples, bool(rows), self._core.settings.ragged)

    def _begin(self, steps: NewSteps, call: Call | None, schema: Schema | None) -> int | None:
        """Opens this writer's streams.

        If the buffer has no schema yet, it also adds the steps, and returns the first id: only an
        add that succeeds settles the schema.
        """
        core = self._core
        with core.setup_lock:
            self._require_open()
            if core.storage is not None:
                if self._writer is None:  # or else another thread has just opened them
                    loaded = core.own_streams if self._is_own else None
                    opened = loaded or _kernel.Streams(core.storage.store)
                    self._bind(core.storage, opened, self._new_checks(core.storage, opened))
                return None
            core.require_own()
            schema = schema or self._schema_of(steps.step, steps.rows)
            storage = core.build(schema, convert_step(schema.fields, steps.step, steps.rows))
            opened = _kernel.Streams(storage.store)
            if (checks := self._new_checks(storage, opened)) and call:
                checks.before_add(call)
            first = storage.writer(opened).write(steps)
            core.storage = storage
            self._bind(storage, opened, checks)
            return first

    def _new_checks(self, storage: Storage, streams: _kernel.Streams) -> CollectionChecks | None:
        if not self._core.settings.check_collection:
            return None
        return CollectionChecks(storage, streams, self._core.looks)

    def _bind(
        self, storage: Storage, streams: _kernel.Streams, checks: CollectionChecks | None
    ) -> None:
        writer, self._checks = storage.writer(streams), checks
        if self._is_own:
            self._core.own_streams = streams
        self._streams, self._writer, self.fast_path = streams, writer, writer.fast_path

    def _require_open(self) -> None:
        self._core.if_built()
        if self._closed:
            raise ValueError("the writer is closed")


def _count_rows(method: Method, terminated: Any) -> int:
    # A tensor's shape is known without fetching it from its device.
    shape = (terminated if is_tensor(terminated) else to_array("terminated", terminated)).shape
    if not shape:
        raise SchemaError(
            f"terminated: {method} expects a leading axis of rows, got a scalar. "
            "Use add for a single step"
        )
    return int(shape[0])


def _require_no_rows(reward: Any) -> None:
    if (shape := to_array("reward", reward).shape)[:1] != (0,):
        raise SchemaError(f"reward: expected no rows, as in terminated, got shape {shape}")


def _convert_streams(method: Method, streams: Any, count: int) -> Array:
    if method == "add_batch" and streams is None:
        return np.arange(count, dtype=INT64)
    name, shape = ("streams", (count,)) if method == "add_batch" else ("stream", ())
    numbers = to_ids(streams, name)
    if not same_but_for_unit_axes(numbers.shape, shape):
        raise SchemaError(f"{name}: expected shape {shape}, got {numbers.shape}")
    return numbers


def _convert_priority(priority: Any, count: int, device: Any) -> Any:
    """Checks `priority=`. A tensor on the storage's device stays there, to be fetched later."""
    stays = is_on_accelerator(priority) and priority.device == device
    values = priority if stays else to_floats("priority", priority)
    shape = tuple(values.shape)
    if math.prod(shape) != 1 and not same_but_for_unit_axes(shape, (count,)):
        raise SchemaError(f"priority: expected a scalar or shape ({count},), got {shape}")
    return values
