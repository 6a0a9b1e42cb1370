import re

import pytest

from relive.cli import main
from support import public_api

READING_FLAGS = (
    "--layout --keys --max-episode-steps --extras --last-rows --image-size --no-check-collection"
)


def test_every_name_that_the_manual_shows_resolves():
    public_api.assert_documented_names_resolve()


def test_names_are_found_wherever_they_stand():
    text = """Call `relive.a.b()`, or see relive.c. Not run.relive.npz or src/relive.py.
    ::: relive.d
    +from relive.e import f, g as h  # and
    from relive import (
        i,
    )"""
    names = {"a.b", "c", "d", "e", "e.f", "e.g", "i"}
    assert public_api.names_in(text) == {f"relive.{name}" for name in names}


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("record", "--steps --output --seed --compress --no-check-collection"),
        ("inspect", f"{READING_FLAGS} --json --plot"),
        ("verify", ""),
        ("convert", f"{READING_FLAGS} --frame-stack --compress"),
    ],
)
def test_the_command_s_flags_are_pinned(command, flags, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) == {"--help", *flags.split()}
