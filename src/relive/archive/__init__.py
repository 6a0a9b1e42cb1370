"""Keeps the episodes that matter, however old they are."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from relive import _kernel
from relive._checkpoint import saving
from relive._checkpoint.export import Subject
from relive._checkpoint.manifest import naming_inconsistencies
from relive._checkpoint.reading import opened
from relive._util import arguments
from relive._util.casting import Array, to_array
from relive._util.closing import Closing
from relive._util.kinds import Device
from relive._util.nests import Nest
from relive.archive._collector import Collector
from relive.archive._files import attachments, read_attachments
from relive.archive._offers import checked_steps
from relive.archive._shelf import Pieces, Shelf
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotEnoughData
from relive.options import BufferOptions, StorageOptions
from relive.samplers.kept import Kept
from relive.schema import Schema
from relive.source import DrawMark, Source
from relive.views.base import Values, View

if TYPE_CHECKING:
    from typing_extensions import Unpack

_WHY_NOT = {
    "sampler": "it draws every kept step alike",
    "limit": "no add or draw of its own could be paced",
    "shared": "its ranks live in one process. Let that one collect from a shared buffer",
}


class Archive(Source[Any], Closing):
    """Keeps the best episodes that it is offered or, with no score, a random sample of them all.

    To make room the lowest go first, and of equals the oldest. A newcomer that doesn't fit without
    evicting a higher one is refused. Draws take every kept step alike, and their ids are opaque.
    In a draw a piece counts as an episode, and no sequence crosses from one to another.

    Args:
        capacity: The most steps kept. Memory is that of a buffer of twice as many.
        score: Gives an episode, a `Batch` of its steps, a finite number. By default each gets a
            random one, which makes the archive a reservoir.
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
        ring = Buffer(2 * capacity, sampler=Kept(), seed=seed, device=device, **buffer_options)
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
        if score is None and self._score and not isinstance(episode, Batch):
            episode = Batch(steps | {"weight": np.ones(len(steps["reward"]), np.float32)})
        return self._offer(episode, steps, score)

    def collect(self, buffer: Buffer) -> int:
        """Offers each whole episode that has ended there since the last call, once.

        Returns how many were kept as they came. A later one may have evicted some of those.
        """
        if not isinstance(buffer, Buffer):
            raise TypeError(f"collect takes a relive.Buffer, got {type(buffer).__name__}")
        with self._lock:
            return self._collector.offer_new(buffer, self.offer)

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
        with self._lock:
            pieces = tuple(self._shelf.pieces())
            return self._shelf.ring.__reduce__(), pieces, self._score, self._settings()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (rebuild, checkpoint), pieces, score, settings = state
        self._set_up(Shelf(rebuild(*checkpoint), Pieces(*pieces)), score, settings)

    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        if not len(self) and not self._shelf.ring._core.closed:
            raise NotEnoughData("the archive is empty")
        return self._shelf.ring._draw(view, count, beta)

    def _mark_draws(self) -> DrawMark:
        return self._shelf.ring._mark_draws()

    def _update(self, ids: Array, values: dict[str, Nest], terminated: Array | None) -> int:
        if terminated is not None:
            self._check_terminations(ids, terminated)
        with self._lock:  # an offer may be moving these steps, and would leave the update behind
            return self._shelf.ring._update(ids, values, None)

    def _never_issued(self, ids: Array) -> Array:
        return self._shelf.ring._never_issued(ids)

    def _check_terminations(self, ids: Array, terminated: Array) -> None:
        if (ids >= 0).any():
            raise ValueError("terminated: an archive's episodes have ended, and can't change")

    @property
    def _lock(self) -> threading.RLock:
        """Offers take turns with saves. A signal handler may still save during one."""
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

    def _settings(self) -> dict[str, Any]:
        return {
            "piece": self._piece,
            "has_score": self._has_score,
            "bookmarks": self._collector.to_document(),
            "random": self._rng.bit_generator.state,
        }

    def _offer(self, episode: Any, steps: Nest, score: Any) -> bool:
        if score is None and self._has_score:
            if self._score is None:
                raise ValueError("the saved archive had a score: pass it to load again, as score=")
            if (score := self._score(episode)) is None:
                raise TypeError("score must return a number, got None")
        if score is not None:
            score = _checked_score(score)
        length = len(steps["reward"])
        firsts = np.arange(0, length, self._piece or length, dtype=np.int64)
        lengths = np.minimum(length - firsts, self._piece or length)
        with self._lock:
            self._shelf.ring._core.if_built()
            scores = self._rng.random(len(firsts)) if score is None else np.full(len(firsts), score)
            return self._shelf.offer(steps, Pieces(scores, firsts, lengths))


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
