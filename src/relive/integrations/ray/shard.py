"""The actor that holds a part of the steps."""

import os
import pickle
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import ray

from relive import (
    Batch,
    Buffer,
    NotEnoughData,
    PerEpisode,
    Prioritized,
    ReliveWarning,
    Stats,
    Writer,
)
from relive._combine import IdCodec
from relive._util.casting import Array
from relive.integrations._internal import STEP_KEYS, count_drawable, options_of, settle_schema
from relive.integrations.ray.ledger import Ledger, Recent
from relive.integrations.ray.messages import (
    ID_BITS,
    Chunk,
    Reply,
    ShardDraw,
    ShardStatus,
    split_ids,
)
from relive.views.base import Values, View

SAVES_AT_ONCE = 8  # as when a signal handler saves during a save


def shard_file(folder: str | Path, number: int) -> Path:
    return Path(folder, f"shard-{number}.relive")


class Shard:
    """Ray builds it again, with the same arguments, whenever its process dies.

    The steps are loaded at the first call. No `ping` is answered until the constructor returns,
    so a long load in there would look like a wait for memory.
    """

    def __init__(
        self, name: str, key: str, number: int, shards: int, options: dict[str, Any]
    ) -> None:
        self._name, self._key, self._number, self._shards = name, key, number, shards
        self._options, self._has_started = options, False
        self._writers: dict[int, Writer] = {}
        self._refusals: dict[int, tuple[int, Exception]] = {}  # of each open writer's last chunk
        self._updates = Recent()
        self._saves: dict[str, Future[None]] = {}
        self._last_draw: tuple[int | None, Callable[[], None]] = None, lambda: None
        self._warnings: list[str] = []

    @ray.method(concurrency_group="ping")  # type: ignore[untyped-decorator]
    def ping(self) -> None:
        """Shows that the shard is up. It has a thread of its own, and so waits for no call."""

    def call(self, method: str, used: dict[int, int], arguments: tuple[Any, ...]) -> bytes:
        """`used` says how many steps the caller took from each of some earlier draws."""
        with self._keeping_warnings():
            if not self._has_started:
                self._start()
                self._has_started = True
            for draw, steps in used.items():
                self._ledger.correct_draw(draw, steps)
            result = getattr(self, method)(*arguments)
        status = ShardStatus(
            self._restarts, self._buffer.stats().added, self._restored, self._origin
        )
        said, self._warnings = self._warnings, []
        # Ray handles one string faster than many arrays, and would make those read-only.
        return pickle.dumps(Reply(status, said, result), protocol=5)

    def describe(self) -> tuple[Any, ...]:
        return options_of(self._buffer), self._buffer.schema

    def stats(self) -> tuple[Stats, int]:
        stats = self._buffer.stats()
        stale = stats.stale_updates + self._ledger.stale
        return replace(stats, sampled=self._ledger.sampled, stale_updates=stale), self._restarts

    def begin_save(self, folder: str, incremental: bool, previous: str | None) -> str | None:
        """Starts a save. Returns a missing folder's error, since Ray logs any that is raised."""
        if folder in self._saves:
            return None
        file = shard_file(folder, self._number)
        try:
            self._ledger.save(file.with_suffix(".json"))
            if incremental and previous:
                # Its files never change, so links will do. Without them the save is a full one.
                with suppress(OSError):
                    shutil.copytree(shard_file(previous, self._number), file, copy_function=os.link)
            future = self._buffer.save(file, wait=False, incremental=incremental)
        except FileNotFoundError as error:
            return str(error)
        # A caller that has given up has removed the folder, and needs no report of that.
        future.add_done_callback(lambda done: done.exception())
        self._saves = dict([*self._saves.items(), (folder, future)][-SAVES_AT_ONCE:])
        return None

    def has_saved(self, folder: str) -> bool:
        """Whether the save has ended. It doesn't wait, so that other calls are served meanwhile."""
        if folder not in self._saves:
            raise RuntimeError(f"shard {self._number} died during the save, which is given up")
        if has_ended := self._saves[folder].done():
            self._saves[folder].result()
        return has_ended

    def receive(self, chunks: list[Chunk]) -> None:
        """Adds the new chunks. A writer sends all that await a reply, so none overtakes another."""
        refusals = []
        for chunk in chunks:
            writer_id = chunk.writer_id
            if self._ledger.admit(writer_id, chunk.number, chunk.is_last):
                self._refusals.pop(writer_id, None)
                try:
                    self._add(chunk)
                except Exception as error:
                    refusals.append(error)
                    if not chunk.is_last:
                        self._refusals[writer_id] = chunk.number, error
            elif writer_id in self._refusals and self._refusals[writer_id][0] == chunk.number:
                refusals.append(self._refusals[writer_id][1])  # the first reply may be lost
        if refusals:
            raise refusals[0]

    def draw(self, draw: int, view: View, count: int, beta: float | None) -> Values:
        """A whole batch, from the only shard."""
        self._mark(draw)
        values = self._with_global_ids(self._buffer._draw(view, count, beta))
        self._ledger.count_draw(draw, int(view.steps_in_rows(values).sum()))
        return values

    def draw_part(self, draw: int, view: View, count: int, distinct: bool, ahead: int) -> ShardDraw:
        """Its part of one batch, or of `ahead` batches that count only once they are used."""
        self._mark(draw)
        part = self._draw_part(view, count, distinct, ahead or 1)
        self._ledger.count_draw(draw, 0 if ahead else int(part.steps.sum()))
        return part

    def take_back(self, draw: int) -> None:
        """Uncounts a draw. Only the latest rewinds the random state, or a batch would repeat."""
        self._ledger.count_draw(draw, 0)
        if self._last_draw[0] == draw:
            self._last_draw[1]()

    def update(self, call: int, method: str, ids: Array, values: dict[str, Any]) -> int:
        """Every shard gets all the entries, so a bad value makes all of them refuse."""
        if call not in self._updates:  # a repeat would undo any update that came in between
            local, stale = self._own_ids(ids)
            self._updates.note(call, getattr(self._buffer, method)(local, **values))
            self._ledger.stale += stale
        return int(self._updates[call])

    def _mark(self, draw: int) -> None:
        if self._last_draw[0] != draw:
            self._last_draw = draw, self._buffer._mark_draws().undo

    def _own_ids(self, ids: Array) -> tuple[Array, int]:
        """The local ids, with -1 for others' and stale ones, and how many predate a restart."""
        number, restarts, local = split_ids(ids, self._shards)
        own = (number == self._number) & (ids >= 0)
        current = own & (restarts == self._restarts)
        return np.where(current, local, -1), int((own & ~current).sum())

    def _start(self) -> None:
        # A handle kept in the shard would keep the directory alive.
        register, token = ray.get_actor(self._name).register_start, uuid.uuid4().hex
        self._restarts, checkpoint, settings = ray.get(register.remote(self._number, token))
        while True:
            try:
                self._open(checkpoint, self._options)
                return
            except Exception as error:
                if not settings:  # this is the first start, and the buffer's creator is waiting
                    raise
                tried, checkpoint = checkpoint, ray.get(register.remote(self._number, token))[1]
                if checkpoint == tried:  # or else a newer save has just removed that one
                    self._open(None, settings)
                    self._origin = f"empty, since its load failed: {error}"
                    return

    def _open(self, checkpoint: str | None, options: dict[str, Any]) -> None:
        file = shard_file(checkpoint, self._number) if checkpoint else None
        self._buffer = Buffer.load(file, **options) if file else Buffer(**options)
        self._ledger = Ledger(self._key, stats := self._buffer.stats())
        if file:
            self._ledger.load(file.with_suffix(".json"))
        self._restored = stats.added
        self._origin = f"from {checkpoint}" if checkpoint else "empty, for want of a save"

    @contextmanager
    def _keeping_warnings(self) -> Iterator[None]:
        """Keeps relive's warnings for the next reply. Other warnings go to Ray's log as usual."""
        show = warnings.showwarning

        def keep(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if issubclass(category, ReliveWarning):
                self._warnings.append(str(message))
            else:
                show(message, category, *where)

        # `catch_warnings` would make Python repeat the others at every call.
        warnings.showwarning = keep  # type: ignore[assignment]
        try:
            yield
        finally:
            warnings.showwarning = show

    def _add(self, chunk: Chunk) -> None:
        if chunk.writer_id not in self._writers:
            self._writers[chunk.writer_id] = self._buffer.writer()
        writer = self._writers[chunk.writer_id]
        given, size = ~np.isnan(chunk.priorities), len(chunk.streams)
        bounds = {0, size, size + 1, *chunk.ends, *(np.flatnonzero(np.diff(given)) + 1).tolist()}
        try:
            if size and self._buffer.schema is None:
                settle_schema(self._buffer, chunk.schema, chunk.columns, size)
            for start, end in pairwise(sorted(bounds)):
                for stream in chunk.ends.get(start, ()):
                    writer.end_episode(stream)
                if start < size:
                    _add_rows(writer, chunk, slice(start, end), given[start])
        except Exception:
            self._writers.pop(chunk.writer_id).close()  # no window may bridge the lost steps
            raise
        if chunk.is_last:
            self._writers.pop(chunk.writer_id).close()

    def _draw_part(self, view: View, count: int, distinct: bool, batches: int) -> ShardDraw:
        buffer, sampler = self._buffer, self._buffer.sampler
        by_episode = view.draws_episodes or isinstance(sampler, PerEpisode)
        total = count_drawable(buffer, view.needs_next_obs, by_episode)
        count = min(count, total or 1) if distinct else count
        try:
            # Each batch is a draw of its own, since steps are spread out or distinct within a draw.
            # With beta = 1, weight * probability is the least probability.
            drawn = [buffer._draw(view, count, 1.0) for _ in range(batches)]
        except NotEnoughData as error:
            return ShardDraw(0, str(error))
        values = view.join(drawn, np.arange(count * batches)) if batches > 1 else drawn[0]
        steps = view.steps_in_rows(values)
        if by_episode or not isinstance(sampler, Prioritized):
            return ShardDraw(total, self._with_global_ids(values), steps)
        masses = buffer.priorities(values.get("anchor_id", values["id"])) ** sampler.alpha
        top = masses.argmax()
        whole = masses[top] / float(values["probability"][top])
        least = masses[top] * values["weight"][top]
        return ShardDraw(whole, self._with_global_ids(values), steps, masses, least)

    def _with_global_ids(self, values: Values) -> Values:
        IdCodec(self._shards, self._restarts << ID_BITS).encode(values, self._number)
        return values


def _add_rows(writer: Writer, chunk: Chunk, rows: slice, have_priorities: bool) -> None:
    columns = dict(Batch(chunk.columns)[rows])
    streams, priority = chunk.streams[rows], chunk.priorities[rows] if have_priorities else None
    if chunk.row_ends is None:
        writer.add_batch(**columns, streams=streams, priority=priority)
    else:
        values = tuple(columns.pop(key) for key in STEP_KEYS)
        writer._writer.write("add_batch", values, columns, streams, priority, chunk.row_ends[rows])
