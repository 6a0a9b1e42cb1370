"""The parts of `relive.Archive`."""
