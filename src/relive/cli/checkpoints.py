"""Reads all of a checkpoint, for `inspect` and `verify`."""

from relive._checkpoint.reading import Checkpoint, opened
from relive._checkpoint.summary import Summary
from relive.archive._files import read_attachments


def summarize_file(path: str) -> tuple[Summary, int | None]:
    """Returns a checkpoint's summary and, for an archive, how many of its steps are kept."""
    with opened(path) as container:
        is_archive = container.manifest.is_archive
        kept = int(read_attachments(container)[0].lengths.sum()) if is_archive else None
        return Summary(Checkpoint(container)), kept
