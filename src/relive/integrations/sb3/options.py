"""Checks the names in `replay_buffer_kwargs`, where Python's own errors would mislead."""

import difflib
import inspect
from collections.abc import Iterable

import relive

HER_OPTIONS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")
_OWN_OPTIONS = ("n_steps", "gamma", "handle_timeout_termination")
_SETTLED_BY = {"capacity": "buffer_size", "schema": "the observation and action spaces"}


def check_names(kind: str, names: Iterable[str], further: tuple[str, ...]) -> None:
    """Refuses any name that `relive.Buffer` can't take. The class `kind` also takes `further`."""
    core = [name for name in inspect.signature(relive.Buffer).parameters if name not in _SETTLED_BY]
    known = [*_OWN_OPTIONS, *further, *core]
    for name in names:
        if name in core:
            continue
        if name in _SETTLED_BY:
            raise TypeError(f"{name} follows from {_SETTLED_BY[name]}, so {kind} can't take it")
        if name in (*HER_OPTIONS, "env"):
            hint = "It is an option of HerReplayBuffer"
        elif close := difflib.get_close_matches(name, known, 1):
            hint = f"Did you mean {close[0]!r}?"
        else:
            hint = f"Its options are {', '.join(known)}"
        raise TypeError(f"{kind} got an unexpected keyword argument {name!r}. {hint}")
