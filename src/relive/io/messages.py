"""Parts of the messages about a dataset."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from relive.errors import SchemaError

MOST_LISTED = 12
ALLOW = "check_collection=False"
WAY_IN = "Load it yourself, and pass a dict of arrays, or a list with such a dict for each episode"
# What mends a finished dataset, by words of the buffer's finding. The first match counts.
REMEDIES = {
    "only reset": "Remove the row after each episode's end from the data",
    "next episode's start": "Pass keys={'next_obs': None}, which drops those steps",
}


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


@contextmanager
def advising_on_collection() -> Iterator[None]:
    """Replaces a buffer's advice on a collection loop, which a dataset's reader can't follow."""
    try:
        yield
    except SchemaError as error:
        if ALLOW not in str(error):
            raise
        finding = str(error).partition(". ")[0]
        remedies = (remedy for words, remedy in REMEDIES.items() if words in finding)
        remedy = next(remedies, "The loop that collected the data must be mended")
        raise SchemaError(
            f"{finding}. {remedy}. If the steps are meant to be so, pass {ALLOW}"
        ) from None


def listed(names: Iterable[object]) -> str:
    """Lists the first few names. A file of 100,000 groups mustn't flood a message."""
    shown = [repr(name)[:60] for name in islice(names, MOST_LISTED + 1)]
    if len(shown) > MOST_LISTED:
        shown[-1] = "..."
    return ", ".join(shown) or "nothing"
