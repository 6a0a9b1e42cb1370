"""The options with which `inspect` and `convert` read a dataset."""

import argparse
import math
from pathlib import Path
from typing import Any

from relive.buffer import Buffer
from relive.io import Report, read
from relive.io.files import kind_of
from relive.io.options import LAST_ROWS, LAYOUTS
from relive.io.reading import MINARI

HELP = "a checkpoint, a dataset's file or folder, or minari:ID"


def declare_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layout", choices=LAYOUTS, metavar="NAME", help=", ".join(LAYOUTS))
    parser.add_argument(
        "--keys",
        nargs="+",
        action="extend",
        type=_role_and_names,
        default=[],
        metavar="ROLE=COLUMN",
        help="what a message calls keys={...}, such as obs=state, obs=arm,camera or step=None",
    )
    parser.add_argument(
        "--max-episode-steps",
        type=_limit,
        metavar="N",
        help="the env's time limit, or inf, for data that doesn't mark its timeouts",
    )
    parser.add_argument(
        "--extras", nargs="+", default=(), metavar="KEY", help="more arrays or infos to keep"
    )
    parser.add_argument(
        "--last-rows", choices=LAST_ROWS, help="for last rows that have no next observation"
    )
    parser.add_argument(
        "--image-size", nargs=2, type=int, metavar=("HEIGHT", "WIDTH"), help="resize every picture"
    )
    declare_check(parser)


def declare_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-check-collection",
        action="store_true",
        help="keep steps that look like a bug of collection, such as rows that only reset an env",
    )


def is_dataset(source: str, flags: argparse.Namespace) -> bool:
    """Tells a dataset from a checkpoint. A damaged checkpoint may be known only by its suffix."""
    if flags.layout or flags.keys or flags.extras or flags.last_rows or flags.image_size:
        return True
    if flags.max_episode_steps is not None or source.startswith(MINARI):
        return True
    kind = kind_of(path := Path(source).expanduser())
    return kind != "checkpoint" and not (kind in ("pickle", None) and path.suffix == ".relive")


def read_source(source: str, flags: argparse.Namespace, **settings: Any) -> tuple[Buffer, Report]:
    keys = {}
    for role, names in flags.keys:
        if role in keys:
            raise ValueError(f"--keys has {role} twice. List several columns as {role}=one,other")
        keys[role] = names
    if flags.no_check_collection:
        settings["check_collection"] = False
    return read(
        source,
        layout=flags.layout,
        keys=keys,
        max_episode_steps=flags.max_episode_steps,
        extras=flags.extras,
        last_rows=flags.last_rows,
        image_size=flags.image_size,
        **settings,
    )


def _role_and_names(text: str) -> tuple[str, str | list[str] | None]:
    role, sign, names = text.partition("=")
    if not sign:
        raise argparse.ArgumentTypeError(f"expected ROLE=COLUMN, got {text!r}")
    if names in ("", "None"):
        return role, None
    return role, names.split(",") if "," in names else names


def _limit(text: str) -> float:
    if text != "inf" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of steps or inf, got {text!r}")
    return math.inf if text == "inf" else int(text)
