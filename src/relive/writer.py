"""A further writer of a buffer."""

from __future__ import annotations

from typing import Any, NoReturn

from relive import _kernel
from relive._storage.lazy import LazyStorage
from relive._storage.lazy_writer import LazyWriter
from relive._util.casting import Array


class Writer:
    """Writes to a buffer on stream numbers of its own. Get one from `Buffer.writer()`.

    Give one to each agent, thread or wrapper that collects steps, so that their episodes never
    meet. It is a context manager, and a writer that is dropped is closed.
    """

    def __init__(self, lazy: LazyStorage) -> None:
        self._writer = LazyWriter(lazy)

    @_kernel.with_fast_path
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> int:
        """As `Buffer.add`."""
        id = self._writer.fast_path.try_add(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if id is None:
            values = obs, action, reward, next_obs, terminated, truncated
            id = int(self._writer.write("add", values, extras, stream, priority)[0])
        return id

    @_kernel.with_fast_path
    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> Array:
        """As `Buffer.add_batch`."""
        ids = self._writer.fast_path.try_add_batch(
            obs, action, reward, next_obs, terminated, truncated, extras, streams, priority
        )
        if ids is None:
            values = obs, action, reward, next_obs, terminated, truncated
            ids = self._writer.write("add_batch", values, extras, streams, priority)
        return ids

    @_kernel.with_fast_path
    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> Array:
        """As `Buffer.extend`."""
        ids = self._writer.fast_path.try_extend(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if ids is None:
            values = obs, action, reward, next_obs, terminated, truncated
            ids = self._writer.write("extend", values, extras, stream, priority)
        return ids

    def end_episode(self, stream: int | None = None) -> None:
        """As `Buffer.end_episode`, for this writer's streams."""
        self._writer.end_episode(stream)

    def close(self) -> None:
        """Ends this writer's open episodes. It can't write afterwards."""
        self._writer.close()

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Writer can't be copied or pickled, nor can an env that `record` has wrapped. Take a "
            "new one from the buffer, or copy `env.env` and record that"
        )
