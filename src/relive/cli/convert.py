"""Convert between checkpoints, Minari datasets and flat D4RL-style arrays."""

import argparse
import math
from pathlib import Path
from typing import Any

from relive._checkpoint.manifest import NAME
from relive._checkpoint.zip_file import LOCAL_HEADER
from relive.buffer import Buffer
from relive.cli.text import printable
from relive.io import Report, from_d4rl, from_minari, to_minari

MINARI = "minari:"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        help="a checkpoint, an HDF5 or .npz file of flat arrays, minari:ID, or a Minari folder",
    )
    parser.add_argument("target", help="a checkpoint to write, or minari:ID")
    parser.add_argument(
        "--max-episode-steps",
        type=lambda text: math.inf if text == "inf" else int(text),
        metavar="N",
        help="the env's time limit, or inf, for flat arrays without timeouts",
    )
    parser.add_argument(
        "--extras", nargs="+", default=(), metavar="KEY", help="more arrays or infos to keep"
    )
    parser.add_argument(
        "--frame-stack", type=int, metavar="K", help="frames in an observation's first axis"
    )
    parser.add_argument("--compress", action="store_true", help="compress images, losslessly")


def run(options: argparse.Namespace) -> None:
    source, target = options.source, options.target
    if Path(target).suffix in (".h5", ".hdf5"):
        raise ValueError("flat arrays are only read: the target is a checkpoint, or minari:ID")
    if Path(target).exists() and Path(source).exists() and Path(target).samefile(source):
        raise ValueError("the target is the source, which would be lost")
    buffer, report = _read(options)
    if report:
        _show(source, str(report))
    if target.startswith(MINARI):
        _show(target, str(to_minari(buffer, target.removeprefix(MINARI))))
    else:
        buffer.save(target)
        _show(target, f"a checkpoint of {len(buffer):,} steps")


def _read(options: argparse.Namespace) -> tuple[Buffer, Report | None]:
    source, limit, extras = options.source, options.max_episode_steps, options.extras
    images: dict[str, Any] = {"compress": True} if options.compress else {}
    images |= {"frame_stack": options.frame_stack} if options.frame_stack is not None else {}
    is_minari = source.startswith(MINARI) or Path(source).is_dir()
    if not (is_minari or _is_checkpoint(source)):
        return from_d4rl(source, max_episode_steps=limit, extras=extras, **images)
    if limit is not None:
        raise ValueError("--max-episode-steps is for flat arrays only")
    if is_minari:
        dataset = source.removeprefix(MINARI) if source.startswith(MINARI) else Path(source)
        return from_minari(dataset, extras=extras, **images)
    if extras:
        raise ValueError("--extras is for datasets: a checkpoint keeps all of its own")
    return Buffer.load(source, **images), None


def _is_checkpoint(path: str) -> bool:
    """By the name of the first member, which even a file that was cut short has."""
    with open(path, "rb") as file:
        return file.read(LOCAL_HEADER.size + len(NAME)).endswith(NAME.encode())


def _show(name: str, text: str) -> None:
    print(f"{printable(name)}: " + "\n  ".join(map(printable, text.split("\n"))))
