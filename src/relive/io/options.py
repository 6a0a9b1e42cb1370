"""What the caller of a read has said."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from relive._util import arguments
from relive.errors import SchemaError, warn

ROLES = (
    *("obs", "action", "reward", "next_obs", "terminated", "truncated"),
    *("done", "start", "continues", "episode", "step", "ignore"),
)


@dataclass(frozen=True)
class Options:
    keys: dict[str, str | dict[str, str] | None]  # in a dict, each column is under its new name
    limit: float | None  # `max_episode_steps`
    extras: tuple[str, ...]
    lenient: bool = False  # an ambiguity is a warning, and not an error

    @classmethod
    def of(cls, keys: Mapping[str, Any] | None, limit: Any, extras: Iterable[str]) -> "Options":
        if not isinstance(keys, Mapping | None):
            raise TypeError(f'keys must be a dict such as {{"obs": "state"}}, got {keys!r}')
        named = {
            arguments.choice("a role in keys", role, ROLES): names
            for role, names in (keys or {}).items()
        }
        for role, names in named.items():
            if not isinstance(names, str | None):
                named[role] = dict(names) if isinstance(names, Mapping) else {n: n for n in names}
        if limit is not None and limit != math.inf:
            limit = arguments.integer("max_episode_steps", limit)
        return cls(named, limit, (extras,) if isinstance(extras, str) else tuple(extras))

    def ambiguous(self, message: str) -> None:
        if not self.lenient:
            raise SchemaError(message)
        warn(f"{message}. relive.io.read takes these options, and would refuse to guess")

    def refuse_limit(self, reason: str) -> None:
        if self.limit is not None:
            message = f"max_episode_steps is for data without timeouts, and {reason}"
            if not self.lenient:
                raise ValueError(message)
            warn(f"{message}, so it isn't used")

    def refuse_keys(self, layout: str, allowed: Iterable[str] = ()) -> None:
        for role in sorted(self.keys.keys() - set(allowed)):
            raise ValueError(f"keys: the layout {layout!r} has no use for {role!r}")
