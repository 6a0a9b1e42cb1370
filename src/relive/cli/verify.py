"""Check every byte of a checkpoint. The exit status is 0 if it is sound, and 1 if not."""

import argparse

from relive.cli.checkpoints import summarize_file
from relive.cli.text import printable


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file")


def run(options: argparse.Namespace) -> None:
    summary, kept = summarize_file(options.file)
    steps = summary.checkpoint.steps if kept is None else kept
    print(f"{printable(options.file)}: sound, {steps:,} steps")
