"""Offline datasets, in and out. Each format's library is imported only when it is used."""

from relive.io.minari_export import MinariOptions, to_minari
from relive.io.options import Keys, LastRows, Layout, Role
from relive.io.reading import from_d4rl, from_minari, read
from relive.io.report import Report

__all__ = [
    "Keys",
    "LastRows",
    "Layout",
    "MinariOptions",
    "Report",
    "Role",
    "from_d4rl",
    "from_minari",
    "read",
    "to_minari",
]
