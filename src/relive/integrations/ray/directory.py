"""The actor that has the buffer's name, and knows what must outlast a shard."""

import json
import pickle
from dataclasses import dataclass
from typing import Any

import ray
from ray.experimental import internal_kv

from relive import Schema
from relive.integrations.ray import placement

RECORDS = "relive"  # a namespace of Ray's key-value store


def shard_name(key: str, number: int) -> str:
    return f"relive-{key}-shard-{number}"


@dataclass
class _Record:
    checkpoint: str | None
    starts: list[tuple[int, str]]  # each shard's restarts, and the token of its last start
    memory: int = 0  # that each shard reserves
    settings: list[dict[str, Any]] | None = None  # of each shard, once all are up
    schema: Schema | None = None
    writers: int = 0
    saves: int = 0
    last_save: int = 0


class Directory:
    """It holds no steps, and takes no part in a draw.

    Ray may run any call twice, or after a later one. And it builds the actor anew if its process
    dies, so each change goes to the cluster's key-value store before the call returns.
    """

    def __init__(self, name: str, key: str, shards: int, checkpoint: str | None) -> None:
        self._key = key
        self._place = json.dumps([name, ray.get_runtime_context().namespace, key])
        kept = internal_kv._internal_kv_get(self._place, namespace=RECORDS)
        self._record = pickle.loads(kept) if kept else _Record(checkpoint, [(-1, "")] * shards)
        _remove_orphans()

    def place(self, first_node: str, sizes: list[int]) -> tuple[list[str], int]:
        """Each shard's node, and the first of these sizes for which all have room."""
        shards = len(self._record.starts)
        for size in sizes:
            memory = size + placement.TOKEN_BYTES
            if nodes := placement.choose_nodes(first_node, shards, memory):
                self._record.memory = memory
                self._keep()
                return nodes, memory
        raise MemoryError(
            f"{shards} shard(s) can't be placed: {placement.describe_room(memory)}. Lower the "
            "capacity, use more shards or nodes, or pass frame_stack=, compress= or scratch_dir="
        )

    def why_unplaced(self, number: int) -> str | None:
        record = self._record
        starts = record.starts[number][0] + 1
        if placement.lacks_room(shard_name(self._key, number), starts, record.memory):
            return placement.describe_room(record.memory)
        return None

    def register_start(self, number: int, token: str) -> tuple[int, str | None, dict[str, Any]]:
        """How often this shard has started before, its checkpoint, and how to start without one."""
        record = self._record
        if record.starts[number][1] != token:
            record.starts[number] = record.starts[number][0] + 1, token
            self._keep()
        settings = record.settings[number] if record.settings else {}
        return record.starts[number][0], record.checkpoint, settings

    def register_writer(self, schema: Schema) -> tuple[int, Schema]:
        """A new writer's id, and the schema: that of the first writer, if there was none."""
        record = self._record
        record.schema, record.writers = record.schema or schema, record.writers + 1
        self._keep()
        return record.writers - 1, record.schema

    def schema(self) -> Schema | None:
        return self._record.schema

    def number_save(self) -> int:
        self._record.saves += 1
        self._keep()
        return self._record.saves

    def saved(self, number: int, checkpoint: str) -> bool:
        """Returns whether shards now come back from there, and not from a later save."""
        if number > self._record.last_save:
            self._record.last_save, self._record.checkpoint = number, checkpoint
            self._keep()
        return number == self._record.last_save

    def publish(self, schema: Schema | None, settings: list[dict[str, Any]]) -> None:
        if self._record.settings is None:
            self._record.schema, self._record.settings = schema, settings
            self._keep()

    def published(self) -> tuple[str, list[dict[str, Any]] | None]:
        """The key in the shards' names, and their settings."""
        return self._key, self._record.settings

    def _keep(self) -> None:
        internal_kv._internal_kv_put(self._place, pickle.dumps(self._record), namespace=RECORDS)


def _remove_orphans() -> None:
    """A buffer that is dropped, or whose creator is killed, can't remove its own record."""
    for place in internal_kv._internal_kv_list("", namespace=RECORDS):
        name, namespace, _ = json.loads(place)
        try:
            ray.get_actor(name, namespace)
        except ValueError:
            internal_kv._internal_kv_del(place, namespace=RECORDS)
