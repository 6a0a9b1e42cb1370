"""Check every byte of a checkpoint. The exit status is 0 if it is sound, and 1 if not."""

import argparse

from relive._checkpoint.summary import summarize_file
from relive.cli.text import printable


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file")


def run(options: argparse.Namespace) -> None:
    steps = summarize_file(options.file).checkpoint.steps
    print(f"{printable(options.file)}: sound, {steps:,} steps")
