"""The terms in which a view tells a storage what to read."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from relive import _kernel
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.schema import Field

RowSet: TypeAlias = _kernel.RowSet
OutputKind: TypeAlias = _kernel.OutputKind
# How the kernel finds further rows from the drawn steps. With None, it finds only their windows.
RowRule: TypeAlias = _kernel.SequenceShape | _kernel.GoalRule | None


@dataclass(frozen=True)
class Output:
    """One array of a read: a field or a computed value, for each of a set of rows.

    A plan is a nest of these, and a read returns the same nest with an array for each.
    """

    rows: RowSet
    what: Field | OutputKind
    form: OutputKind = OutputKind.COLUMN  # a field's values, or its frames as they are stored
    opening: Field | None = None  # under align="arrival", the field of an episode's opening row


class Read(Protocol):
    def __call__(
        self, steps: int | Array, n_step: int, gamma: float, beta: float, rule: RowRule, /
    ) -> Nest:
        """Draws `steps` steps, or takes those ids, and returns the plan's arrays."""
