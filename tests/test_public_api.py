import re

import pytest

from relive.cli import main
from support.public_api import assert_pinned


@pytest.mark.parametrize(
    "module", ["", ".io", ".integrations.gymnasium", ".integrations.ray", ".integrations.sb3"]
)
def test_the_public_names_and_signatures_are_pinned(module):
    assert_pinned(f"relive{module}")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("record", "--steps --output --seed --compress"),
        ("inspect", "--json --plot"),
        ("verify", ""),
        ("convert", "--max-episode-steps --extras --frame-stack --compress"),
    ],
)
def test_the_command_s_flags_are_pinned(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) == {"--help", *flags.split()}
