"""The terms in which a view tells a storage what to read."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from relive import _kernel
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.schema import Field

RowSet: TypeAlias = _kernel.RowSet
OutputKind: TypeAlias = _kernel.OutputKind
Timeline: TypeAlias = _kernel.Timeline
# The steps that a read begins from: so many from the sampler, a selection's draw, the caller's own
# draw, or mere ids.
Rows: TypeAlias = int | _kernel.SelectionDraw | _kernel.Choice | Array
# Only a read of plain rows can also take all of a selection's steps or, with None, all there are.
AnyRows: TypeAlias = Rows | _kernel.Selection | None
# How the kernel finds further rows from the drawn steps. With None, it finds only their windows.
RowRule: TypeAlias = _kernel.SequenceShape | _kernel.GoalRule | None

_FLAGS: dict[object, OutputKind] = {
    "terminated": OutputKind.TERMINATED,
    "truncated": OutputKind.TRUNCATED,
}


class Shifts(NamedTuple):
    """A list of time offsets, and what they move along."""

    timeline: Timeline
    values: tuple[int, ...]


@dataclass(frozen=True)
class Output:
    """One array of a read: a field or a computed value, for each of a set of rows.

    A plan is a nest of these, and a read returns the same nest with an array for each.
    """

    rows: RowSet
    what: Field | OutputKind
    form: OutputKind = OutputKind.COLUMN  # a field's values, or its frames as they are stored
    shifts: Shifts | None = None  # for `RowSet.OFFSET`


def stored_output(field: Field) -> Output:
    """A field of the steps that are asked for, with no window built from them."""
    return Output(RowSet.ANCHOR, stored_as(field))


def stored_as(field: Field) -> Field | OutputKind:
    """The flags lie in a row's header, and are no columns."""
    return _FLAGS.get(field.path[0], field)


class Read(Protocol):
    def __call__(
        self, steps: AnyRows, n_step: int, gamma: float, beta: float, rule: RowRule, /
    ) -> Nest:
        """Draws or takes the steps, and returns the plan's arrays."""
