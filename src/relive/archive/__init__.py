"""Keeps the episodes that matter, however old they are."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from multiprocessing import reduction
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from relive import _kernel
from relive._checkpoint import saving
from relive._checkpoint.export import Subject
from relive._checkpoint.manifest import naming_inconsistencies
from relive._checkpoint.reading import opened
from relive._core.copying import holds_retired_steps
from relive._util import arguments
from relive._util.casting import Array, to_array
from relive._util.closing import Closing
from relive._util.kinds import Device
from relive._util.nests import Nest
from relive._util.subclasses import added_attributes, set_attributes
from relive.archive._collector import Collector
from relive.archive._files import attachments, read_attachments
from relive.archive._offers import Offered, checked_steps, read_only, stored_steps
from relive.archive._shelf import Pieces, Shelf
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotEnoughData, ReliveError
from relive.options import BufferOptions, StorageOptions
from relive.schema import Schema
from relive.source import DrawMark, Source
from relive.views.base import Values, View

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OWN_ATTRIBUTES = (
    "_piece",
    "_score",
    "_has_score",
    "_traits",
    "_shelf",
    "_collector",
    "_rng",
    "load",
)
_WHY_NOT = {
    "sampler": "it draws every kept step alike",
    "limit": "no add or draw of its own could be paced",
    "when_full": "its scores decide what goes",
    "timeout": "it never waits",
    "max_uses": "its scores decide what goes",
    "check_collection": "the buffer that it collects from has looked the steps over",
    "in_place": "it could then keep no further episode",
    "shared": "its ranks live in one process. Let that one collect from a shared buffer",
}


class Archive(Source[Any], Closing):
    """Keeps the best episodes that it is offered or, with no score, a random sample of them all.

    To make room the lowest go first, and of equals the oldest. A newcomer that doesn't fit without
    evicting a higher one is refused. Draws take every kept step alike, and their ids are opaque.
    In a draw a piece counts as an episode, and no sequence crosses from one to another.

    Args:
        capacity: The most steps kept. Memory is that of a buffer of twice as many.
        score: Gives an episode, a read-only `Batch` of its steps, a finite number. By default each
            gets a random one, which makes the archive a reservoir.
        piece: Splits episodes into runs of at most so many steps, which are kept or evicted each by
            itself. They have their episode's score, or each a random one. A window stops at a
            piece's end, which is not a termination.
        seed: For the draws and the random scores.
        device: As in `Buffer`.
        **buffer_options: Those of `Buffer` that say how steps are kept, such as `frame_stack`.
    """

    _shelf: Shelf

    def __init__(
        self,
        capacity: int,
        *,
        score: Callable[[Batch], Any] | None = None,
        piece: int | None = None,
        seed: int | None = None,
        device: Device | None = None,
        **buffer_options: Unpack[StorageOptions],
    ) -> None:
        capacity = arguments.integer("capacity", capacity, most=_kernel.MAX_CAPACITY // 2)
        _refuse_options(buffer_options)
        ring = Buffer(2 * capacity, seed=seed, device=device, **buffer_options)
        self._set_up(Shelf(ring), score, {"piece": piece, "has_score": False, "bookmarks": {}})

    def offer(self, episode: Batch | Mapping[str, Any], score: float | None = None) -> bool:
        """Returns whether the episode is kept, or with `piece` some of it.

        `episode` has a row for each step, as from `Buffer.get_episode`. `score` takes the place of
        the archive's own.

        Raises:
            ValueError: The score isn't finite, or the rows aren't one episode. Nothing has changed.
        """
        ring = self._shelf.ring
        steps = checked_steps(episode, ring.schema, ring._core.settings)
        if score is None and self._has_score:
            if not isinstance(episode, Batch):
                episode = Batch(steps.values | {"weight": np.ones(len(steps.ends), np.float32)})
            score = self._score_of(episode)
        return self._offer(len(steps.ends), steps.select, score)

    def collect(self, buffer: Buffer, *, allow_missed: bool = False) -> int:
        """Offers each whole episode that has ended there since the last call, once.

        Returns how many were kept as they came. A later one may have evicted some of those. If
        `score` raises, the next call begins with the same episode. An episode with a step that
        `retire` has named is passed over.

        Raises:
            ReliveError: The buffer has evicted episodes before they could be offered, and
                `allow_missed` is False. All the others have been offered.
        """
        if not isinstance(buffer, Buffer):
            raise TypeError(f"collect takes a relive.Buffer, got {type(buffer).__name__}")
        allow_missed = arguments.boolean("allow_missed", allow_missed)
        with self._lock:
            self._require_changeable()
            kept, missed = self._collector.offer_new(buffer, partial(self._offer_stored, buffer))
        if missed and not allow_missed:
            raise ReliveError(
                f"collect has missed {missed:,} episode(s), whose first steps the buffer had "
                "evicted since the last call. Collect more often, give the buffer more capacity, "
                "or pass allow_missed=True"
            )
        return kept

    def adopt(self) -> None:
        """As `Buffer.adopt`: lets a process change its copy of another process's archive."""
        self._shelf.ring.adopt()

    def scores(self) -> Array:
        """The score of each kept episode or piece, lowest first."""
        with self._lock:
            return self._shelf.pieces().scores

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, as `Buffer.save` does. Draws go on meanwhile, and offers wait."""
        with self._lock:
            core, attached = (
                self._shelf.ring._core,
                attachments(self._shelf.pieces(), self._settings()),
            )
            saving.save(core, path, False, replace(Subject.of(core), attachments=attached))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        score: Callable[[Batch], Any] | None = None,
        **overrides: Unpack[BufferOptions],
    ) -> Archive:
        """Reads what `save` wrote. A file can't hold `score`, so pass it again.

        `overrides` are as in `Buffer.load`, but the capacity stays.
        """
        _refuse_options(overrides)
        if "capacity" in overrides:
            raise TypeError("a load keeps an archive's capacity: offer its episodes to a new one")
        if score is not None:  # checked here, since below its error would be blamed on the file
            arguments.function("score", score)
        archive = cls.__new__(cls)
        with opened(path) as container:
            pieces, settings = read_attachments(container)
            ring = Buffer._restore(container, dict(overrides))
            with naming_inconsistencies():
                settings |= {"random": None} if "seed" in overrides else {}
                archive._set_up(Shelf(ring, pieces), score, settings)
        return archive

    def close(self) -> None:
        """Frees the archive's memory."""
        with self._lock:
            self._shelf.ring.close()
            self._shelf = Shelf(self._shelf.ring)

    @property
    def capacity(self) -> int:
        """The most steps that it keeps."""
        return self._shelf.capacity

    @property
    def schema(self) -> Schema | None:
        """The fields of a step, or None until an episode is kept."""
        return self._shelf.ring.schema

    @property
    def num_episodes(self) -> int:
        """The number of episodes or pieces that it keeps."""
        return self._shelf.catalogue.size

    @property
    def nbytes(self) -> int:
        """The bytes held now."""
        return self._shelf.ring.nbytes + self._shelf.catalogue.nbytes

    def __len__(self) -> int:
        return self._shelf.catalogue.steps

    def __repr__(self) -> str:
        kind = "episodes" if self._piece is None else "pieces"
        steps = f"{len(self):,} of {self.capacity:,} steps"
        return f"<Archive with {steps} in {self.num_episodes:,} {kind}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._state(Buffer.__reduce__)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (rebuild, checkpoint), pieces, score, settings, *added = state  # release 0.1 added none
        self._set_up(Shelf(rebuild(*checkpoint), Pieces(*pieces)), score, settings)
        set_attributes(self, dict(*added))

    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        if not len(self) and not self._shelf.ring._core.closed:
            raise NotEnoughData("the archive is empty")
        return self._shelf.ring._draw(view, count, beta)

    def _mark_draws(self) -> DrawMark:
        return self._shelf.ring._mark_draws()

    def _update(self, ids: Array, values: dict[str, Nest]) -> int:
        with self._lock:  # an offer may be moving these steps, and would leave the update behind
            return self._shelf.ring._update(ids, values)

    def _retire(self, ids: Array) -> int:
        with self._lock:
            return self._shelf.ring._retire(ids)

    def _is_empty(self) -> bool:
        return self._shelf.ring._is_empty()

    def _never_issued(self, ids: Array) -> Array:
        return self._shelf.ring._never_issued(ids)

    @property
    def _lock(self) -> threading.RLock:
        """Offers take turns with saves. A signal handler may still save during an offer."""
        return self._shelf.ring._core.turn

    def _set_up(self, shelf: Shelf, score: Any, settings: dict[str, Any]) -> None:
        if score is not None:
            arguments.function("score", score)
        piece, seed = settings["piece"], shelf.ring._core.settings.seed
        self._piece = (
            None if piece is None else arguments.integer("piece", piece, most=shelf.capacity)
        )
        self._score, self._has_score = score, bool(score or settings["has_score"])
        self._traits = shelf.ring._traits
        self._shelf, self._collector = shelf, Collector(settings["bookmarks"])
        self._rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[1]))
        if settings.get("random"):
            self._rng.bit_generator.state = settings["random"]
        vars(self)["load"] = _refuse_to_load_in_place
        reduction.register(type(self), type(self)._reduce_for_a_process)

    def _reduce_for_a_process(self) -> tuple[Any, ...]:
        """What `multiprocessing` sends, so that a worker knows that it has only a copy."""
        return object.__new__, (type(self),), self._state(Buffer._reduce_for_a_process)

    def _state(self, reduce: Callable[[Buffer], tuple[Any, ...]]) -> tuple[Any, ...]:
        with self._lock:  # the ring is turned into bytes now, to match the pieces
            pieces, added = tuple(self._shelf.pieces()), added_attributes(self, _OWN_ATTRIBUTES)
            return reduce(self._shelf.ring)[:2], pieces, self._score, self._settings(), added

    def _settings(self) -> dict[str, Any]:
        return {
            "piece": self._piece,
            "has_score": self._has_score,
            "bookmarks": self._collector.to_document(),
            "random": self._rng.bit_generator.state,
        }

    def _require_changeable(self) -> None:
        self._shelf.ring._core.if_built()
        self._shelf.ring._core.require_own()

    def _score_of(self, episode: Batch) -> Any:
        if self._score is None:
            raise ValueError("the saved archive had a score: pass it to load again, as score=")
        if (score := self._score(read_only(episode))) is None:
            raise TypeError("score must return a number, got None")
        return score

    def _offer_stored(self, buffer: Buffer, ids: Array) -> bool:
        """Offers an episode of a buffer, and reads only the steps that the offer needs."""
        ring = self._shelf.ring
        settings = ring._core.settings
        if self._has_score and len(ids) > self.capacity and self._piece is None:
            return False
        storage = buffer._core.require()
        if holds_retired_steps(storage, ids):
            return False
        score = self._score_of(buffer.get(ids)) if self._has_score else None
        if settings.check_continuity > buffer._core.settings.check_continuity:
            stored_steps(storage, ids, ring.schema, settings).require_continuity()
        return self._offer(
            len(ids), lambda rows: stored_steps(storage, ids[rows], ring.schema, settings), score
        )

    def _offer(self, length: int, read: Callable[[Array], Offered], score: Any) -> bool:
        """`read` gives some rows of the episode. Without a score, each piece gets a random one."""
        if score is not None:
            score = _checked_score(score)
        firsts = np.arange(0, length, self._piece or length, dtype=np.int64)
        lengths = np.minimum(length - firsts, self._piece or length)
        with self._lock:
            self._require_changeable()
            before = self._rng.bit_generator.state if score is None else None
            scores = self._rng.random(len(firsts)) if score is None else np.full(len(firsts), score)
            try:
                return self._shelf.offer(read, Pieces(scores, firsts, lengths))
            except Exception:
                if before:
                    self._rng.bit_generator.state = before
                raise


def _checked_score(score: Any) -> float:
    array = to_array("score", score)
    if array.size != 1:
        raise TypeError(f"a score must be one number, got {score!r}")
    if not np.isfinite(array).all():
        raise ValueError(f"a score must be finite, got {array.item()}")
    return float(array.item())


def _refuse_options(options: Mapping[str, Any]) -> None:
    for name, reason in _WHY_NOT.items():
        if name in options:
            raise TypeError(f"an archive takes no {name}=, since {reason}")


def _refuse_to_load_in_place(*arguments: Any, **overrides: Any) -> NoReturn:
    raise TypeError("load returns a new archive: write archive = relive.Archive.load(path)")
