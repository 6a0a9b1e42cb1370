"""The library's own errors and warnings."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class ReliveError(Exception):
    """The base of the library's own errors."""


class SchemaError(ReliveError, ValueError):
    """A value doesn't fit its field. The call that raised this has changed nothing."""


class NotEnoughData(ReliveError, RuntimeError):
    """The buffer doesn't hold what a draw needs, or doesn't yet."""


class CheckpointError(ReliveError, ValueError):
    """A file is damaged, isn't a checkpoint, or comes from a newer version of relive."""


class BufferFull(ReliveError, RuntimeError):
    """An add would have evicted a step, under `when_full="raise"`. It has changed nothing."""


class ChangedCopy(ReliveError, RuntimeError):
    """A process has tried to change its copy of another process's buffer."""


class NotStored(ReliveError, KeyError):
    """A read names a step that isn't in the buffer."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes


class MissingKey(ReliveError, KeyError, AttributeError):
    """A batch lacks a key. It serves both `batch[key]` and `batch.key`."""

    __str__ = Exception.__str__


class RateLimited(Exception):
    """The rate limit wants the call to wait, and to be made again. Users never see this."""


class Undrawable(Exception):
    """A step that was chosen for a draw can't be drawn. Users never see this."""


class ReliveWarning(UserWarning):
    """Something costs needless time or memory, or steps have been lost outside the library."""


def warn(message: str) -> None:
    """Warns at the line of the user's code that called into the library."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("relive."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ReliveWarning, stacklevel=level)


@contextmanager
def needs(package: str, extra: str) -> Iterator[None]:
    """Adds what to install to a failed import."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"this part of relive needs {package}: install that, or relive's [{extra}] extra "
            f"({error})"
        ) from error
