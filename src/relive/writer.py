"""The methods that add steps, and the further writers of a buffer."""

from __future__ import annotations

from typing import Any, Generic, NoReturn, Protocol, TypeVar

from relive import _kernel
from relive._core.appender import Appender, Method
from relive._core.core import Core
from relive._core.storage import NoFastPath
from relive._util.casting import Array
from relive._util.closing import Closing

__all__ = ["Destination", "Method", "NoFastPath", "Writer", "Writing"]

Id = TypeVar("Id")
Ids = TypeVar("Ids")


class Destination(Protocol):
    """Where the steps of one writer go."""

    @property
    def fast_path(self) -> Any:
        """The kernel's `FastWriter`, or a `NoFastPath`."""

    def write(
        self,
        method: Method,
        values: tuple[Any, ...],
        extras: Any,
        streams: Any,
        priority: Any,
        ends: Array | None = None,
        /,
    ) -> Any: ...
    def end_episode(self, stream: int | None) -> None: ...


class Writing(Generic[Id, Ids]):
    """The add methods of buffers and of writers. On Ray, steps are sent later and have no ids."""

    # The kernel looks up `_writer.fast_path` by these names, and calls it with no Python frame.
    # The bodies below run if it declines, or if it can't sort a call's keywords.
    _writer: Destination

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
    ) -> Id:
        """Copies one step into the buffer, and returns its id.

        The step continues its stream's episode if the step before did not end and `obs` equals
        that step's `next_obs`. Otherwise it begins a new one. A step with a flag may have
        `next_obs=None`, if the episode's final observation is unknown.

        Raises:
            SchemaError: A value doesn't fit its field. Nothing has changed.
        """
        id: Id | None = self._writer.fast_path.try_add(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if id is None:
            values = obs, action, reward, next_obs, terminated, truncated
            id = self._writer.write("add", values, extras, stream, priority)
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
    ) -> Ids:
        """Adds a step of E environments, and returns the ids, `(E,)`.

        Every value has a leading axis of E rows, but one number may serve as `priority` or as a
        scalar extra. `streams` names each row's stream, and defaults to 0 to E - 1. It equals E
        calls of `add`, in order, except that one bad row refuses them all.
        """
        ids: Ids | None = self._writer.fast_path.try_add_batch(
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
    ) -> Ids:
        """Adds T consecutive steps of one stream, and returns the ids, `(T,)`.

        Every value has a leading axis of T rows, which may span several episodes. It equals T
        calls of `add`, except that one bad row refuses them all. With `next_obs=None`, each step
        leads to the next one's `obs`, and those with a flag, such as the last must have, to none.
        """
        ids: Ids | None = self._writer.fast_path.try_extend(
            obs, action, reward, next_obs, terminated, truncated, extras, stream, priority
        )
        if ids is None:
            values = obs, action, reward, next_obs, terminated, truncated
            ids = self._writer.write("extend", values, extras, stream, priority)
        return ids

    def end_episode(self, stream: int | None = None) -> None:
        """Ends the open episode of one stream, or of all of them. Its flags stay as given.

        The streams of other writers are not touched.
        """
        self._writer.end_episode(stream)


class Writer(Writing[int, Array], Closing):
    """Writes to a buffer on stream numbers of its own. Get one from `Buffer.writer()`.

    Give one to each agent, thread or wrapper that collects steps, so that their episodes never
    meet. It is a context manager, and a writer that is dropped is closed.
    """

    _writer: Appender

    def __init__(self, core: Core) -> None:
        self._writer = Appender(core)

    def close(self) -> None:
        """Cuts this writer's open episodes, so that they never count as whole.

        To keep them as whole ones, call `end_episode` first. It can't write afterwards.
        """
        self._writer.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Writer can't be copied or pickled, nor can an env that `record` has wrapped. Take a "
            "new one from the buffer, or copy `env.env` and record that"
        )
