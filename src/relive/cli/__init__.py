"""The `relive` command."""

import argparse
import errno
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from relive import __version__
from relive.cli import convert, inspect, record, verify
from relive.cli.text import one_line
from relive.errors import CheckpointError

COMMANDS = {"record": record, "inspect": inspect, "verify": verify, "convert": convert}
BAD_CHECKPOINT, FAILED, INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns 0, 1 for a bad checkpoint, or 2 for any other failure."""
    parser = argparse.ArgumentParser(
        "relive", description="Record, check and convert replay buffers."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.declare(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):  # the output's encoding may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")

    def show_warning(message: Any, *details: Any) -> None:
        print(f"relive: warning: {one_line(str(message))}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            COMMANDS[options.command].run(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:  # an env or a dataset's library may raise anything
        if _is_closed_pipe(error):  # the reader, such as `head`, has seen enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        message = one_line(str(error) or type(error).__name__)
        message = re.sub(
            "check_collection=False( to the buffer)?", "--no-check-collection", message
        )
        message = re.sub(r"last_rows='(\w+)'", r"--last-rows \1", message)
        print(f"relive: {message}", file=sys.stderr)
        return BAD_CHECKPOINT if isinstance(error, CheckpointError) else FAILED
    return 0


def _is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and type(error) is OSError:
        return (error.errno, error.filename) == (errno.EINVAL, None)
    return isinstance(error, BrokenPipeError)
