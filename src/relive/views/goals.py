"""Where the goals lie in an observation."""

from relive._util.casting import Array
from relive._util.nests import Nest
from relive.errors import SchemaError
from relive.schema import Field


class GoalLocation:
    """The achieved or the desired goal: a key of a dict observation, or a slice of a flat one."""

    def __init__(self, option: str, where: str | int | slice, obs: Nest) -> None:
        self.key = None if isinstance(where, slice) else where
        self.columns = where if isinstance(where, slice) else slice(None)
        if isinstance(where, slice):
            self.field = _flat_field(option, where, obs)
            self.shape: tuple[int, ...] = (len(range(*where.indices(self.field.shape[0]))),)
        else:
            self.field = _keyed_field(option, where, obs)
            self.shape = self.field.shape

    def select(self, rows: Array) -> Array:
        """The goals in rows of `self.field`."""
        return rows[:, self.columns] if self.key is None else rows

    def lies_in(self, obs: Nest) -> bool:
        """Whether a batch of observations has the goals, which `fields=` may have left out."""
        return self.key is None or self.key in obs

    def within(self, obs: Nest) -> Nest:
        """A view of the goals in a batch of observations."""
        return obs[:, self.columns] if self.key is None else obs[self.key]


def locate_goals(
    achieved: str | int | slice, desired: str | int | slice, fields: Nest
) -> tuple[GoalLocation, GoalLocation]:
    first = GoalLocation("achieved", achieved, fields["next_obs"])
    second = GoalLocation("desired", desired, fields["next_obs"])
    if first.shape != second.shape:
        raise SchemaError(
            f"hindsight: the achieved goal has shape {first.shape}, and the desired one "
            f"{second.shape}"
        )
    return first, second


def _keyed_field(option: str, key: str | int, obs: Nest) -> Field:
    if not isinstance(obs, dict):
        raise SchemaError(
            f"hindsight: the observation isn't a dict, so it has no key {key!r}. For a flat one, "
            f"pass slices, such as {option}=slice(0, 3). A goal can't be an extra"
        )
    if key not in obs:
        raise SchemaError(
            f"hindsight: the observation has no key {key!r}, only {list(obs)}. "
            f"Name the right one with {option}="
        )
    field = obs[key]
    if not isinstance(field, Field):
        raise SchemaError(f"hindsight: the goal obs[{key!r}] must be one array, not a nest")
    if field.ragged:
        raise SchemaError(f"hindsight: the goal obs[{key!r}] must have a fixed shape")
    return field


def _flat_field(option: str, columns: slice, obs: Nest) -> Field:
    if not isinstance(obs, Field) or obs.ragged or len(obs.shape) != 1:
        raise SchemaError(f"hindsight: a slice needs a flat observation, and this one is {obs}")
    width = obs.shape[0]
    # Python would clip a slice that reaches too far, and hide the mistake.
    too_far = any(abs(bound or 0) > width for bound in (columns.start, columns.stop))
    if too_far or not range(*columns.indices(width)):
        raise SchemaError(f"hindsight: {option}={columns} doesn't fit {width} values")
    return obs
