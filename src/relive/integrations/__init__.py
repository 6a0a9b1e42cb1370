"""Adapters for other libraries, over the public API and `_internal`. The core imports none."""
