"""Sources that draw some of a buffer's steps: a fixed set, or those that a user's rule chooses."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np

from relive import _kernel
from relive._core.storage import Storage, random_state
from relive._local import LocalSource
from relive._util import arguments
from relive._util.casting import FLOAT32, Array, to_floats, to_ids
from relive._util.kinds import Kind
from relive.batch import Batch
from relive.errors import NotEnoughData, RateLimited, SchemaError, Undrawable
from relive.source import DrawMark
from relive.views.base import Values, View

Rule: TypeAlias = Callable[[int, np.random.Generator], Any]

MAX_ASKS = 100  # of a rule, for one batch
SURELY_FITS = 1 << 20  # ids


class Selection(LocalSource[Kind]):
    """Some of a buffer's steps, as a source. Get one from `Buffer.select` or `Buffer.draw_by`.

    Its ids are the buffer's own, so both can look them up and update them. Its draws count in the
    buffer's `stats`, and obey its limits. Its `len` counts the steps that it might draw.
    """

    def __init__(self, buffer: LocalSource[Kind]) -> None:
        buffer._core.if_built()
        self._buffer, self._core = buffer, buffer._core
        self._traits = buffer._traits._replace(gives_probability=False)

    def _sample(self, view: View, batch_size: int, beta: float | None) -> Batch[Kind]:
        if beta is not None:
            raise ValueError("beta= is for the buffer's sampler, which a selection doesn't use")
        return super()._sample(view, batch_size, None)

    def _without_probability(self, values: Values) -> Values:
        values.pop("probability", None)
        return values


class FixedSelection(Selection[Kind]):
    def __init__(self, buffer: LocalSource[Kind], ids: Array, seed: int | None) -> None:
        super().__init__(buffer)
        ids = ids[ids != -1]
        storage = self._storage_for(ids, ValueError)
        self._ids = ids if (ids[1:] > ids[:-1]).all() else np.unique(ids)
        # Only an empty selection is made before the buffer has a schema.
        self._selected = storage and _kernel.Selection(storage.store, self._ids, _state_for(seed))

    def ids(self) -> Array:
        """Those of its ids that are still stored and not retired, oldest first."""
        return self._selected.ids() if self._selected else self._ids.copy()

    def __len__(self) -> int:
        return self._selected.size() if self._selected else 0

    def __repr__(self) -> str:
        return f"<Selection of {len(self._ids):,} ids>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._selected and self._selected.state
        return _rebuild_fixed, (self._buffer, self._ids, state)

    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        rows = _kernel.SelectionDraw(selected := self._all_steps(), count)
        state = selected.state
        try:
            return self._without_probability(self._draw_rows(view, rows))
        except BaseException:
            selected.state = state  # a user's function may fail after the kernel has drawn
            raise

    def _mark_draws(self) -> DrawMark:
        mark, selected = super()._mark_draws(), self._selected
        if not selected:
            return mark
        state = selected.state

        def undo() -> None:
            mark.undo()
            selected.state = state

        return mark._replace(undo=undo)

    def _all_steps(self) -> _kernel.Selection:
        if not self._selected:
            raise NotEnoughData("the selection is empty: it was made of no ids")
        return self._selected


class RuleSelection(Selection[Kind]):
    def __init__(self, buffer: LocalSource[Kind], rule: Rule, seed: int | None) -> None:
        super().__init__(buffer)
        arguments.function("rule", rule)
        self._rule, self._rng, self._copy_key = rule, np.random.default_rng(_state_for(seed)), 0

    def ids(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no fixed steps to list, copy or go through. Use buffer.select(ids)"
        )

    def __len__(self) -> int:
        storage = self._core.if_built()
        return storage.store.count_drawable(False, False) if storage else 0

    def __repr__(self) -> str:
        return f"<Selection by {self._name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"_rng": self._rng, "_copy_key": self._copy_key}
        return RuleSelection, (self._buffer, self._rule, 0), state

    def _all_steps(self) -> NoReturn:
        self.ids()

    def _draw(self, view: View, count: int, beta: float | None) -> Values:
        waits = self._traits.waits_for_steps
        storage = self._core.waiting(self._filled_storage) if waits else self._filled_storage()
        if count > SURELY_FITS:  # the rule would fill the memory before the kernel could refuse
            view.check_size(count, storage.field_bytes)
        undo = self._mark_rule(storage.store.save_draw_state().branch_key)
        try:
            return self._without_probability(self._draw_chosen(storage, view, count))
        except BaseException:
            undo()
            raise

    def _filled_storage(self) -> Storage:
        """A rule needn't allow for an empty buffer."""
        storage = self._core.require()
        if not storage.store.count_drawable(False, False):
            size, error = (
                storage.store.size(),
                RateLimited if self._core.settings.limit else NotEnoughData,
            )
            raise error(f"all {size} stored steps are retired" if size else "the buffer is empty")
        return storage

    def _draw_chosen(self, storage: Storage, view: View, count: int) -> Values:
        ids, weights = self._ask(storage, count)
        for _ in range(MAX_ASKS):
            try:
                values = self._draw_rows(view, _kernel.Choice(ids))
            except Undrawable:
                ids, weights = self._replace_undrawable(storage, view, ids, weights)
                continue
            if weights is None:
                return values
            return values | storage.deliver({"weight": view.per_row(values, weights)})
        raise NotEnoughData(
            f"{self._name} was asked {MAX_ASKS} times, and gave too few ids that can be drawn. "
            "They must not be retired or used up, and must suit the draw: a whole episode for "
            "episodes, a full sequence under pad=False, and a next_obs unless fields= leaves it out"
        )

    def _replace_undrawable(
        self, storage: Storage, view: View, ids: Array, weights: Array | None
    ) -> tuple[Array, Array | None]:
        """Fills the places of the ids that can't be drawn with random rows of a new answer.

        The rule is asked for the whole count again, so that a row which it always includes, such
        as the newest step, is no likelier than another to fill a place.
        """
        others, their_weights = self._ask(storage, len(ids))
        if (weights is None) != (their_weights is None):
            raise SchemaError(f"{self._name} must return weights always or never")
        order = self._rng.permutation(len(ids))
        both = np.concatenate([ids, others[order]])
        is_drawable = _kernel.can_draw(storage.store, both, view.needs)
        spare = order[is_drawable[len(ids) :]]
        places = np.flatnonzero(~is_drawable[: len(ids)])[: len(spare)]

        def mended(first: Array, second: Array) -> Array:
            first = first.copy()
            first[places] = second[spare[: len(places)]]
            return first

        if weights is None or their_weights is None:
            return mended(ids, others), None
        return mended(ids, others), mended(weights, their_weights)

    def _ask(self, storage: Storage, count: int) -> tuple[Array, Array | None]:
        oldest = storage.store.oldest_id()
        try:
            answer = self._rule(count, self._rng)
        except Exception as error:
            kind = NotEnoughData if isinstance(error, NotEnoughData) else RuntimeError
            raise kind(f"{self._name} raised {error!r}") from error
        is_pair = type(answer) is tuple and len(answer) == 2
        is_pair = is_pair and (isinstance(answer[0], list | tuple) or np.ndim(answer[0]) > 0)
        ids = to_ids(answer[0] if is_pair else answer, f"the ids of {self._name}")
        if ids.shape != (count,):
            raise SchemaError(f"{self._name} must return {count} ids, got the shape {ids.shape}")
        if (stray := storage.store.find_id_outside(ids, oldest)) is not None:
            why = "was evicted before it was asked" if 0 <= stray < oldest else "was never issued"
            raise SchemaError(f"{self._name} returned id {stray}, which {why}")
        return ids, self._checked_weights(answer[1], count) if is_pair else None

    def _checked_weights(self, given: Any, count: int) -> Array:
        weights = to_floats(f"the weights of {self._name}", given)
        if weights.shape != (count,):
            raise SchemaError(
                f"{self._name} must return {count} weights, got the shape {weights.shape}"
            )
        is_usable = (weights >= 0) & (weights <= np.finfo(FLOAT32).max)
        if not is_usable.all():
            bad = weights[~is_usable][0]
            raise SchemaError(f"{self._name} must return finite weights of 0 or more, got {bad}")
        return weights.astype(FLOAT32)

    @property
    def _name(self) -> str:
        return f"the rule {getattr(self._rule, '__name__', None) or self._rule!r}"

    def _mark_draws(self) -> DrawMark:
        mark = super()._mark_draws()
        undo_rule = self._mark_rule(mark.copy_key)

        def undo() -> None:
            mark.undo()
            undo_rule()

        return mark._replace(undo=undo)

    def _mark_rule(self, copy_key: int) -> Callable[[], None]:
        """Returns a function that takes back the random numbers that the rule draws from now."""
        if copy_key not in (0, self._copy_key):  # a copy in a new process must draw differently
            self._rng = np.random.default_rng([*self._rng.integers(2**63, size=2), copy_key])
            self._copy_key = copy_key
        bits = self._rng.bit_generator
        return partial(setattr, bits, "state", bits.state)


def _state_for(seed: int | None) -> list[int]:
    return random_state(None if seed is None else arguments.integer("seed", seed, 0, 2**128))


def _rebuild_fixed(buffer: LocalSource[Any], ids: Array, state: Any) -> FixedSelection[Any]:
    """Pickles name this function, so it must stay here."""
    selection = FixedSelection(buffer, ids, 0)
    if selection._selected and state:
        selection._selected.state = state
    return selection
