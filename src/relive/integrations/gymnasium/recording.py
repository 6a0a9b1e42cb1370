"""What the wrappers of single and vector envs share."""

from collections.abc import Iterable, Mapping
from typing import Any

from relive import Schema, SchemaError
from relive.integrations import Recordable
from relive.integrations._internal import STEP_KEYS
from relive.integrations.gymnasium.copies import Copier, snapshot
from relive.integrations.gymnasium.host import gym

AFTER_FAILURE = (
    "an earlier step or reset didn't finish, so the state that this step would start from is "
    "unknown. Call reset() first"
)


class Recording:
    """The state of a recorded env, which stays right when a call fails.

    An error or Ctrl-C may stop a call, or its exception handler, at any line. So a call first
    assumes the worst: it sets `_has_gap` and clears `_running`. It corrects both as it succeeds,
    and the next call acts on whatever is left.
    """

    def _start(
        self,
        buffer: Recordable,
        spaces: tuple[gym.Space[Any], gym.Space[Any]],
        step_info: Iterable[str],
        obs_info: Iterable[str],
        rows: tuple[int, ...] = (),
    ) -> None:
        fields = Schema.from_spaces(*spaces).fields  # refuses a space now, not at the first step
        self._obs_fields, self._action_fields = fields["obs"], fields["action"]
        self._step_keys, self._obs_keys, self._names = info_keys(step_info, obs_info, STEP_KEYS)
        self._buffer, self._writer, self._copy = buffer, writer_of(buffer), Copier(buffer, rows)
        self._obs: Any = None
        self._obs_extras: dict[str, Any] = {}
        self._attached: dict[str, Any] = {}
        self._running: Any = None  # whether each env's next step is real; None if that is unknown
        self._has_gap = False  # whether a step may have been taken and not stored

    def attach(self, **extras: Any) -> None:
        """Stores these values from the policy, such as `log_prob`, with the next step.

        For a vector env, each has a row for every env, or is one number for all of them. Call it
        before every `step`.
        """
        self._attached |= attachable(extras, self._names)

    def _begin_call(self) -> Any:
        """Assumes the worst, just before the env moves. Returns what `_running` was."""
        if self._has_gap:
            self._writer = after_a_cut(self._writer, self._buffer)
        self._has_gap = True
        running, self._running = self._running, None
        return running

    def _begin_step(self, action: Any) -> tuple[Any, dict[str, Any]]:
        """A copy of the action, and the extras that are known before the step."""
        if self._obs is None:
            raise gym.error.ResetNeeded("call reset() on the recorded env before step()")
        if self._running is None:
            raise gym.error.ResetNeeded(AFTER_FAILURE)
        action = self._copy.of_space(self._action_fields, action)
        extras, self._attached = self._obs_extras | self._attached, {}
        return action, extras


def info_keys(
    step_info: Iterable[str], obs_info: Iterable[str], taken: Iterable[str]
) -> tuple[tuple[str, ...], tuple[str, ...], set[str]]:
    """Checks `step_info` and `obs_info`. Returns both, and the names of all a step's fields."""
    step_keys, obs_keys, names = _keys(step_info), _keys(obs_info), set(taken)
    if both := set(step_keys) & set(obs_keys):
        raise ValueError(f"{sorted(both)} can't be in both step_info and obs_info")
    for name in (*step_keys, *obs_keys, *(f"next_{key}" for key in obs_keys)):
        if name in names:
            raise SchemaError(f"{name}: a key of info would replace the field of this name")
        names.add(name)
    return step_keys, obs_keys, names


def writer_of(buffer: Recordable) -> Any:
    if not hasattr(buffer, "writer"):
        cures = {"tuple": ": unpack it", "Mixture": ": record into one of its members"}
        kind = type(buffer).__name__
        raise TypeError(f"expected a buffer, got a {kind}{cures.get(kind, '')}")
    return buffer.writer()


def after_a_cut(writer: Any, buffer: Recordable) -> Any:
    """A new writer. The old one's open episodes have lost a step, so they must not be whole."""
    writer.close()
    return buffer.writer()


def attachable(extras: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    if clashes := extras.keys() & taken:
        raise SchemaError(f"{min(clashes)}: this comes from the step itself, and can't be attached")
    return dict(snapshot(extras))  # a recurrent state may be updated before the step


def from_info(info: Mapping[str, Any], key: str) -> Any:
    if key not in info:
        raise SchemaError(f"{key}: missing from info, which has {list(info)}")
    return info[key]


def as_next(extras: dict[str, Any]) -> dict[str, Any]:
    return {f"next_{key}": value for key, value in extras.items()}


def _keys(keys: Iterable[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(dict.fromkeys(keys))
