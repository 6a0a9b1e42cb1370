from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from relive.buffer import Buffer

MOST_LISTED = 12


@dataclass(frozen=True)
class Report:
    """What a conversion did.

    Attributes:
        steps: The steps that were carried over.
        episodes: The episodes that those make up.
        dropped: How many rows were left out, by reason.
        notes: Whatever else was left out, assumed or noticed.
        layout: The layout that was read.
        columns: For each role, such as `obs` or `terminated`, the column that it came from.
        ends: How the episodes' ends were decided.
    """

    steps: int
    episodes: int
    dropped: dict[str, int]
    notes: tuple[str, ...]
    layout: str = ""
    columns: tuple[tuple[str, str], ...] = ()
    ends: str = ""

    def __str__(self) -> str:
        dropped = (f"dropped {count:,}: {reason}" for reason, count in self.dropped.items())
        columns = ", ".join(f"{role} from {name}" for role, name in self.columns)
        facts = {"layout": self.layout, "columns": columns, "ends": self.ends}
        found = (f"{name}: {fact}" for name, fact in facts.items() if fact)
        counts = f"{self.steps:,} steps in {self.episodes:,} episodes"
        return "\n".join([counts, *found, *dropped, *self.notes])


def report(
    steps: int, episodes: int, dropped: dict[str, int], notes: Mapping[str, object]
) -> Report:
    """Keeps the reasons and notes whose value isn't zero or empty."""
    return Report(
        steps,
        episodes,
        {reason: int(count) for reason, count in dropped.items() if count},
        tuple(note for note, applies in notes.items() if applies),
    )


def listed(names: Iterable[object]) -> str:
    """For a message, which a file of 100,000 groups mustn't fill."""
    shown = [repr(name)[:60] for name in islice(names, MOST_LISTED + 1)]
    return ", ".join(shown[:MOST_LISTED] + ["..."] * (len(shown) > MOST_LISTED)) or "nothing"


def episodes_in(buffer: Buffer) -> int:
    """The buffer was filled an episode at a time, so only the oldest can lack its start."""
    stats = buffer.stats()
    if stats.added == len(buffer):
        return stats.episodes
    oldest = buffer.get_sequences([stats.added - len(buffer)], 1, fields=())
    return buffer.num_episodes + (not oldest.is_first.any())


def overflow(steps: int, capacity: int) -> dict[str, int]:
    return {"the oldest steps, which the capacity doesn't hold": max(steps - capacity, 0)}
