"""Finds the names that the manual shows, so that tests can check that each exists."""

import pkgutil
import re

from support.pages import PAGES

HOSTS = ("agilerl", "ding")  # each has an environment of its own


def names_in(text):
    """The dotted names and imports, wherever they stand: prose, tables, code, diffs or `:::`."""
    names = set(re.findall(r"(?<![\w./-])relive(?:\.[A-Za-z_]\w*)+", text))
    for module, imported in re.findall(r"from (relive[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        names |= {f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", imported)}
    return names


def host_of(name):
    return next((host for host in HOSTS if name.startswith(f"relive.integrations.{host}")), None)


def assert_documented_names_resolve(host=None):
    """Checks the names that need this host's environment, or those that need none."""
    shown = set().union(*(names_in(page.read_text()) for page in PAGES))
    names = [name for name in shown if host_of(name) == host]
    assert names
    for name in names:
        pkgutil.resolve_name(name)
