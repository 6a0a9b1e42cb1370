"""Runs the Python blocks of each page, in order, as one program."""

import re
import runpy

import pytest

from relive.cli import main
from support.examples import EXAMPLES
from support.pages import PAGES, program
from support.paths import ROOT


def name_of(page):
    """A guide and its reference page may have the same file name."""
    return page.relative_to(ROOT).as_posix()


# The guide to Ray runs in tests/on_ray.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if program(p) and name_of(p) != "docs/ray.md"], ids=name_of
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    if name_of(page) == "docs/robots.md":  # its reader has made this folder with the example
        write = runpy.run_path(str(EXAMPLES / "robot_policy.py"))["write_demonstrations"]
        write(tmp_path / "cups", 20, seed=0)
    exec(compile(program(page), name_of(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_command_lines_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    page = (ROOT / "docs/reference/command-line.md").read_text()
    lines = re.findall(r"^relive (.*)", page, re.MULTILINE)
    assert [main(line.replace("20000", "500").split()) for line in lines] == [0] * 4
