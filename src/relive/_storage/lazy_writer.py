"""The working part of a writer, which binds to the storage at its first add."""

import math
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from relive import _kernel
from relive._schema.fields import convert_step
from relive._storage.collection_checks import FIRST_CHECK, CollectionChecks
from relive._storage.lazy import LazyStorage
from relive._storage.protocol import FastPath, NoFastPath, Storage, StorageWriter
from relive._util import arguments
from relive._util.casting import (
    INT64,
    Array,
    is_tensor,
    same_but_for_unit_axes,
    to_array,
    to_floats,
    to_ids,
)
from relive._util.transfer import download_nest, is_on_accelerator
from relive._util.waiting import wait_for_rate_limit
from relive.errors import SchemaError
from relive.samplers.base import require_priorities
from relive.schema import STEP_KEYS, infer_schema

Method: TypeAlias = Literal["add", "add_batch", "extend"]


class LazyWriter:
    """An add tries `fast_path` first, and calls `write` with whatever that declines."""

    __slots__ = ("_checks", "_closed", "_lazy", "_writer", "fast_path", "streams")

    def __init__(self, lazy: LazyStorage) -> None:
        self.fast_path: FastPath = NoFastPath()
        self.streams: _kernel.Streams | None = None
        self._lazy = lazy
        self._writer: StorageWriter | None = None
        self._closed = False
        self._checks = CollectionChecks(lazy.warnings)

    def bind(self, storage: Storage, streams: _kernel.Streams) -> StorageWriter:
        writer = storage.writer(streams)
        streams.pause_at = FIRST_CHECK
        self.streams, self._writer, self.fast_path = streams, writer, writer.fast_path
        return writer

    def write(
        self,
        method: Method,
        values: tuple[Any, ...],
        extras: dict[str, Any],
        streams: Any,
        priority: Any,
    ) -> Array:
        """Converts the values or says what is wrong with them, and returns the new ids."""
        self._require_open()
        lazy = self._lazy
        step = dict(zip(STEP_KEYS, values, strict=True)) | extras
        next_obs = step["next_obs"]  # the caller's own, and not a copy from a device
        if "stream" in extras or "streams" in extras:
            right, wrong = ("streams", "stream") if method == "add_batch" else ("stream", "streams")
            raise SchemaError(
                f"{wrong}: {method} takes {right}=, and an extra can't have this name"
            )
        if lazy.settings.device is None or lazy.storage is None:
            step, streams, priority = download_nest((step, streams, priority))
        rows = () if method == "add" else (_count_rows(method, step["terminated"]),)
        if rows == (0,):
            _require_no_rows(step["reward"])
            return np.empty(0, INT64)
        count = rows[0] if rows else 1
        streams = _convert_streams(method, streams, count)
        if priority is not None:
            require_priorities(lazy.settings.sampler, "priority=")
            priority = _convert_priority(priority, count, lazy.settings.device)

        def write_with(writer: StorageWriter) -> Array:
            first = writer.write(step, rows, streams, priority)
            return np.arange(first, first + count, dtype=INT64)

        if (writer := self._writer) is None:
            with lazy.setup_lock:
                self._require_open()
                if lazy.storage is None:
                    examples = {key: step[key] for key in (*STEP_KEYS[:3], *extras)}
                    schema = infer_schema(examples, bool(rows), lazy.settings.ragged)
                    storage = lazy.build(schema, convert_step(schema.fields, step, rows))
                    own_streams = storage.new_streams()
                    ids = write_with(storage.writer(own_streams))
                    lazy.storage = storage  # only an add that succeeds settles the schema
                    self.bind(storage, own_streams)
                    self._checks.after_add(storage, own_streams, next_obs)
                    return ids
                writer = self._writer or self.bind(lazy.storage, lazy.storage.new_streams())
        ids = wait_for_rate_limit(lazy.settings.limit, partial(write_with, writer))
        if self.streams:
            self._checks.after_add(lazy.require(), self.streams, next_obs)
        return ids

    def end_episode(self, stream: int | None) -> None:
        if stream is not None:
            stream = arguments.integer("stream", stream, least=0, most=_kernel.MAX_STREAMS - 1)
        self._require_open()
        if self.streams:
            self.streams.end_episodes(stream)

    def close(self) -> None:
        with self._lazy.setup_lock:
            self._closed = True
        if self.streams:
            self.streams.close()

    def _require_open(self) -> None:
        self._lazy.if_built()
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
    """A tensor on the storage's device is fetched later, with all else that the kernel needs."""
    stays = is_on_accelerator(priority) and priority.device == device
    values = priority if stays else to_floats("priority", priority)
    shape = tuple(values.shape)
    if math.prod(shape) != 1 and not same_but_for_unit_axes(shape, (count,)):
        raise SchemaError(f"priority: expected a scalar or shape ({count},), got {shape}")
    return values
