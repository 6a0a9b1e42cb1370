"""Batches with fixed shares of several buffers."""

import random
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from relive import _kernel
from relive._util import arguments
from relive._util.casting import Array, is_tensor, to_flags, to_ids
from relive._util.nests import Nest, leaves, map_leaves
from relive._util.prefetch import Batches, draw_ahead
from relive._util.shares import split_by_shares
from relive._util.transfer import download, is_on_accelerator, upload
from relive.archive import Archive
from relive.batch import Batch
from relive.buffer import Buffer
from relive.errors import NotEnoughData, SchemaError
from relive.ragged import concatenate, spread, take_rows
from relive.samplers.base import PrioritySampler
from relive.samplers.kept import Kept
from relive.schema import Field
from relive.views.hindsight import Hindsight
from relive.views.nstep import RewardTransform, WindowOptions
from relive.views.plans import Names, bytes_per_step, check_batch_size, field_names, max_batch_steps
from relive.views.sequences import SequenceOptions

# A mixture's ids start here, so that neither it nor a member takes the other's for its own. They
# still fit in 32 bits, which is all that JAX keeps by default.
FIRST_ID = 1 << 30


class Mixture:
    """Draws from several buffers, each with its own sampler, into one shuffled batch.

    A member gets `batch_size * share` rows, rounded up or down at random so that this is its mean.
    `batch.source` is each row's position in `members`, and `batch.local_id` is that member's own
    id. `batch.id` is opaque: hand it back to the mixture. Weights are each member's own, and there
    is a `probability` only if all members have priorities.

    Args:
        members: For each name, a buffer or an archive, and its share. Shares count relative to
            their sum. All must have the same schema, and be on the same device.
        seed: For the rounding and the order. Each member draws with its own seed.
        skip_empty: Whether the share of a member that is empty goes to the others.
    """

    # These also serve pickles that lack them.
    _first_id = 0
    _has_items = _skip_empty = False
    _known_to_fit = 0  # steps in a batch
    _branch_key = 0
    _unused_numbers: tuple[float, int] | None = None  # the random ones of a draw that failed

    def __init__(
        self,
        members: Mapping[str, tuple[Buffer | Archive, float]],
        seed: int | None = None,
        *,
        skip_empty: bool = False,
    ) -> None:
        if not isinstance(members, Mapping):
            raise TypeError('members must be a dict, such as {"demos": (demos, 0.5), ...}')
        for name, member in members.items():
            if not (
                isinstance(member, tuple | list)
                and len(member) == 2
                and isinstance(member[0], Buffer | Archive)
            ):
                raise TypeError(f"member {name!r} must be a buffer and its share, got {member!r}")
        self._names, self._first_id = list(members), FIRST_ID
        self._set_members([member for member, _ in members.values()])
        self._skip_empty = arguments.boolean("skip_empty", skip_empty)
        shares = [
            arguments.number(f"the share of {n!r}", m[1], most=1e300) for n, m in members.items()
        ]
        if not any(shares):
            raise ValueError("a mixture needs a member whose share is more than 0")
        self._bounds = _bounds_of(shares)
        self._drawn = [source for source, share in enumerate(shares) if share]
        self._prioritized = [isinstance(b.sampler, PrioritySampler) for b in self._buffers]
        self._rng = random.Random(
            None if seed is None else arguments.integer("seed", seed, 0, 2**128)
        )
        self._checked = self._check_members()

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        hindsight: Hindsight | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """As `Buffer.sample`. `beta` goes to the members that have priorities.

        Raises:
            NotEnoughData: A member whose share isn't 0 is empty or, with `skip_empty`, all are.
        """
        names = field_names(fields)

        def draw(buffer: Buffer, count: int, beta: float | None) -> Batch:
            return buffer.sample(
                count,
                n_step=n_step,
                gamma=gamma,
                beta=beta,
                hindsight=hindsight,
                reward_transform=reward_transform,
                fields=names,
            )

        return self._mix(batch_size, 1, names, beta, draw)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        cross_episodes: bool = False,
        pad: bool = True,
        align: str = "departure",
        n_step: int = 1,
        gamma: float | None = None,
        beta: float | None = None,
        reward_transform: RewardTransform | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """As `Buffer.sample_sequences`. `anchor_id` is opaque too, and `source` is `(B,)`."""
        options: dict[str, Any] = {"burn_in": burn_in, "cross_episodes": cross_episodes, "pad": pad}
        windows = WindowOptions(n_step, gamma, reward_transform, fields)
        options |= {"align": align, "n_step": n_step, "gamma": gamma}
        options |= {"reward_transform": reward_transform, "fields": windows.names}
        return self._mix(
            batch_size,
            SequenceOptions(length, burn_in, cross_episodes, pad, align, windows).shape.width,
            windows.names,
            beta,
            lambda b, count, beta: b.sample_sequences(count, length, beta=beta, **options),
        )

    def sample_padded_episodes(
        self, count: int, *, length: int | None = None, **options: Any
    ) -> Batch:
        """As `Buffer.sample_padded_episodes`. The shares are of episodes."""
        names = options["fields"] = field_names(options.get("fields"))
        return self._mix(
            arguments.integer("count", count),
            1 if length is None else arguments.integer("length", length),
            names,
            None,
            lambda b, count, _: b.sample_padded_episodes(count, length=length, **options),
        )

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        device: Any = None,
        transform: Callable[[Batch], Any] | None = None,
        **options: Any,
    ) -> Batches[Any]:
        """As `Buffer.batches`."""
        return draw_ahead(self, batch_size, prefetch, device, transform, options)

    def update(self, ids: Any, **values: Any) -> int:
        """As `Buffer.update`, with the ids of this mixture's batches."""
        self._checked = self._checked or self._check_members()
        routes = self._route(ids)
        for buffer, local in routes if "terminated" in values else ():
            if isinstance(buffer.sampler, Kept) and (local >= 0).any():
                raise ValueError("terminated: an archive's episodes have ended, and can't change")
            if storage := buffer._lazy.if_built():  # only a member can tell if its steps may end
                flags = to_flags("terminated", values["terminated"], local.shape)
                storage.check_terminations(local, flags)
        return sum(b.update(local, **values) for b, local in routes)

    def update_priorities(self, ids: Any, errors: Any) -> int:
        """As `Buffer.update_priorities`. It passes over members without priorities."""
        self._require_priorities("update_priorities")
        if is_on_accelerator(ids) or is_on_accelerator(errors):
            ids, errors = download([ids, errors])
        routes = zip(self._route(ids), self._prioritized, strict=True)
        return sum(b.update_priorities(local, errors) for (b, local), has in routes if has)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": self._members}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_members(state["_buffers"])

    def _set_members(self, members: list[Buffer | Archive]) -> None:
        self._members = members
        self._buffers = [m._shelf.ring if isinstance(m, Archive) else m for m in members]

    def _route(self, ids: Any) -> list[tuple[Buffer, Array]]:
        """Each member gets all the entries, with padding for the others' ids.

        So the first member checks all the values, before any member has changed.
        """
        ids = to_ids(ids)
        is_padding = ids == -1
        local, source = np.divmod(ids - self._first_id, len(self._buffers))
        issued = np.array([buffer.stats().added for buffer in self._buffers])
        if (unknown := ~is_padding & ((ids < self._first_id) | (local >= issued[source]))).any():
            raise ValueError(
                f"id {ids[unknown].flat[0]} was never issued by this mixture, which takes "
                "batch.id. batch.local_id is for the members"
            )
        source = np.where(is_padding, -1, source)
        return [(b, np.where(source == index, local, -1)) for index, b in enumerate(self._buffers)]

    def _mix(
        self,
        batch_size: int,
        width: int,
        names: Names,
        beta: float | None,
        draw: Callable[[Buffer, int, Any], Batch],
    ) -> Batch:
        """`width` is the steps in a row. A draw that fails leaves every member as it was."""
        size = arguments.integer("batch_size", batch_size, most=2**31)
        if beta is not None:
            self._require_priorities("beta=")
        self._checked = self._checked or self._check_members()
        saved, drawn, bounds = [], self._drawn, self._bounds
        if self._skip_empty and 0 < len(
            filled := [s for s in drawn if len(self._buffers[s])]
        ) < len(drawn):
            shares = (
                (end - start) * (s in filled) for s, (start, end) in enumerate(pairwise(bounds))
            )
            drawn, bounds = filled, _bounds_of(shares)
        for source in drawn:
            lazy = self._buffers[source]._lazy
            storage = lazy.if_built()
            if not (storage and storage.size()) and not lazy.settings.limit:  # which makes it wait
                raise NotEnoughData(f"member {self._names[source]!r} is empty")
            if storage:
                saved.append((storage, storage.save_draw_state()))
        if saved and size * width > self._known_to_fit:
            self._known_to_fit = max_batch_steps(saved[0][0], None)
            check_batch_size(size * width, bytes_per_step(saved[0][0], names))

        if saved and (key := saved[0][1].branch_key) not in (0, self._branch_key):
            # The members are in a new process, and have parted from the other copies. So must this.
            self._rng.seed(self._rng.getrandbits(64) << 64 | key)
            self._branch_key, self._unused_numbers = key, None
        numbers = self._unused_numbers or (self._rng.random(), self._rng.getrandbits(64))
        self._unused_numbers = None
        try:
            return self._draw_and_mix(size, bounds, beta, draw, *numbers)
        except BaseException:
            self._unused_numbers = numbers
            for storage, state in reversed(saved):
                storage.restore_draw_state(state)
            raise

    def _draw_and_mix(
        self,
        size: int,
        bounds: list[float],
        beta: float | None,
        draw: Callable[[Buffer, int, Any], Batch],
        fraction: float,
        seed: int,
    ) -> Batch:
        parts, counts, sources = [], [], []
        for source, count in enumerate(split_by_shares(size, bounds, fraction)):
            if count:
                own_beta = beta if self._prioritized[source] else None
                try:
                    parts.append(draw(self._buffers[source], count, own_beta)._values)
                except NotEnoughData as error:
                    raise NotEnoughData(f"member {self._names[source]!r}: {error}") from error
                counts.append(count)
                sources.append(source)

        self._checked = self._checked or self._check_members()  # of those that were waited for
        if "anchor_id" in parts[0]:
            parts = _of_one_length(parts)
        is_plain = type(parts[0]["id"]) is np.ndarray and not self._has_items
        mix = _kernel.mix if is_plain else _mix_any
        labels = [self._first_id + source for source in sources]
        values, values["source"], offsets = mix(parts, counts, (sources, labels), seed)
        if "probability" in values and not all(self._prioritized):
            del values["probability"]
        members, local = len(self._buffers), values["id"]
        values["local_id"] = local
        if "anchor_id" in values:
            values["anchor_id"] = values["anchor_id"] * members + offsets
            values["id"] = (local * members + offsets[:, None] + 1) * (local >= 0) - 1
        else:
            offsets += local * members
            values["id"] = offsets
        return Batch(values)

    def _require_priorities(self, feature: str) -> None:
        if not any(self._prioritized):
            raise ValueError(f"{feature} needs a member with priorities, and this mixture has none")

    def _check_members(self) -> bool:
        """Returns whether all have a schema by now, so that there is no need to check again."""
        known = [(n, b) for n, b in zip(self._names, self._buffers, strict=True) if b.schema]
        self._has_items = any(
            f.ragged for _, b in known if b.schema for f in leaves(b.schema.fields)
        )
        for (name, one), (other_name, other) in pairwise(known):
            both = f"members {name!r} and {other_name!r}"
            mine, theirs = (
                {f.name: f for f in leaves(b.schema.fields)} for b in (one, other) if b.schema
            )
            for field in mine | theirs:
                if mine.get(field) != theirs.get(field):
                    found = (fields.get(field, "nothing") for fields in (mine, theirs))
                    raise SchemaError(
                        f"{field}: {both} differ, with {' and '.join(map(str, found))}. Build one "
                        "with schema=other.schema, and give both the same extras"
                    )
            for field, leaf in mine.items():
                names = zip(leaf._names, theirs[field]._names, strict=False)
                if any(a and b and a != b and a in _all_names(theirs) for a, b in names):
                    raise SchemaError(f"{field}: {both} have namedtuples in different orders")
            if one.schema != other.schema:
                raise SchemaError(f"{both} are nested differently: {one.schema} and {other.schema}")
            if one._lazy.settings.device != other._lazy.settings.device:
                raise ValueError(f"{both} are on different devices")
        return len(known) == len(self._buffers)

    def __repr__(self) -> str:
        shares = (end - start for start, end in pairwise(self._bounds))
        members = (
            f"{name!r}: {share:.0%}" for name, share in zip(self._names, shares, strict=True)
        )
        return f"<Mixture of {', '.join(members)}>"


def _bounds_of(shares: Iterable[float]) -> list[float]:
    """Where each member's part of a batch begins and ends, from 0 to 1."""
    totals = list(accumulate(shares, initial=0.0))
    return [total / totals[-1] for total in totals]


def _all_names(fields: Mapping[str, Field]) -> set[str | None]:
    return {name for field in fields.values() for name in field._names}


def _of_one_length(parts: list[Nest]) -> list[Nest]:
    """Each member has padded its episodes only to the longest of its own."""
    length = max(part["id"].shape[1] for part in parts)

    def lengthened(leaf: Any) -> Any:
        if len(leaf.shape) < 2:
            return leaf
        count, width, *shape = leaf.shape
        if is_tensor(leaf):
            (longer := leaf.new_zeros(count, length, *shape))[:, :width] = leaf
            return longer
        is_own = np.broadcast_to(np.arange(length) < width, (count, length))
        return spread(leaf.reshape((count * width, *shape)), is_own)

    return [
        part
        if part["id"].shape[1] == length
        else map_leaves(lengthened, part) | {"id": lengthened(part["id"] + 1) - 1}
        for part in parts
    ]


def _mix_any(parts: list[Nest], counts: list[int], labels: tuple[list[int], ...], seed: int) -> Any:
    """As the kernel's `mix`, but also for tensors, text and ragged fields."""
    rows = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    order, *labelled = arrays = _kernel.mix(rows, counts, labels, seed)
    if is_tensor(parts[0]["id"]):
        order, *labelled = upload(arrays, parts[0]["id"].device)

    def mixed(*leaves: Any) -> Any:
        if not is_tensor(order):
            return take_rows(concatenate(*leaves), order)
        import torch

        return torch.cat(leaves).index_select(0, order)

    common = {key: nest for key, nest in parts[0].items() if all(key in part for part in parts)}
    return map_leaves(mixed, common, *parts[1:]), *labelled
