"""What writers and views may ask of a storage, wherever it keeps its bytes."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from relive import _kernel
from relive.casting import Array
from relive.nests import Nest
from relive.schema import Field

Rows: TypeAlias = _kernel.Rows
Quantity: TypeAlias = _kernel.Quantity
View: TypeAlias = _kernel.SequenceShape | _kernel.GoalRule | None


@dataclass(frozen=True)
class Take:
    """One array of a read: a field or a computed quantity, from the rows that a view names."""

    rows: Rows
    what: Field | Quantity
    form: Quantity = Quantity.COLUMN  # of a field: its values, or its frames as they are stored


class Read(Protocol):
    def __call__(
        self, steps: int | Array, n_step: int, gamma: float, beta: float, view: View, /
    ) -> Nest:
        """Draws so many steps, or takes these ids. Returns an array for each `Take`."""


class Pen(Protocol):
    """A writer's hold on a storage, which knows the writer's streams.

    The `try_` methods take `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, the
    dict of extras, the stream or streams, and the priority. They return None, having done nothing,
    if a value needs converting first. `write` takes converted values. `marks`, `streams` and
    `renumber` serve checkpoints.
    """

    def try_add(self, *arguments: Any) -> int | None: ...
    def try_add_batch(self, *arguments: Any) -> Array | None: ...
    def try_extend(self, *arguments: Any) -> Array | None: ...
    def write(
        self,
        count: int,
        leaves: list[Any],
        streams: Array,
        priorities: Array | None,
        marks: Array | None = None,
    ) -> int: ...
    def streams(self) -> list[tuple[int, int, bool]]: ...
    def renumber(self, streams: list[tuple[int, int, bool]], /) -> None: ...
    def end_episodes(self, stream: int | None) -> None: ...
    def close(self) -> None: ...


class NoFastPath:
    def try_add(self, *arguments: Any) -> None:
        return None

    try_add_batch = try_extend = try_add


class ConvertingPen(NoFastPath):
    """The base of pens that have work to do in Python before the kernel's pen takes a step."""

    def __init__(self, pen: Pen) -> None:
        self._pen = pen

    def streams(self) -> list[tuple[int, int, bool]]:
        return self._pen.streams()

    def renumber(self, streams: list[tuple[int, int, bool]], /) -> None:
        self._pen.renumber(streams)

    def end_episodes(self, stream: int | None) -> None:
        self._pen.end_episodes(stream)

    def close(self) -> None:
        self._pen.close()
