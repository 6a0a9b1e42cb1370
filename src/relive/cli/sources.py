"""The options with which `inspect` and `convert` read a dataset."""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from relive.buffer import Buffer
from relive.io import Report
from relive.io.files import kind_of
from relive.io.options import Options
from relive.io.reading import LAYOUTS, MINARI, read_with

HELP = "a checkpoint, a dataset's file or folder, or minari:ID"


def declare_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layout", choices=LAYOUTS, metavar="NAME", help=", ".join(LAYOUTS))
    parser.add_argument(
        "--keys",
        nargs="+",
        type=_role_and_names,
        default=(),
        metavar="ROLE=COLUMN",
        help="such as obs=state, obs=arm,camera or ignore=masks",
    )
    parser.add_argument(
        "--max-episode-steps",
        type=lambda text: math.inf if text == "inf" else int(text),
        metavar="N",
        help="the env's time limit, or inf, for data that doesn't mark its timeouts",
    )
    parser.add_argument(
        "--extras", nargs="+", default=(), metavar="KEY", help="more arrays or infos to keep"
    )


def is_dataset(source: str, flags: argparse.Namespace) -> bool:
    """Anything else is left to the reader of checkpoints, which says what is wrong with it."""
    if flags.layout or flags.keys or flags.extras or flags.max_episode_steps is not None:
        return True
    if source.startswith(MINARI):
        return True
    return kind_of(Path(source).expanduser()) not in ("checkpoint", "pickle", None)


def read_source(source: str, flags: argparse.Namespace, **settings: Any) -> tuple[Buffer, Report]:
    options = Options.of(dict(flags.keys), flags.max_episode_steps, flags.extras)
    is_plain = not (flags.keys or flags.layout)  # then it reads as `from_d4rl` does
    return read_with(source, flags.layout, replace(options, lenient=is_plain), settings)


def _role_and_names(text: str) -> tuple[str, str | list[str] | None]:
    role, sign, names = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"expected ROLE=COLUMN, got {text!r}")
    return role, names.split(",") if "," in names else names or None
