"""Where a buffer's bytes live, and how they are written and fetched."""
