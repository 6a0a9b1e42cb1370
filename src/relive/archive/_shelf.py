"""Keeps pieces of episodes by rank, in a ring that knows nothing of ranks.

An evicted piece is only retired. When such steps have become many, the oldest pieces are written
again at the head, and the tail moves on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relive import _kernel
from relive._core.appender import Appender
from relive._core.copying import read_stored, steps_at_once
from relive._util.casting import Array
from relive.archive._offers import Offered
from relive.buffer import Buffer
from relive.ragged import offsets_of

# Evicted steps stay under this share of the kept ones. So a kept step is moved at most twice for
# each step evicted, and a draw rejects at most a third of its tries.
EVICTED_SHARE = 0.5


class Pieces(NamedTuple):
    scores: Array
    firsts: Array  # ids in the ring, or rows of an episode
    lengths: Array

    def steps(self) -> Array:
        """The ids or rows of all their steps."""
        shifts: Array = (self.firsts - self.offsets()).repeat(self.lengths)
        return np.add(shifts, np.arange(len(shifts)), out=shifts)

    def offsets(self) -> Array:
        """Where each would begin if they lay end to end."""
        return offsets_of(self.lengths)[:-1]


class Shelf:
    def __init__(self, ring: Buffer, kept: Pieces | None = None) -> None:
        """The ring has twice the capacity. `kept` are the pieces that it has, lowest first."""
        self.ring, self.capacity = ring, ring.capacity // 2
        ring._core.settings.check_collection = False  # the source has looked the steps over
        self.catalogue = _kernel.Catalogue()
        self._move: tuple[int, int] | None = None  # under way: (pieces, their new first id)
        if kept is not None:
            self.catalogue.replace_lowest(0, *kept)
            self._reconcile()

    def pieces(self) -> Pieces:
        """The kept pieces, lowest first. A signal handler may call this during an offer."""
        self._record_move()
        return Pieces(*self.catalogue.list())

    def offer(self, read: Callable[[Array], Offered], offered: Pieces) -> bool:
        """Returns whether any of these pieces of an episode is kept. `read` gives their rows."""
        positions, evicted = self.catalogue.plan(*offered, self.capacity)
        if not len(positions):
            return False
        admitted = Pieces(*(column[positions] for column in offered))
        steps = read(admitted.steps())
        try:
            self._compact(room=int(admitted.lengths.sum()))
            firsts = self._write(steps, admitted.lengths) + admitted.offsets()
            gone = self.catalogue.replace_lowest(evicted, *admitted._replace(firsts=firsts))
            self.ring.retire(Pieces(*gone).steps())
            self._compact(room=0)
        except BaseException:
            self._reconcile()
            raise
        return True

    def _write(self, steps: Offered, lengths: Array) -> int:
        """Appends pieces to the ring, and returns the first one's id.

        Each piece has a stream of its own, so no window or sequence leads to another piece.
        """
        first, streams = self.ring.stats().added, np.arange(len(lengths)).repeat(lengths)
        steps.ends[offsets_of(lengths)[1:] - 1] |= _kernel.IS_LAST
        starts = streams.searchsorted(np.arange(0, len(lengths), _kernel.MAX_STREAMS)).tolist()
        for start, end in zip(starts, [*starts[1:], len(streams)], strict=True):
            schema, values, ends = steps.select(np.arange(start, end))
            appender = Appender(self.ring._core)
            appender.write_copies(schema, values, streams[start:end] - streams[start], ends)
            appender.close()
        return first

    def _compact(self, room: int) -> None:
        ring, catalogue = self.ring, self.catalogue
        most = min((1 + EVICTED_SHARE) * catalogue.steps, ring.capacity - room)
        if len(ring) <= most:
            return
        storage = ring._core.require()
        at_once = steps_at_once(storage)
        while self._drop_evicted() > most:
            # With room to spare, a draw in another thread never finds the archive empty.
            oldest = Pieces(*catalogue.oldest(min(at_once, ring.capacity - len(ring))))
            steps = Offered(storage.schema, *read_stored(storage, oldest.steps()))
            self._move = len(oldest.lengths), ring.stats().added
            self._write(steps, oldest.lengths)
            self._record_move()
            self._move = None

    def _record_move(self) -> None:
        """Tells the catalogue of a move once it is written, as that may evict the old copies."""
        if self._move and self.ring.stats().added > self._move[1]:
            self.catalogue.move_oldest(*self._move)

    def _drop_evicted(self) -> int:
        """Moves the tail to the oldest kept piece, and returns the steps that the ring then has."""
        _, firsts, _ = self.catalogue.oldest(0)
        self.ring.drop_before(int(firsts[0]) if len(firsts) else self.ring.stats().added)
        return len(self.ring)

    def _reconcile(self) -> None:
        """Keeps only the pieces in both ring and catalogue, as after Ctrl-C or a failed write."""
        pieces, whole = self.pieces(), self.ring.episodes()
        self._move = None
        length_at = np.append(whole.length, 0)[whole.first_id.searchsorted(pieces.firsts)]
        is_there = np.isin(pieces.firsts, whole.first_id) & (length_at == pieces.lengths)
        catalogue = _kernel.Catalogue()
        catalogue.replace_lowest(0, *(column[is_there] for column in pieces))
        self.catalogue = catalogue
        # The ring is changed only if need be, since another process's copy refuses any change.
        drawable = self.ring.select(self.ring.ids()).ids()
        if len(strays := np.setdiff1d(drawable, Pieces(*catalogue.list()).steps(), True)):
            self.ring.retire(strays)
        if len(self.ring) and not catalogue.size:
            self.ring.clear()
