"""Convert a dataset or a checkpoint to a checkpoint or a Minari dataset."""

import argparse
from pathlib import Path

from relive.cli.sources import HELP, declare_reading, read_source
from relive.cli.text import printable
from relive.io import to_minari
from relive.io.reading import MINARI


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help=HELP)
    parser.add_argument("target", help="a checkpoint to write, or minari:ID")
    declare_reading(parser)
    parser.add_argument(
        "--frame-stack", type=int, metavar="K", help="frames in an observation's first axis"
    )
    parser.add_argument("--compress", action="store_true", help="compress images, losslessly")


def run(options: argparse.Namespace) -> None:
    source, target = options.source, options.target
    if Path(target).suffix in (".h5", ".hdf5"):
        raise ValueError("flat arrays are only read: the target is a checkpoint, or minari:ID")
    paths = Path(source).expanduser(), Path(target).expanduser()
    if all(map(Path.exists, paths)) and Path.samefile(*paths):
        raise ValueError("the target is the source, which would be lost")
    # A flag that is left out mustn't override a checkpoint's own setting.
    images = {"compress": options.compress or None, "frame_stack": options.frame_stack}
    given = {name: value for name, value in images.items() if value is not None}
    buffer, report = read_source(source, options, **given)
    if report.layout != "checkpoint":
        _show(source, str(report))
    if target.startswith(MINARI):
        _show(target, str(to_minari(buffer, target.removeprefix(MINARI))))
    else:
        buffer.save(target)
        _show(target, f"a checkpoint of {len(buffer):,} steps")


def _show(name: str, text: str) -> None:
    print(f"{printable(name)}: " + "\n  ".join(map(printable, text.split("\n"))))
