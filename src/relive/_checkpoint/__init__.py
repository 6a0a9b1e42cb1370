"""Checkpoints: a zip of logical columns. docs/checkpoints.md describes the format."""
