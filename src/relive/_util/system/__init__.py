"""The few calls that differ between Windows and other systems."""

import sys

if sys.platform == "win32":
    from relive._util.system.windows import (
        create_held,
        on_fork,
        open_removable,
        physical_memory,
        read_at,
        remove_if_abandoned,
        replace,
        sync_file,
        sync_folder,
    )
else:
    from relive._util.system.posix import (
        create_held,
        on_fork,
        open_removable,
        physical_memory,
        read_at,
        remove_if_abandoned,
        replace,
        sync_file,
        sync_folder,
    )

__all__ = [
    "create_held",
    "on_fork",
    "open_removable",
    "physical_memory",
    "read_at",
    "remove_if_abandoned",
    "replace",
    "sync_file",
    "sync_folder",
]
