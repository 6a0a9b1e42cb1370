"""Adapters for other libraries. Each uses only the public API, and the core imports none."""
