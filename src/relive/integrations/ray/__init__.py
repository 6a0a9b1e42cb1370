"""One buffer, spread over the actors of a Ray cluster."""

from relive.errors import needs

with needs("ray", "ray"):
    from relive.integrations.ray.buffer import RemoteBuffer

__all__ = ["RemoteBuffer"]
