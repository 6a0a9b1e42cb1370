"""Hindsight experience replay: transitions relabelled, when they are read, with goals that were
in fact reached.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from relive import _kernel
from relive._core.outputs import Output, OutputKind, Rows, RowSet
from relive._core.storage import Storage
from relive._util import arguments
from relive._util.casting import BOOL, Array, cast
from relive._util.nests import Nest, map_leaves
from relive.views.base import Values
from relive.views.goals import GoalLocation, locate_goals
from relive.views.plans import batch_plan, is_from_last_step, outputs_for
from relive.views.retry import expect_stored, retry_if_evicted
from relive.views.wanted import Wanted
from relive.views.windows import Windows, checked_result, checked_rewards, plan_with_rewards

GoalFunction: TypeAlias = Callable[[Array, Array, dict[str, Any]], Any]
Key: TypeAlias = str | int | None

_STRATEGIES = dict(_kernel.GoalStrategy.__members__)


@dataclass(frozen=True)
class Hindsight:
    """How to relabel a batch (Andrychowicz et al., 2017). Storage is never changed.

    Each row is relabelled with probability `ratio`, and marked in `batch.relabelled`. Its new goal
    is the achieved goal in the `next_obs` of a step j, and replaces the desired goal in both `obs`
    and `next_obs`. Every reward of its n-step window is computed again.

    Attributes:
        reward_fn: `reward_fn(achieved, desired, info)`, like Gymnasium-Robotics' `compute_reward`.
            It gets NumPy arrays of N rows, and `info` maps each extra's name to its N rows.
        strategy: Which step is j, for a row at step t. `"future"`: any from t to the episode's last
            stored step. `"final"`: that last step. `"episode"`: any stored step of the episode.
            `"random"`: any stored step. An unfinished episode serves as far as it goes.
        ratio: The share of rows to relabel. k goals for each real one is k / (k + 1).
        terminated_fn: Tells, with the same arguments, which steps end the task. A window then stops
            at the first that does under the new goal. A stored termination that only the old goal
            explains becomes a truncation. Without it, the stored flags stay.
        achieved: The key of the achieved goal in a dict observation, or its slice of a flat one.
        desired: Likewise, for the desired goal.
    """

    reward_fn: GoalFunction
    _: KW_ONLY
    strategy: Literal["future", "final", "episode", "random"] = "future"
    ratio: float = 0.8
    terminated_fn: GoalFunction | None = None
    achieved: str | int | slice = "achieved_goal"
    desired: str | int | slice = "desired_goal"

    def __post_init__(self) -> None:
        arguments.function("reward_fn", self.reward_fn)
        if self.terminated_fn is not None:
            arguments.function("terminated_fn", self.terminated_fn)
        arguments.choice("strategy", self.strategy, _STRATEGIES)
        vars(self)["ratio"] = arguments.number("ratio", self.ratio, most=1)
        for name, where in (("achieved", self.achieved), ("desired", self.desired)):
            if not isinstance(where, str | int | slice):
                raise TypeError(f"{name} must be a key or a slice, got {where!r}")
        if self.achieved == self.desired:
            raise ValueError(f"achieved and desired must differ, and both are {self.desired!r}")


@dataclass(frozen=True)
class Relabelled(Windows):
    """Windows, of which some have a goal that was in fact reached."""

    hindsight: Hindsight

    @classmethod
    def of(cls, windows: Windows, hindsight: Hindsight) -> "Relabelled":
        """It goes round the constructor, which would check the windows' options a second time."""
        if not isinstance(hindsight, Hindsight):
            raise TypeError(f"hindsight must be a relive.Hindsight, got {hindsight!r}")
        if windows.offsets:
            raise ValueError(
                "offsets can't go with hindsight, whose goal fits only one window. Take goals at "
                "a distance with buffer.shift"
            )
        view = cls.__new__(cls)
        vars(view).update(vars(windows), hindsight=hindsight)
        return view

    def read(self, storage: Storage, rows: Rows, beta: float) -> Values:
        fitted = storage.prepared(id(self.hindsight), lambda: _fit(self.hindsight, storage.fields))
        relabeller = _Relabeller(storage, self, *fitted)
        return retry_if_evicted(storage, lambda: storage.deliver(relabeller.read(rows, beta)))

    @property
    def needs_next_obs(self) -> bool:
        return True

    @property
    def follows_links(self) -> bool:
        return True

    @property
    def why_unsplittable(self) -> str | None:
        is_random = self.hindsight.strategy == "random"
        return 'the strategy "random" takes goals from all the steps' if is_random else None


def _fit(hindsight: Hindsight, fields: Nest) -> tuple[Hindsight, GoalLocation, GoalLocation, Any]:
    """What reads need to know of a storage. It holds `hindsight`, whose id can thus be its key."""
    rule = _kernel.GoalRule(_STRATEGIES[hindsight.strategy], hindsight.ratio)
    return hindsight, *locate_goals(hindsight.achieved, hindsight.desired, fields), rule


@dataclass
class _Relabeller:
    """The work of one read."""

    storage: Storage
    view: Relabelled
    hindsight: Hindsight
    achieved: GoalLocation
    desired: GoalLocation
    rule: _kernel.GoalRule

    def read(self, rows: Rows, beta: float) -> Values:
        view, hindsight = self.view, self.hindsight
        goals_at = self.achieved.key, self.desired.key, hindsight.terminated_fn is not None
        read = self.storage.reader(_plan, view.wanted, *goals_at, needs_next_obs=True)
        both = read(rows, view.n_step, view.gamma or 0.0, beta, self.rule)
        values: Values = both[0]
        parts = self.storage.to_host(both[1])

        # A "row" is one of the batch, and an "entry" is one step of one row's window.
        relabelled, rewards, lengths = values["relabelled"], values["reward"], values["steps"]
        one_step = view.n_step == 1 and len(rewards) == len(lengths)
        changed = relabelled if one_step else relabelled.repeat(lengths)
        achieved, goals = self.achieved.select(parts["achieved"]), self._as_goals(parts["goals"])
        kept = None
        if len(achieved):
            if hindsight.terminated_fn is not None:
                kept = self._end_windows(hindsight.terminated_fn, values, parts)
            result = hindsight.reward_fn(achieved, goals, parts["info"])
            if not _kernel.put_rewards(rewards, changed, result):
                shape = (len(achieved), *rewards.shape[1:])
                rewards[changed] = checked_rewards("reward_fn", result, shape)
        if not one_step or view.reward_transform is not None:
            in_windows = rewards if kept is None else rewards[kept]
            values["reward"] = view.returns(in_windows, values["steps"])

        if kept is not None and not kept.all():
            shortened = (values["steps"] < lengths).nonzero()[0]
            last_entries = lengths.cumsum() - lengths + values["steps"] - 1
            self._fetch_last_steps(values, shortened, parts["id"][last_entries[shortened]])
        row_goals = self._as_goals(parts["row_goals"])
        for name in ("obs", "next_obs"):
            if name in values and self.desired.lies_in(values[name]):
                self.storage.overwrite(self.desired.within(values[name]), relabelled, row_goals)
        return values

    def _as_goals(self, outcomes: Array) -> Array:
        goals, dtype = self.achieved.select(outcomes), self.desired.field.dtype
        return goals if goals.dtype == dtype else cast("hindsight goal", goals, dtype)

    def _end_windows(self, terminated_fn: GoalFunction, values: Values, parts: Values) -> Array:
        """Sets `steps`, the flags and `discount` under the new goals.

        Returns the mask of the entries that are still in their window.
        """
        lengths, terminated, truncated = values["steps"], values["terminated"], values["truncated"]
        row_of = np.arange(len(lengths)).repeat(lengths)
        offsets = np.arange(len(row_of)) - (lengths.cumsum() - lengths)[row_of]
        entries = values["relabelled"][row_of].nonzero()[0]

        def terminates(chosen: Array, goals: Array) -> Array:
            # Indexing copies, so the function can't spoil what `reward_fn` gets.
            achieved = self.achieved.select(parts["achieved"])[chosen]
            info = map_leaves(lambda column: column[chosen], parts["info"])
            result = checked_result(
                "terminated_fn", terminated_fn(achieved, goals, info), chosen.shape
            )
            return cast("the result of terminated_fn", result, BOOL)

        reached = entries[
            terminates(np.arange(len(entries)), self._as_goals(parts["goals"]).copy())
        ]
        steps = values["steps"] = lengths.copy()
        np.minimum.at(steps, row_of[reached], offsets[reached] + 1)

        may_be_old_goal = values["relabelled"] & terminated
        may_be_old_goal[row_of[reached]] = False
        if (rows := may_be_old_goal.nonzero()[0]).size:
            last_entries = (lengths * values["relabelled"]).cumsum()[rows] - 1
            by_old_goal = rows[
                terminates(last_entries, self.desired.select(parts["old_goals"])[rows])
            ]
            terminated[by_old_goal], truncated[by_old_goal] = False, True
        terminated[row_of[reached]] = True
        truncated &= steps == lengths
        if self.view.gamma is not None:
            discounts = self.view.gamma**steps * ~terminated
            np.copyto(values["discount"], discounts, "same_kind", where=values["relabelled"])
        kept: Array = offsets < steps[row_of]
        return kept

    def _fetch_last_steps(self, values: Values, rows: Array, ids: Array) -> None:
        """Replaces `next_obs` and the like in rows whose window now ends sooner, at `ids`."""
        read = self.storage.reader(_plan_of_last_steps, self.view.wanted)
        fetched = expect_stored(lambda: read(ids, 1, 0.0, 0.0, None))
        map_leaves(lambda new, old: self.storage.set_rows(old, rows, new), fetched, values)


def _plan(storage: Storage, wanted: Wanted, achieved: Key, desired: Key, may_end: bool) -> Nest:
    """The batch's arrays, and beside them the goals and extras that relabelling needs."""
    fields = storage.fields

    def part(key: Key) -> Any:
        return fields["next_obs"] if key is None else fields["next_obs"][key]

    values = plan_with_rewards(storage, wanted)
    values["relabelled"] = Output(RowSet.GOAL, OutputKind.VALID)
    parts = {
        "row_goals": Output(RowSet.GOAL, part(achieved)),
        "achieved": Output(RowSet.RELABELLED, part(achieved)),
        "goals": Output(RowSet.RELABELLED_GOAL, part(achieved)),
        "info": {
            name: outputs_for(RowSet.RELABELLED, fields[name]) for name in storage.schema.extras
        },
    }
    if may_end:
        parts |= {
            "old_goals": Output(RowSet.LAST, part(desired)),
            "id": Output(RowSet.WINDOW, OutputKind.ID),
        }
    return values, parts


def _plan_of_last_steps(storage: Storage, wanted: Wanted) -> Nest:
    plan = batch_plan(storage, wanted)
    return {name: plan[name] for name in filter(is_from_last_step, plan)}
