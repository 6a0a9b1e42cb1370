"""Runs the Python blocks of each page, in order, as one program."""

import re
import runpy

import pytest

from relive.cli import main
from support.examples import EXAMPLES
from support.pages import PAGES, program
from support.paths import ROOT


# The page on Ray runs in tests/on_ray.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if program(p) and p.name != "ray.md"], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    if page.name == "robots.md":  # its reader has made this folder with the example
        write = runpy.run_path(str(EXAMPLES / "robot_policy.py"))["write_demonstrations"]
        write(tmp_path / "cups", 20, seed=0)
    exec(compile(program(page), page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_command_lines_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    lines = re.findall(r"^relive (.*)", (ROOT / "docs/command-line.md").read_text(), re.MULTILINE)
    assert [main(line.replace("20000", "500").split()) for line in lines] == [0] * 4
