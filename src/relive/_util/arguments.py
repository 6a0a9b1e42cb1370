"""Checks of the options that the public methods take."""

import math
import operator
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np

MAX_COUNT = 2**62


def integer(name: str, value: Any, least: int = 1, most: int = MAX_COUNT) -> int:
    """Returns `value` as an int from `least` to `most`. Floats and bools are refused."""
    if type(value) is int and least <= value <= most:
        return value
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    value = operator.index(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least:,}, got {value:,}")
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value:,}")
    return int(value)


def number(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    """Returns `value`, a number or a 0-d array or tensor, as a finite float within the bounds."""
    if type(value) is float and least <= value < most:
        return value
    is_scalar = isinstance(value, Real) or getattr(value, "shape", None) == ()
    if isinstance(value, bool) or not is_scalar:
        raise TypeError(f"{name} must be a number, got {value!r}")
    value = float(value)
    if not least <= value <= most or value == math.inf:
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"{least:g} or more"
        raise ValueError(f"{name} must be a finite number, {bounds}, got {value}")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}")
