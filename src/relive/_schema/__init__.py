"""The parts of a schema: its fields, how they are inferred, and items of varying size."""
