"""The layers that CONTRIBUTING.md lists, as far as import-linter can't see them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NATIVE = ROOT / "src/native"
SOURCES = sorted(NATIVE.rglob("*.?pp"))


def folder_of(path):
    return path.relative_to(NATIVE).parts[0]


def documented_layers():
    """From the top down."""
    table = (ROOT / "CONTRIBUTING.md").read_text().split("| In `src/native` |")[1].split("\n\n")[0]
    return re.findall(r"^\| `(\w+)/`", table, re.MULTILINE)


def test_the_map_lists_every_folder():
    assert sorted(documented_layers()) == sorted(path.name for path in NATIVE.iterdir())


@pytest.mark.parametrize("layer", documented_layers())
def test_a_folder_includes_only_those_below_it(layer):
    layers = documented_layers()
    allowed = layers[layers.index(layer) :]
    for source in (path for path in SOURCES if folder_of(path) == layer):
        assert set(re.findall(r'#include "([^/"]+)', source.read_text())) <= set(allowed), source


def test_only_the_platform_folder_knows_the_system():
    """The standard library's headers have neither a folder nor a suffix."""
    header = r"#include <(?!nanobind/|numpy/|structmember)[^>]*[./][^>]*>"
    system = f"{header}|__linux__|__APPLE__|_WIN32|__builtin_"
    found = {folder_of(path) for path in SOURCES if re.search(system, path.read_text())}
    assert found == {"platform"}


def test_the_core_takes_nothing_from_the_package_root_but_the_kernel():
    """import-linter can't tell these imports apart, and so passes over them all."""
    imported = set()
    for path in (ROOT / "src/relive").rglob("*.py"):
        if not {"cli", "integrations"} & set(path.relative_to(ROOT).parts):
            imported |= set(
                re.findall(r"^ *(?:from relive import|import relive\b).*", path.read_text(), re.M)
            )
    others = ("", ", _migrations", ", samplers")
    assert imported == {f"from relive import _kernel{other}" for other in others}


def test_only_the_binding_knows_python():
    python = r"#include <(nanobind|numpy|Python|structmember)"
    assert {folder_of(p) for p in SOURCES if re.search(python, p.read_text())} == {"binding"}
