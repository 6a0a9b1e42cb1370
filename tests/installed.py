"""Checks an installed relive, from outside the checkout: the README's example and the command."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import relive

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    assert ROOT / "src" not in Path(relive.__file__).parents
    readme = (ROOT / "README.md").read_text("utf-8")
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    command = shutil.which("relive", path=sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        exec(example, names := {})
        assert names["batch"].size == 256
        subprocess.check_output(
            [command, "record", "CartPole-v1", "--steps", "500", "--output", "a"]
        )
        assert "500" in subprocess.check_output([command, "inspect", "a"], text=True)
        os.chdir(ROOT)  # Windows can't remove the working folder
    assert len(relive.Buffer.load(ROOT / "tests/data/version-1.relive")) == 30
    print(f"Python {sys.version.split()[0]}, NumPy {np.__version__}: it works")
