"""Tells timeouts from terminations by `max_episode_steps`."""

import math

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError
from relive.io.options import Options


def lengths_so_far(is_last: Array) -> Array:
    """Numbers the rows of each episode, from 1."""
    rows = np.arange(1, len(is_last) + 1)
    lengths: Array = rows - np.maximum.accumulate(np.concatenate([[0], (rows * is_last)[:-1]]))
    return lengths


def timed_out(name: str, lengths: Array, options: Options) -> Array:
    """Tells which episodes ran out of time, where the flag `name` only says that they ended."""
    if not len(lengths):
        return np.zeros(0, bool)
    if options.limit is None:
        raise SchemaError(only_ended(name))
    if lengths.max() > options.limit:
        raise SchemaError(
            f"{name}: an episode has {lengths.max():,} steps, which is more than "
            f"max_episode_steps={options.limit}"
        )
    is_full: Array = lengths == options.limit
    return is_full


def only_ended(name: str) -> str:
    """Makes the message that asks for `max_episode_steps`."""
    return (
        f"{name} says that episodes ended, but not whether they terminated or ran out of time. "
        "Give max_episode_steps: the env's limit, or inf if it has none"
    )


def by_limit(name: str, options: Options) -> str:
    """Describes the rule of `timed_out`, for the report."""
    if options.limit in (None, math.inf):
        return f"{name} ends episodes, each as a termination"
    return (
        f"{name} ends episodes: those of {options.limit} steps timed out, and the others terminated"
    )
