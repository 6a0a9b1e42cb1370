from dataclasses import dataclass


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
