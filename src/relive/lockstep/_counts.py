"""What the device has counted, on the host."""

from relive.buffer import Stats
from relive.errors import NotEnoughData, NotStored, SchemaError
from relive.lockstep._arrays import Arrays, Tensor
from relive.lockstep._state import COUNTERS, FAULTS, State, largest_id

_MESSAGES: dict[str, tuple[type[Exception], str]] = {
    "bad_rows": (
        SchemaError,
        "rows left out, for a reward that isn't finite or a value that its field can't hold",
    ),
    "bad_errors": (ValueError, "priorities not set, for an error that is NaN or too large"),
    "unissued_ids": (ValueError, "priorities not set, for an id that was never issued"),
    "missing_ids": (NotStored, "rows of `get` left blank, for an id that isn't stored"),
    "empty_rows": (NotEnoughData, "rows of draws left blank, since no step could be drawn"),
}


def read_counts(xp: Arrays, state: State) -> dict[str, int]:
    """COUNTERS, FAULTS and the size. Those of stacked buffers, as `vmap` makes, are summed."""
    names = COUNTERS + FAULTS
    size, *parts = xp.to_host([state.size, state.counts, state.carries])
    counts, carries = (part.reshape(-1, len(names)).astype(object).sum(0) for part in parts)
    totals = counts + carries * (largest_id(xp) + 1)
    return dict(zip(names, totals, strict=True)) | {"size": int(size.sum())}


def raise_for_faults(counts: dict[str, int]) -> None:
    if found := [name for name in FAULTS if counts[name]]:
        reasons = "; ".join(f"{_MESSAGES[name][1]}: {counts[name]:,}" for name in found)
        raise _MESSAGES[found[0]][0](f"{reasons}. The buffer is intact")


def as_stats(counts: dict[str, int], state: State) -> Stats:
    ratio = counts["sampled"] / max(counts["added"], 1)
    shown = {name: counts[name] for name in (*COUNTERS, "size")}
    return Stats(**shown, replay_ratio=ratio, nbytes=sum(a.nbytes for a in arrays_in(state)))


def arrays_in(part: tuple[Tensor, ...] | Tensor | None) -> list[Tensor]:
    if isinstance(part, tuple):
        return [array for child in part for array in arrays_in(child)]
    return [] if part is None else [part]
