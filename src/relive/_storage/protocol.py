"""What the rest of the library may ask of a storage, wherever it keeps its bytes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from relive import _kernel
from relive._storage.layout import FrameField
from relive._storage.memory import Files
from relive._storage.settings import Settings
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.schema import Field, Schema

RowSet: TypeAlias = _kernel.RowSet
OutputKind: TypeAlias = _kernel.OutputKind
View: TypeAlias = _kernel.SequenceShape | _kernel.GoalRule | None
Dictionaries: TypeAlias = dict[FrameField, list[bytes]]  # each as its frames


@dataclass(frozen=True)
class Output:
    """One array of a read: a field or a computed value, from the rows that a view names."""

    rows: RowSet
    what: Field | OutputKind
    form: OutputKind = OutputKind.COLUMN  # of a field: its values, or its frames as they are stored
    front: Field | None = None  # for `next_obs` in arrival rows: the leaf of `obs` for front rows


class Read(Protocol):
    def __call__(
        self, steps: int | Array, n_step: int, gamma: float, beta: float, view: View, /
    ) -> Nest:
        """Draws so many steps, or takes these ids. Returns an array for each `Output`."""


class SeparateFrames(NamedTuple):
    """A field's values as frames or items, each of which is `data[start : start + size]`."""

    data: Array
    starts: Array
    sizes: Array


class SavedSteps(NamedTuple):
    """A run of a checkpoint's steps."""

    values: dict[Field, Array | SeparateFrames]
    streams: Array
    is_first: Array
    is_last: Array
    is_cut: Array
    priorities: Array | None  # int64: the bits of each, with the sign set if it is explicit


class StreamNames(NamedTuple):
    """The numbers that streams have in a checkpoint's folder, which outlast each save."""

    of_stream: Sequence[int] = ()  # plus one, by the kernel's number, and 0 for none yet
    issued: int = 0


class FastPath(Protocol):
    """Writes a user's values as they are, or returns None, having done nothing.

    The arguments are `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, the dict of
    extras, the stream or streams, and the priority. `try_add_where` takes a mask for the streams,
    and adds the rows that it selects, of which there must be some.
    """

    def try_add(self, *arguments: Any) -> int | None: ...
    def try_add_batch(self, *arguments: Any) -> Array | None: ...
    def try_extend(self, *arguments: Any) -> Array | None: ...
    def try_add_where(self, *arguments: Any) -> Array | None: ...


class NoFastPath:
    def try_add(self, *arguments: Any) -> None:
        return None

    try_add_batch = try_extend = try_add_where = try_add


class StorageWriter(Protocol):
    """Adds steps to a storage, on the streams of one writer."""

    @property
    def fast_path(self) -> FastPath: ...

    def write(
        self,
        step: Mapping[str, Any],
        rows: tuple[int, ...],
        streams: Array,
        priorities: Any,
    ) -> int:
        """Checks, converts and adds values with the leading axes `rows`. Returns the first id.

        `priorities` is None, an array of floats, or a tensor on the storage's own device.
        """


class Storage(Protocol):
    schema: Schema
    settings: Settings
    fields: dict[str, Nest]
    frame_fields: list[FrameField]

    # What depends on where the bytes are.

    def writer(self, streams: _kernel.Streams) -> StorageWriter: ...
    def update(self, ids: Array, values: Mapping[str, Any], terminated: Array | None) -> int:
        """Rewrites the named fields of stored steps, and ends episodes where the flags are set."""

    def reader(self, plan: Callable[..., Nest], *options: Hashable) -> Read:
        """The read of `plan(storage, *options)`, a nest of `Output`. It is prepared only once.

        A read gives each field as this storage's own kind of array. Views handle those through the
        methods below.
        """

    def batch_reader(self, plan: Callable[..., Nest], *options: Hashable) -> Read:
        """As `reader`, followed by `deliver`."""

    def to_host(self, nest: Nest) -> Nest:
        """A read's arrays as NumPy arrays."""

    def deliver(self, values: Nest) -> Nest:
        """A read's arrays as the user is to get them."""

    def overwrite(self, target: Any, rows: Array, source: Array) -> None:
        """Copies a NumPy array's rows into a read's array, where the mask `rows` is set."""

    def set_rows(self, target: Any, rows: Array, source: Any) -> None:
        """`target[rows] = source`, for two arrays of reads and the indices `rows`."""

    def counts(self) -> dict[str, int]: ...
    def close(self) -> None: ...

    # Checkpoints.

    def snapshot(
        self, own: _kernel.Streams | None, names: StreamNames | None = None, pauses: bool = False
    ) -> _kernel.Snapshot:
        """The steps as they are now, until it is closed. `own` are the buffer's own streams.

        With `names` it is for an incremental save, and begins an epoch. If it `pauses`, every
        change waits, so that plain reads see the same moment.
        """

    def kernel_column(self, field: Field) -> int | None:
        """The number by which a snapshot reads a field, or None if only `export` can."""

    def export(self, fields: Sequence[Field], ids: range | Array) -> list[Array]:
        """The bytes of fields that the kernel doesn't hold, while a snapshot is open."""

    def begin_epoch(self) -> int:
        """From now on, a snapshot can tell which steps have been rewritten since."""

    def frame_bytes(self) -> int: ...
    def item_bytes(self) -> int: ...
    def dictionaries(self) -> Dictionaries: ...

    def begin_restore(
        self, first_id: int, first_slot: int, dictionaries: Dictionaries
    ) -> _kernel.Restorer:
        """For a new storage. `dictionaries` are those of frames which will come compressed."""

    def restore(self, restorer: _kernel.Restorer, steps: SavedSteps) -> None: ...

    # Ids, streams, episodes and priorities.

    def new_streams(self) -> _kernel.Streams: ...
    def size(self) -> int: ...
    def ids(self) -> Array: ...
    def drop_before(self, id: int) -> int: ...
    def clear(self) -> None: ...
    def priorities(self, ids: Array) -> Array: ...
    def update_priorities(self, ids: Array, errors: Array) -> int: ...
    def mostly_breaks(self) -> bool: ...
    def num_episodes(self) -> int: ...
    def episode_ids(self, id: int) -> Array:
        """The stored steps of the episode that holds this step."""

    def draw_episode_ids(self, count: int, replace: bool, max_steps: int) -> tuple[Array, Array]:
        """The steps of whole episodes, end to end, and the length of each episode."""

    def draw_episode_starts(self, count: int, replace: bool, max_steps: int) -> tuple[Array, Array]:
        """The same draw, but with only the first step of each episode."""

    def check_terminations(self, ids: Array, terminated: Array) -> None:
        """Raises if `update` would refuse these flags."""

    def episode_table(self) -> tuple[Array, Array, Array]:
        """The first id, the length and the return of each whole episode."""

    def ended_episodes(self, was_open: Array, since: int) -> tuple[Array, Array, int]:
        """The first ids of the whole episodes that end at one of `was_open`, or from `since` on.

        After those come the arguments with which the next call finds the ones that end later.
        """

    def cut_episodes(self, ids: Array) -> None:
        """Makes the episodes of these steps count as cut short, and so as no longer whole."""

    def save_draw_state(self) -> _kernel.SavedDrawState: ...
    def restore_draw_state(self, saved: _kernel.SavedDrawState) -> None:
        """Takes back the draws since, unless another thread has drawn meanwhile."""

    def mark_as_copy(self, number: int) -> None:
        """Gives it a random sequence of its own, which is different for each number."""

    def copy_key(self) -> int:
        """What tells a copy that is yet to draw from the others, and 0 for any other storage."""

    def files(self) -> Files:
        """What another process needs to attach to a shared storage."""
