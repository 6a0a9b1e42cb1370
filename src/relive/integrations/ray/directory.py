"""The actor that has the buffer's name, and knows what must outlast a shard."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from relive import Schema


def shard_name(key: str, number: int) -> str:
    return f"relive-{key}-shard-{number}"


@dataclass
class _Record:
    checkpoint: str | None
    starts: list[tuple[int, str]]  # each shard's restarts, and the token of its last start
    settings: list[dict[str, Any]] | None = None  # of each shard, once all are up
    schema: Schema | None = None
    writers: int = 0
    saves: int = 0
    last_save: int = 0


class Directory:
    """It holds no steps, and takes no part in a draw.

    Ray may run any call twice, or after a later one. And it builds the actor anew, on the same
    node, if its process dies. So each change goes to a file there before the call returns.
    """

    def __init__(self, key: str, shards: int, checkpoint: str | None, memory: int) -> None:
        context = ray.get_runtime_context()
        self._key, self._memory = key, memory
        self._file = Path(context.get_temp_dir(), context.get_session_name(), f"relive-{key}")
        self._record = _Record(checkpoint, [(-1, "")] * shards)
        if self._file.exists():
            self._record = pickle.loads(self._file.read_bytes())

    def memory(self) -> int:
        """The bytes that each shard reserves."""
        return self._memory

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

    def remove_file(self) -> None:
        self._file.unlink(missing_ok=True)

    __ray_shutdown__ = remove_file  # Ray calls this when the last handle is dropped

    def _keep(self) -> None:
        """The file must outlast this process but not the machine, so it isn't synced."""
        partial = self._file.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(self._record))
        partial.replace(self._file)
