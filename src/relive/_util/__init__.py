"""Small helpers that know nothing of buffers."""
