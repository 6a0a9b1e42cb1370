"""Parts of the messages about a dataset."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from relive.errors import SchemaError

MOST_LISTED = 12


@contextmanager
def within(place: str | os.PathLike[str] | None) -> Iterator[None]:
    """Puts the name of a file or an episode before any complaint about the data."""
    try:
        yield
    except ValueError as error:
        if not place:
            raise
        kind = SchemaError if isinstance(error, SchemaError) else ValueError
        raise kind(f"{os.fspath(place)}: {error}") from error.__cause__


def listed(names: Iterable[object]) -> str:
    """Lists the first few names. A file of 100,000 groups mustn't flood a message."""
    shown = [repr(name)[:60] for name in islice(names, MOST_LISTED + 1)]
    if len(shown) > MOST_LISTED:
        shown[-1] = "..."
    return ", ".join(shown) or "nothing"
