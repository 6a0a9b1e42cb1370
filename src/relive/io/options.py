"""The options of a read, and their types."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from relive._util import arguments
from relive.schema import STEP_KEYS

# fmt: off
Layout: TypeAlias = Literal[
    "d4rl", "table", "stable-baselines", "d3rlpy-1.0", "d3rlpy-1.1", "d3rlpy-2", "ogbench",
    "robomimic", "maniskill", "imitation", "drq", "dreamer", "lerobot", "minari", "checkpoint",
    "libero", "robocasa", "dreamer-unshifted",
    "zarr", "aloha", "episodes",
]
"""The names that `layout=` takes."""
Role: TypeAlias = Literal[
    "obs", "action", "reward", "next_obs", "terminated", "truncated",
    "done", "start", "continues", "success", "env", "episode", "step", "ignore",
]
"""What `keys=` can say that a column is."""
# fmt: on
Keys: TypeAlias = Mapping[Role, str | Sequence[str] | Mapping[str, str] | None]
"""For each role a column, a list of columns, a dict from new names to columns, or None."""

LastRows: TypeAlias = Literal["keep", "drop", "terminate"]
"""What `last_rows=` can do with an episode's last row, where its next observation is lost."""

LAYOUTS, ROLES, LAST_ROWS = get_args(Layout), get_args(Role), get_args(LastRows)


@dataclass(frozen=True)
class Options:
    keys: dict[str, str | dict[str, str] | None]  # by role; an inner dict is new name: column
    limit: float | None  # `max_episode_steps`
    extras: tuple[str, ...]
    last_rows: LastRows | None = None  # None leaves it to the layout
    image_size: tuple[int, int] | None = None

    @classmethod
    def of(
        cls,
        keys: Keys | None,
        limit: float | None,
        extras: Iterable[str],
        last_rows: LastRows | None = None,
        image_size: Sequence[int] | None = None,
    ) -> "Options":
        """Checks what the caller has passed to `read`."""
        if not isinstance(keys, Mapping | None):
            raise TypeError(f'keys must be a dict such as {{"obs": "state"}}, got {keys!r}')
        named: dict[str, Any] = {}
        for role, names in (keys or {}).items():
            arguments.choice("a role in keys", role, ROLES)
            if isinstance(names, str | None):
                named[role] = names
            else:
                named[role] = dict(names) if isinstance(names, Mapping) else {n: n for n in names}
        if limit is not None and limit != math.inf:
            limit = arguments.integer("max_episode_steps", limit)
        extras = (extras,) if isinstance(extras, str) else tuple(extras)
        if taken := [name for name in extras if name in STEP_KEYS]:
            raise ValueError(f"extras: every step has its own {taken[0]!r}, so no extra can")
        if last_rows is not None:
            arguments.choice("last_rows", last_rows, LAST_ROWS)
        size = None if image_size is None else _image_size(image_size)
        return cls(named, limit, extras, last_rows, size)

    def refuse_limit(self, reason: str) -> None:
        if self.limit is not None:
            raise ValueError(f"max_episode_steps is for data without timeouts, and {reason}")

    def refuse_keys(self, layout: str, allowed: Iterable[str] = ()) -> None:
        if useless := self.keys.keys() - set(allowed):
            raise ValueError(f"keys: the layout {layout!r} has no use for {min(useless)!r}")


def _image_size(size: Any) -> tuple[int, int]:
    try:
        height, width = size
    except (TypeError, ValueError):
        raise TypeError(f"image_size must be (height, width), got {size!r}") from None
    return arguments.integer("image_size", height), arguments.integer("image_size", width)
