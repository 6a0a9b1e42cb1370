"""Convert a dataset or a checkpoint to a checkpoint or a Minari dataset."""

import argparse
from pathlib import Path
from typing import BinaryIO

from relive._checkpoint.destination import replace_checkpoint
from relive._checkpoint.reading import opened
from relive._checkpoint.saving import write_to
from relive.buffer import Buffer
from relive.cli.sources import HELP, declare_reading, is_dataset, read_source
from relive.cli.text import printable
from relive.io import to_minari
from relive.io.files import kind_of
from relive.io.minari_export import free_folder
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
    if target.startswith(MINARI):
        free_folder(dataset_id := target.removeprefix(MINARI))
        _show(target, str(to_minari(_read(options), dataset_id)))
        return
    steps = 0

    def write(file: BinaryIO) -> None:
        nonlocal steps
        with _read(options) as buffer:
            write_to(buffer._core, file)
            steps = len(buffer)

    replace_checkpoint(target, write)  # a bad target fails before the source is read
    _show(target, f"a checkpoint of {steps:,} steps")


def _read(options: argparse.Namespace) -> Buffer:
    # A flag that is left out mustn't override a checkpoint's own setting.
    images = {"compress": options.compress or None, "frame_stack": options.frame_stack}
    given = {name: value for name, value in images.items() if value is not None}
    source = options.source
    if options.layout == "checkpoint" or (
        not is_dataset(source, options) and kind_of(Path(source).expanduser()) == "checkpoint"
    ):
        # `read` would replace these two options, which a job that resumes from the target needs.
        with opened(source) as container:
            given |= {name: container.manifest.options[name] for name in ("when_full", "limit")}
    buffer, report = read_source(source, options, **given)
    if report.layout != "checkpoint":
        _show(source, str(report))
    return buffer


def _show(name: str, text: str) -> None:
    print(f"{printable(name)}: " + "\n  ".join(map(printable, text.split("\n"))))
