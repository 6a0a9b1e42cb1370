"""What a test may need of the system. On Linux, none of these marks skips anything."""

import sys

import pytest

ON_WINDOWS, CAN_SHARE = sys.platform == "win32", sys.platform == "linux"

needs_sharing = pytest.mark.skipif(not CAN_SHARE, reason="shared=True needs Linux")
needs_fork = pytest.mark.skipif(ON_WINDOWS, reason="Windows has no fork")
needs_limits = pytest.mark.skipif(
    ON_WINDOWS, reason="Windows has no setrlimit, to fill a disk with"
)
needs_posix = pytest.mark.skipif(ON_WINDOWS, reason="needs POSIX signals, links or terminals")

# An expression for a child's code: the most bytes that it has had in memory.
PEAK = {
    "win32": "__import__('psutil').Process().memory_info().peak_wset",
    "darwin": "__import__('resource').getrusage(0).ru_maxrss",
}.get(sys.platform, "__import__('resource').getrusage(0).ru_maxrss * 1024")


def shared(*values):
    """A case of a parametrized test that has `shared=True`."""
    return pytest.param(*values, marks=needs_sharing)
