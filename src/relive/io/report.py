from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """What a conversion did.

    Attributes:
        steps: The steps that were carried over.
        episodes: The episodes that those make up.
        dropped: How many rows were left out, by reason.
        notes: Whatever else was left out, assumed or noticed.
    """

    steps: int
    episodes: int
    dropped: dict[str, int]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        dropped = (f"dropped {count:,}: {reason}" for reason, count in self.dropped.items())
        return "\n".join(
            [f"{self.steps:,} steps in {self.episodes:,} episodes", *dropped, *self.notes]
        )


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


def overflow(steps: int, capacity: int) -> dict[str, int]:
    return {"the oldest steps, which the capacity doesn't hold": max(steps - capacity, 0)}
