"""One pass over a whole checkpoint, in bounded memory, that verifies it and sums it up."""

import math
from dataclasses import dataclass, field

import numpy as np

from relive._checkpoint.frames import Entries
from relive._checkpoint.members import IS_CUT
from relive._checkpoint.reading import Checkpoint, group_by_stream
from relive._schema.items import TEXT, decode_texts
from relive._util.casting import Array
from relive._util.progress import progress
from relive.ragged import offsets_of
from relive.schema import Field

MAX_SAMPLE = 20_000
MAX_TOP = 1000
MAX_TEXTS = 3


@dataclass
class Distribution:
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
        self.count += len(values)
        self.total += float(values.sum(dtype=float))
        self.least = min(self.least, float(values.min()))
        self.most = max(self.most, float(values.max()))
        keys = self.rng.random(len(values))
        may_stay = keys < (self.sample[-1, 0] if len(self.sample) == MAX_SAMPLE else 1)
        if may_stay.any():
            new = np.stack([keys[may_stay], ids[may_stay], values[may_stay]], 1)
            rows = np.concatenate([self.sample, new])
            self.sample = rows[np.argsort(rows[:, 0], kind="stable")[:MAX_SAMPLE]]

    def as_dict(self) -> dict[str, float] | None:
        if not self.count:
            return None
        return {"min": self.least, "mean": self.total / self.count, "max": self.most}


class Summary:
    """A checkpoint's statistics. A vector reward counts as the sum of its parts."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.rewards, self.priorities = Distribution(), Distribution()
        self.returns, self.lengths = Distribution(), Distribution()  # of whole episodes
        self.terminations = self.truncations = self.unflagged_ends = 0
        self.nans: dict[str, int] = {}
        self.texts: dict[str, list[str]] = {}  # the first few different texts of each field
        self.top_count = max(min(checkpoint.steps // 100, MAX_TOP), 1)
        self._top_masses, self._total_mass = np.empty(0), 0.0
        # For each stream, its episode so far. A length of -1 means that the start isn't stored.
        self._open_return = np.zeros(checkpoint.stream_count)
        self._open_length = np.full(checkpoint.stream_count, -1, np.int64)
        if checkpoint.manifest.schema:
            self._read_everything()

    @property
    def top_share(self) -> float:
        """The share of proportional draws that would go to the `top_count` likeliest steps."""
        return float(self._top_masses.sum() / self._total_mass) if self._total_mass else 0.0

    def _read_everything(self) -> None:
        checkpoint = self.checkpoint
        readers, item_readers = checkpoint.frame_readers(), checkpoint.item_readers()
        with progress("reading", checkpoint.steps) as advance:
            for first, count, links, columns in checkpoint.runs(item_readers, with_older=False):
                ids = checkpoint.manifest.state.first_id + first + np.arange(count, dtype=np.int64)
                for leaf, values in columns.items():
                    self._count_nans(leaf.name, values)
                    if leaf.path == ("reward",):
                        self._add_steps(ids, links, values.reshape(count, -1).sum(1, dtype=float))
                for reader in readers:
                    data = reader.decoded(reader.read(count, with_older=False))
                    self._count_nans(reader.framed.obs.name, data.view(reader.framed.obs.dtype))
                for items in item_readers:
                    self._add_items(items.items.obs, items.read(count, with_older=False))
                if checkpoint.has_priorities:
                    self._add_priorities(ids, links["priority"])
                advance(count)

    def _add_items(self, leaf: Field, items: Entries) -> None:
        if leaf.dtype != TEXT:
            self._count_nans(leaf.name, items.data.view(leaf.dtype))
        elif len(seen := self.texts.get(leaf.name, [])) < MAX_TEXTS:
            texts = decode_texts(items.data, offsets_of(items.sizes), (-1,))
            self.texts[leaf.name] = list(dict.fromkeys([*seen, *texts]))[:MAX_TEXTS]

    def _count_nans(self, name: str, values: Array) -> None:
        if values.dtype.kind == "f" and (count := int(np.count_nonzero(np.isnan(values)))):
            self.nans[name] = self.nans.get(name, 0) + count

    def _add_steps(self, ids: Array, links: dict[str, Array], rewards: Array) -> None:
        self.rewards.add(ids, rewards)
        terminated, truncated = links["terminated"], links["truncated"] & ~links["terminated"]
        self.terminations += int(terminated.sum())
        self.truncations += int(truncated.sum())
        self.unflagged_ends += int((links["is_last"] & ~terminated & ~truncated).sum())

        # `starts` and `ends` bound the part of each episode that lies within this run.
        order, stream_starts = group_by_stream(links["stream"])
        is_first = links["is_first"][order]
        starts = np.union1d(stream_starts, np.flatnonzero(is_first))
        ends = np.append(starts[1:], len(order)) - 1
        streams, fresh = links["stream"][order[starts]], is_first[starts]
        earlier = np.where(fresh, 0, self._open_length[streams])
        lengths = np.where(earlier < 0, -1, earlier + ends + 1 - starts)
        returns = np.add.reduceat(rewards[order], starts)
        returns += np.where(fresh, 0, self._open_return[streams])

        ended = links["is_last"][order[ends]]
        self._open_length[streams[~ended]] = lengths[~ended]
        self._open_return[streams[~ended]] = returns[~ended]
        whole = ended & (lengths > 0) & ~links[IS_CUT][order[ends]]
        if self.checkpoint.manifest.is_archive and "is_retired" in links:
            whole &= ~links["is_retired"][order[ends]]  # an archive retires what it evicts
        self.returns.add(ids[order[ends[whole]]], returns[whole])
        self.lengths.add(ids[order[ends[whole]]], lengths[whole])

    def _add_priorities(self, ids: Array, priorities: Array) -> None:
        self.priorities.add(ids, priorities)
        masses = priorities[priorities > 0] ** self.checkpoint.manifest.options["sampler"].alpha
        self._total_mass += float(masses.sum())
        self._top_masses = np.sort(np.concatenate([self._top_masses, masses]))[-self.top_count :]
