"""Batches with fixed shares of several sources."""

import random
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from relive import _kernel, _migrations
from relive._combine import IdCodec, bounds_of, split_by_shares
from relive._schema.fields import first_difference
from relive._util import arguments
from relive._util.casting import INT64, Array
from relive._util.kinds import Kind
from relive._util.nests import Nest
from relive.errors import NotEnoughData, SchemaError
from relive.schema import STEP_KEYS, Schema
from relive.source import DrawMark, Source, Traits
from relive.views.base import Values, View

# A mixture's ids begin halfway from where its members' begin to this one, so that neither takes
# the other's for its own. They still fit in 32 bits, which is all that JAX keeps by default.
LARGEST_ID = 1 << 31

Routes: TypeAlias = list[tuple[Source[Any], Array]]  # each member, and its own ids


class Mixture(Source[Kind]):
    """Draws from several sources, each with its own sampler, into one shuffled batch.

    A member gets `batch_size * share` rows, rounded up or down at random so that this is its mean.
    In a draw of episodes, the shares are of episodes. `batch.source` is each row's position in
    `members`, and `batch.local_id` is that member's own id. `batch.id` and `anchor_id` are opaque:
    hand them back to the mixture.

    Weights are each member's own. `beta` and `update_priorities` pass over the members without
    priorities, and a batch has `probability` only if there are none such. A draw raises
    `NotEnoughData` if a member with a share is empty.

    Args:
        members: For each name, a source and its share. Shares count relative to their sum. All
            members must be on one device, and have the same schema, but for extras that each draw
            leaves out by `fields=`.
        seed: For the rounding and the order. Each member draws with its own seed.
        skip_empty: Whether the share of a member that is empty goes to the others.
    """

    def __init__(
        self,
        members: Mapping[str, tuple[Source[Kind], float]],
        seed: int | None = None,
        *,
        skip_empty: bool = False,
    ) -> None:
        if not isinstance(members, Mapping):
            raise TypeError('members must be a dict, such as {"demos": (demos, 0.5), ...}')
        shares = []
        for name, member in members.items():
            is_pair = isinstance(member, tuple | list) and len(member) == 2
            if not (is_pair and isinstance(member[0], Source)):
                raise TypeError(f"member {name!r} must be a buffer and its share, got {member!r}")
            shares.append(arguments.number(f"the share of {name!r}", member[1], most=1e300))
        if not any(shares):
            raise ValueError("a mixture needs a member whose share is more than 0")
        self._names, self._members = list(members), [source for source, _ in members.values()]
        self._bounds = bounds_of(shares)
        self._drawn = [number for number, share in enumerate(shares) if share]
        self._skip_empty = arguments.boolean("skip_empty", skip_empty)
        self._first_id = (max(m._traits.first_id for m in self._members) + LARGEST_ID) // 2
        self._rng = random.Random(
            None if seed is None else arguments.integer("seed", seed, 0, 2**128)
        )
        self._copy_key = 0  # of the members, when the generator was last seeded
        # The random numbers of a draw that was taken back, which the next draw uses.
        self._unused_numbers: tuple[float, int] | None = None
        if sum(self._members[number]._traits.is_queue for number in self._drawn) > 1:
            raise ValueError(
                "a mixture can draw from only one queue: while it waited for a second, adds would "
                "evict the steps that it had taken from the first"
            )
        self._set_up()
        self._check_members()

    @property
    def schema(self) -> Schema | None:
        """The fields that all members have, or None until one of them has a step."""
        self._check_members()
        return self._schema

    def __len__(self) -> int:
        return sum(map(len, self._members))

    def __repr__(self) -> str:
        shares = zip(self._names, self._shares(), strict=True)
        return f"<Mixture of {', '.join(f'{name!r}: {share:.0%}' for name, share in shares)}>"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.mixture(state))
        self._set_up()

    def _set_up(self) -> None:
        """Derives what follows from the members."""
        traits = [member._traits for member in self._members]
        self._traits = Traits(
            takes_priorities=any(one.takes_priorities for one in traits),
            gives_probability=all(one.gives_probability for one in traits),
            device=traits[0].device,
            waits_for_steps=any(one.waits_for_steps for one in traits),
            first_id=self._first_id,
            counts_uses=any(one.counts_uses for one in traits),
            is_queue=any(one.is_queue for one in traits),
            gives_uses=all(one.gives_uses for one in traits),
        )
        # A queue draws last. If another member then failed, adds might have evicted its rows.
        self._turns = sorted(range(len(traits)), key=lambda number: traits[number].is_queue)
        self._codec = IdCodec(len(traits), self._first_id)
        self._schema: Schema | None = None
        self._field_bytes: dict[str, int] = {}
        self._unshared: dict[str, str] = {}  # the extras in which members differ, and how
        self._all_checked = False
        self._last_numbers: tuple[float, int] | None = None  # of the latest draw

    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        self._check_view(view)
        bounds = self._bounds_for_a_draw()
        view.check_size(count, self._field_bytes)
        undo, copy_key = self._mark_draws()
        if copy_key not in (0, self._copy_key):
            # The members are copies in a new process, and draw differently there. So must this.
            self._rng.seed(self._rng.getrandbits(64) << 64 | copy_key)
            self._copy_key, self._unused_numbers = copy_key, None
        numbers = self._unused_numbers or (self._rng.random(), self._rng.getrandbits(64))
        self._unused_numbers, self._last_numbers = None, numbers
        try:
            counts = split_by_shares(count, bounds, numbers[0])
            parts: list[Values] = [{}] * len(counts)
            for number in self._turns:
                if counts[number]:
                    parts[number] = self._draw_part(number, view, counts[number], beta)
            self._check_view(view)  # a draw may have waited for a member's first steps
            values = view.join([*filter(None, parts)], _kernel.random_order(count, numbers[1]))
        except BaseException:
            undo()
            raise
        if not self._traits.gives_probability:
            values.pop("probability", None)
        if self._traits.counts_uses and not self._traits.gives_uses:
            values.pop("uses", None)
        return values

    def _bounds_for_a_draw(self) -> list[float]:
        empty = [number for number in self._drawn if self._members[number]._is_empty()]
        if self._skip_empty and 0 < len(empty) < len(self._drawn):
            return bounds_of(0 if n in empty else share for n, share in enumerate(self._shares()))
        for number in empty:
            if not self._members[number]._traits.waits_for_steps:
                raise NotEnoughData(f"member {self._names[number]!r} is empty")
            self._members[number]._wait_for_storage()
        return self._bounds

    def _wait_for_storage(self) -> None:
        self._bounds_for_a_draw()

    def _draw_part(self, number: int, view: View, count: int, beta: float | None) -> Values:
        member = self._members[number]
        try:
            values = member._draw(view, count, beta if member._traits.takes_priorities else None)
        except NotEnoughData as error:
            raise NotEnoughData(f"member {self._names[number]!r}: {error}") from error
        ids, rows = values["id"], len(values["weight"])
        if type(ids) is np.ndarray:
            values["source"] = np.empty(rows, INT64)
            values["source"].fill(number)  # `np.full` takes four times as long
        else:
            values["source"] = ids.new_full([rows], number)
        values["local_id"] = ids
        self._codec.encode(values, number, member._traits.first_id)
        return values

    def _mark_draws(self) -> DrawMark:
        marks, before = [self._members[n]._mark_draws() for n in self._drawn], self._last_numbers

        def undo() -> None:
            if self._last_numbers is not before:
                self._unused_numbers, self._last_numbers = self._last_numbers, None
            for mark in reversed(marks):
                mark.undo()

        return DrawMark(undo, next((mark.copy_key for mark in marks if mark.copy_key), 0))

    def _update(self, ids: Array, values: dict[str, Nest]) -> int:
        return sum(member._update(own, values) for member, own in self._route_issued(ids))

    def _retire(self, ids: Array) -> int:
        return sum(member._retire(own) for member, own in self._route_issued(ids))

    def _update_priorities(self, ids: Array, errors: Array) -> int:
        routes = (route for route in self._route_issued(ids) if route[0]._traits.takes_priorities)
        return sum(member._update_priorities(own, errors) for member, own in routes)

    def _never_issued(self, ids: Array) -> Array:
        return self._unknown_among(ids, self._route(ids))

    def _unknown_among(self, ids: Array, routes: Routes) -> Array:
        unknown: Array = (ids != -1) & (ids < self._first_id)
        for member, own in routes:
            unknown = unknown | member._never_issued(own)
        return unknown

    def _refuse_priorities(self, feature: str) -> None:
        raise ValueError(f"{feature} needs a member with priorities, and this mixture has none")

    def _is_empty(self) -> bool:
        """Whether a draw would find nothing, or would fail for want of one member's steps."""
        empty = (self._members[number]._is_empty() for number in self._drawn)
        return all(empty) if self._skip_empty else any(empty)

    def _route(self, ids: Array) -> Routes:
        routes = self._codec.route(ids, [member._traits.first_id for member in self._members])
        return list(zip(self._members, routes, strict=True))

    def _route_issued(self, ids: Array) -> Routes:
        """As `_route`, but refuses an id that this mixture never gave out."""
        routes = self._route(ids)
        if (unknown := self._unknown_among(ids, routes)).any():
            raise ValueError(
                f"id {ids[unknown].flat[0]} was never issued by this mixture, which takes "
                "batch.id. batch.local_id is for the members"
            )
        return routes

    def _shares(self) -> list[float]:
        return [end - start for start, end in pairwise(self._bounds)]

    def _check_view(self, view: View) -> None:
        self._check_members()
        for name, difference in self._unshared.items():
            if view.fetches(name):
                raise SchemaError(
                    f"{difference}. Give both that extra, or leave it out with fields="
                )

    def _check_members(self) -> None:
        """Compares the members' schemas, each time until all of them have one."""
        if self._all_checked:
            return
        named = zip(self._names, self._members, strict=True)
        known = [(name, schema) for name, member in named if (schema := member.schema)]
        for name in STEP_KEYS[:3]:
            if difference := _difference(known, name):
                raise SchemaError(f"{difference}. Build one with schema=other.schema")
        for (name, member), (other_name, other) in pairwise(
            zip(self._names, self._members, strict=True)
        ):
            if member._traits.device != other._traits.device:
                raise ValueError(f"members {name!r} and {other_name!r} are on different devices")
        if known:
            extras = dict.fromkeys(name for _, schema in known for name in schema.extras)
            self._unshared = {name: why for name in extras if (why := _difference(known, name))}
            fields = known[0][1].fields
            shared = (*STEP_KEYS[:3], *(name for name in extras if name not in self._unshared))
            self._schema = Schema({name: fields[name] for name in shared})
            self._field_bytes = self._schema._field_bytes()
        self._all_checked = len(known) == len(self._members)


def _difference(members: list[tuple[str, Schema]], name: str) -> str | None:
    """Says how two of the members differ in a field or an extra, if any do."""
    for (first, one), (second, other) in pairwise(members):
        nests = ({key: s.fields[key] for key in s.fields.keys() & {name}} for s in (one, other))
        if found := first_difference(*nests):
            leaf, mine, theirs = found
            return f"{leaf}: members {first!r} and {second!r} differ, with {mine} and {theirs}"
    return None
