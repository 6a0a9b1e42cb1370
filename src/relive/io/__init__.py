"""Offline datasets, in and out. Each format's library is imported only when it is used."""

from relive.io.minari import from_minari, to_minari
from relive.io.reading import from_d4rl, read
from relive.io.report import Report

__all__ = ["Report", "from_d4rl", "from_minari", "read", "to_minari"]
