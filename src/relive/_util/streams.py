"""Hands CUDA tensors from one thread to another.

Each thread has a current device and stream, and CUDA orders work only within a stream. Without
CUDA, every stream here is None.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from relive._util.casting import is_tensor


class Written(NamedTuple):
    """The point in a stream up to which a result's work was queued."""

    stream: Any
    event: Any


def current_stream() -> Any:
    torch = sys.modules.get("torch")
    cuda = getattr(torch, "cuda", None)  # another thread may still be importing torch
    return cuda.current_stream() if cuda and cuda.is_initialized() else None


def use_stream(stream: Any) -> None:
    """Makes this thread's work go to the stream, and so to its device."""
    if stream is not None:
        sys.modules["torch"].cuda.set_stream(stream)


def mark_written() -> Written | None:
    stream = current_stream()
    return None if stream is None else Written(stream, stream.record_event())


def hand_over(result: Any, written: Written, stream: Any) -> None:
    """Makes the result safe to use in this stream, which may not be the one that wrote it."""
    stream = stream or current_stream()  # the draw itself may have started CUDA
    if stream == written.stream:
        return
    stream.wait_event(written.event)
    for tensor in _cuda_tensors_in(result, set()):
        tensor.record_stream(stream)  # or its memory could be reused while it is still being read


def _cuda_tensors_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """A transform may return any containers, or an object that has tensors as its attributes."""
    if is_tensor(value):
        if value.is_cuda:
            yield value
    elif id(value) not in seen and not callable(value):
        seen.add(id(value))
        if isinstance(value, Mapping):
            children = [value[key] for key in value.keys()]  # noqa: SIM118 (a TensorDict has rows)
        elif isinstance(value, list | tuple):
            children = list(value)
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            children = [getattr(value, name, None) for name in names]
        for child in children:
            yield from _cuda_tensors_in(child, seen)
