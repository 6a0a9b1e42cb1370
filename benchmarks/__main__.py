import argparse
import subprocess
import sys

import torch

from benchmarks.timing import describe_machine

SUITES = ["as_called", "training", "core", "scaling", "growth", "samplers", "views"]
SUITES += ["ragged", "images", "checkpoints", "datasets", "sb3_adapter", "processes", "remote"]
SUITES += ["offsets", "selections", "in_place", "videos", "saving", "archive"]
SUITES += ["lockstep_torch", "lockstep_jax"]
SUITES += ["devices"] if torch.cuda.is_available() else []


def main() -> None:
    parser = argparse.ArgumentParser(description="Time relive against its peers.")
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)} (default: all)")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
    print(describe_machine(), flush=True)
    for suite in suites:  # each in a fresh process, so that none inherits another's heap
        subprocess.run([sys.executable, "-m", f"benchmarks.{suite}"], check=True)


main()
