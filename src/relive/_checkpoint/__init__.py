"""Checkpoints: logical columns, in a zip or a folder. docs/formats.md describes both."""
