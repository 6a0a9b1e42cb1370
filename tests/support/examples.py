"""Runs an example as a user would."""

import re
import subprocess
import sys

from support.paths import ROOT

EXAMPLES = ROOT / "examples"


def run(name, folder, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(pattern, text):
    return [float(found.replace(",", "")) for found in re.findall(pattern, text)]
