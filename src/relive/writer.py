"""Writing steps: the methods that a buffer and its writers have in common."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from relive import _kernel, arguments
from relive.casting import (
    INT64,
    Array,
    is_tensor,
    same_but_for_unit_axes,
    to_array,
    to_floats,
    to_ids,
)
from relive.errors import SchemaError
from relive.pacing import when_admitted
from relive.samplers.base import require_priorities
from relive.schema import STEP_KEYS, convert_step, describe
from relive.storage.contents import Contents
from relive.storage.host import Storage
from relive.storage.interface import NoFastPath, Pen

Method: TypeAlias = Literal["add", "add_batch", "extend"]


class _NoPen(NoFastPath):
    """Stands in until a writer's first add, so that the fast path needs no test."""


class Writing:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._pen: Pen | _NoPen = _NoPen()
        self._closed = False

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> int:
        """Copies one step into the buffer, and returns its id.

        The step continues its stream's episode if the step before did not end and `obs` equals
        that step's `next_obs`. Otherwise it begins a new one.

        Raises:
            SchemaError: A value doesn't fit its field. Nothing has changed.
        """
        id = self._pen.try_add(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if id is None:
            values = obs, action, reward, next_obs, terminated, truncated
            id = int(self._convert_and_write("add", values, extras, stream, priority)[0])
        return id

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> Array:
        """Adds a step of E environments, and returns the ids, `(E,)`.

        Every value has a leading axis of E rows, and one `priority` may serve them all. `streams`
        names each row's stream, and defaults to 0 to E - 1. It equals E calls of `add`, in order,
        except that one bad row refuses them all.
        """
        ids = self._pen.try_add_batch(
            obs, action, reward, next_obs, terminated, truncated, extras, streams, priority
        )
        if ids is None:
            values = obs, action, reward, next_obs, terminated, truncated
            ids = self._convert_and_write("add_batch", values, extras, streams, priority)
        return ids

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> Array:
        """Adds T consecutive steps of one stream, and returns the ids, `(T,)`.

        Every value has a leading axis of T rows, which may span several episodes. It equals T
        calls of `add`, except that one bad row refuses them all.
        """
        ids = self._pen.try_extend(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if ids is None:
            values = obs, action, reward, next_obs, terminated, truncated
            ids = self._convert_and_write("extend", values, extras, stream, priority)
        return ids

    def end_episode(self, stream: int | None = None) -> None:
        """Ends the open episode of one stream, or of all this writer's. Its flags stay as given."""
        if stream is not None:
            stream = arguments.integer("stream", stream, least=0, most=_kernel.MAX_STREAMS - 1)
        self._require_open()
        if pen := self._own_pen():
            pen.end_episodes(stream)

    def _own_pen(self) -> Pen | None:
        return None if isinstance(self._pen, _NoPen) else self._pen

    def _convert_and_write(
        self,
        method: Method,
        values: tuple[Any, ...],
        extras: dict[str, Any],
        streams: Any,
        priority: Any,
    ) -> Array:
        self._require_open()
        step = dict(zip(STEP_KEYS, values, strict=True)) | extras
        rows = () if method == "add" else (_count_rows(method, step["terminated"]),)
        if rows == (0,):
            _require_no_rows(step["reward"])
            return np.empty(0, INT64)
        count = rows[0] if rows else 1
        streams = _convert_streams(method, streams, count)
        if priority is not None:
            require_priorities(self._contents.settings.sampler, "priority=")
            priority = _convert_priority(priority, count)

        def write(storage: Storage, pen: Pen) -> Array:
            first = pen.write(count, storage.convert(step, rows), streams, priority)
            return np.arange(first, first + count)

        contents = self._contents
        if isinstance(self._pen, _NoPen):
            with contents.binding:
                self._require_open()
                if contents.storage is None:
                    examples = {key: step[key] for key in (*STEP_KEYS[:3], *extras)}
                    schema = describe(examples, batched=bool(rows))
                    storage = contents.build(schema, convert_step(schema.fields, step, rows))
                    pen = storage.pen()
                    ids = write(storage, pen)  # only an add that succeeds settles the schema
                    contents.storage, self._pen = storage, pen
                    return ids
                if isinstance(self._pen, _NoPen):
                    self._pen = contents.storage.pen()
        return when_admitted(
            contents.settings.limit, partial(write, contents.for_draw(), self._pen)
        )

    def _require_open(self) -> None:
        self._contents.existing()
        if self._closed:
            raise ValueError("the writer is closed")


class Writer(Writing):
    """Writes to a buffer on stream numbers of its own. Get one from `Buffer.writer()`.

    Give one to each agent, thread or wrapper that collects steps, so that their episodes never
    meet. It is a context manager, and a writer that is dropped is closed.
    """

    def close(self) -> None:
        """Ends this writer's open episodes. It can't write afterwards."""
        with self._contents.binding:
            self._closed = True
        if pen := self._own_pen():
            pen.close()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Writer can't be copied or pickled: take a new one from its buffer")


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


def _convert_priority(priority: Any, count: int) -> Array:
    values = to_floats("priority", priority)
    if values.size != 1 and not same_but_for_unit_axes(values.shape, (count,)):
        raise SchemaError(f"priority: expected a scalar or shape ({count},), got {values.shape}")
    return values
