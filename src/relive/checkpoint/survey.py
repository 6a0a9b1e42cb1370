"""One pass over a whole checkpoint, in bounded memory, that verifies it and sums it up."""

import math
from dataclasses import dataclass, field

import numpy as np

from relive.casting import Array
from relive.checkpoint.reading import Checkpoint, group_by_stream, naming_the_file
from relive.progress import progress

MOST_KEPT = 20_000
MOST_HEAVIEST = 1000


@dataclass
class Series:
    """Exact totals of some values, and a random sample of them with their ids, for plots."""

    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    sample: Array = field(default_factory=lambda: np.empty((0, 3)))  # a random key, id, value
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def add(self, ids: Array, values: Array) -> None:
        if not len(values):
            return
        self.count, self.total = (
            self.count + len(values),
            self.total + float(values.sum(dtype=float)),
        )
        self.least, self.most = (
            min(self.least, float(values.min())),
            max(self.most, float(values.max())),
        )
        keys = self.rng.random(len(values))
        may_stay = keys < (self.sample[-1, 0] if len(self.sample) == MOST_KEPT else 1)
        if may_stay.any():
            new = np.stack([keys[may_stay], ids[may_stay], values[may_stay]], 1)
            rows = np.concatenate([self.sample, new])
            self.sample = rows[np.argsort(rows[:, 0], kind="stable")[:MOST_KEPT]]

    def summary(self) -> dict[str, float] | None:
        if not self.count:
            return None
        return {"min": self.least, "mean": self.total / self.count, "max": self.most}


class Survey:
    """Vector rewards are summed over their parts. Returns and lengths are of whole episodes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.rewards, self.returns, self.lengths, self.priorities = (Series() for _ in range(4))
        self.terminations = self.truncations = self.unflagged_ends = 0
        self.nans: dict[str, int] = {}
        self.heaviest_count = max(min(checkpoint.steps // 100, MOST_HEAVIEST), 1)
        self._heaviest, self._total_mass = np.empty(0), 0.0
        # For each stream, its episode so far. A length of -1 means that the start isn't stored.
        self._open_return = np.zeros(checkpoint.stream_count)
        self._open_length = np.full(checkpoint.stream_count, -1)
        if checkpoint.manifest.schema:
            self._read_everything()

    @property
    def heaviest_share(self) -> float:
        """The share of all draws by proportion that the `heaviest_count` top steps would get."""
        return float(self._heaviest.sum() / self._total_mass) if self._total_mass else 0.0

    def _read_everything(self) -> None:
        checkpoint = self.checkpoint
        bookkeeping, columns = checkpoint.bookkeeping(), checkpoint.columns()
        readers = checkpoint.frame_readers()
        with progress("reading", checkpoint.steps) as advance:
            for first, count in checkpoint.runs():
                ids = checkpoint.manifest.progress.first_id + first + np.arange(count)
                book = {name: column.read(count) for name, column in bookkeeping.items()}
                for leaf, column in columns.items():
                    self._count_nans(leaf.name, values := column.read(count))
                    if leaf.path == ("reward",):
                        self._add_steps(ids, book, values.reshape(count, -1).sum(1, dtype=float))
                for reader in readers:
                    data, leaf = (
                        reader.decoded(reader.read(count, with_older=False)),
                        reader.channel.obs,
                    )
                    self._count_nans(leaf.name, data.view(leaf.dtype))
                if checkpoint.has_priorities:
                    self._add_priorities(ids, book["priority"])
                advance(count)

    def _count_nans(self, name: str, values: Array) -> None:
        if values.dtype.kind == "f" and (count := int(np.count_nonzero(np.isnan(values)))):
            self.nans[name] = self.nans.get(name, 0) + count

    def _add_steps(self, ids: Array, book: dict[str, Array], rewards: Array) -> None:
        self.rewards.add(ids, rewards)
        terminated, truncated = book["terminated"], book["truncated"] & ~book["terminated"]
        self.terminations += int(terminated.sum())
        self.truncations += int(truncated.sum())
        self.unflagged_ends += int((book["is_last"] & ~terminated & ~truncated).sum())

        # A segment is the part of one episode that lies within this run.
        order, stream_starts = group_by_stream(book["stream"])
        is_first = book["is_first"][order]
        starts = np.union1d(stream_starts, np.flatnonzero(is_first))
        ends = np.append(starts[1:], len(order)) - 1
        streams, fresh = book["stream"][order[starts]], is_first[starts]
        earlier = np.where(fresh, 0, self._open_length[streams])
        lengths = np.where(earlier < 0, -1, earlier + ends + 1 - starts)
        returns = np.where(fresh, 0, self._open_return[streams]) + np.add.reduceat(
            rewards[order], starts
        )

        ended = book["is_last"][order[ends]]
        self._open_length[streams[~ended]] = lengths[~ended]
        self._open_return[streams[~ended]] = returns[~ended]
        whole = ended & (lengths > 0)
        self.returns.add(ids[order[ends[whole]]], returns[whole])
        self.lengths.add(ids[order[ends[whole]]], lengths[whole])

    def _add_priorities(self, ids: Array, priorities: Array) -> None:
        self.priorities.add(ids, priorities)
        masses = priorities[priorities > 0] ** self.checkpoint.manifest.options["sampler"].alpha
        self._total_mass += float(masses.sum())
        self._heaviest = np.sort(np.concatenate([self._heaviest, masses]))[-self.heaviest_count :]


def survey_file(path: str) -> Survey:
    with open(path, "rb") as file, naming_the_file(path):
        return Survey(Checkpoint(file))
