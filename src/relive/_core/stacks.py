"""Which leaves of an observation go to the frame log, and how each splits into frames."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from relive._util import arguments
from relive._util.casting import Array
from relive._util.nests import Nest, Path, format_path, leaves
from relive.errors import SchemaError
from relive.schema import Field

FrameStack: TypeAlias = int | Mapping[str | int, "FrameStack"] | None

# From this many bytes on, a leaf is stored once. A smaller one is drawn faster from its row.
SHARED_LEAF = 256
# From this many on, it is also worth compressing, or leaving in a file.
LARGE_LEAF = 1024
MAX_FRAMES = 1024


class StackShape(NamedTuple):
    """A value's bytes are an array of this shape, and frame k is `[:, k, :]`."""

    outer: int
    frames: int
    inner: int

    @property
    def frame_bytes(self) -> int:
        return self.outer * self.inner

    def view(self, value: Array) -> Array:
        """Contiguous values as bytes, `(rows, frames, outer, inner)`."""
        return value.reshape(-1).view("u1").reshape(-1, *self).swapaxes(1, 2)

    def is_shifted(self, obs: Array, next_obs: Array) -> bool:
        """Whether `next_obs` is `obs` with the oldest frame dropped and a new one added."""
        return bool((self.view(obs)[:, 1:] == self.view(next_obs)[:, :-1]).all())


def checked_frame_stack(value: Any, name: str = "frame_stack") -> FrameStack:
    if isinstance(value, Mapping):
        return {key: checked_frame_stack(value[key], f"{name}[{key!r}]") for key in value}
    return None if value is None else arguments.integer(name, value, most=MAX_FRAMES)


def choose_stacks(
    obs: Nest, frame_stack: FrameStack, axis: int, compress: bool
) -> dict[Field, StackShape]:
    least = LARGE_LEAF if compress else SHARED_LEAF  # a buffer compresses all its frames or none
    stacks = {f: StackShape(1, 1, f.nbytes) for f in leaves(obs) if f.nbytes >= least}
    for field, frames in _named_leaves(obs, frame_stack, ("obs",)):
        stacks[field] = split(field, frames, axis)
    return {field: stacks[field] for field in leaves(obs) if field in stacks}


def split(field: Field, frames: int, axis: int) -> StackShape:
    shape = field.shape
    if field.ragged:
        raise SchemaError(f"frame_stack: {field.name} varies in size, so it has no frames")
    if not -len(shape) <= axis < len(shape):
        raise SchemaError(f"stack_axis: {field.name} has the shape {shape}, with no axis {axis}")
    if shape[axis] % frames or not field.nbytes:
        raise SchemaError(
            f"frame_stack: axis {axis} of {field.name}, whose shape is {shape}, doesn't divide "
            f"into {frames} frames"
        )
    outer = math.prod(shape[:axis]) if frames > 1 else 1
    return StackShape(outer, frames, field.nbytes // outer // frames)


def _named_leaves(obs: Nest, frame_stack: FrameStack, path: Path) -> Iterator[tuple[Field, int]]:
    keys = [] if isinstance(obs, Field) else list(obs if type(obs) is dict else range(len(obs)))
    if isinstance(frame_stack, Mapping):
        for key, child in frame_stack.items():
            if key not in keys:
                has = f"only {keys}" if keys else "since it is a single array"
                raise SchemaError(f"frame_stack: {format_path(path)} has no key {key!r}, {has}")
            yield from _named_leaves(obs[key], child, (*path, key))
    elif frame_stack is not None:
        if not isinstance(obs, Field):
            raise SchemaError(
                f"frame_stack: {format_path(path)} is nested, so say which of {keys} is the stack, "
                f"as in frame_stack={dict.fromkeys(keys[:1], frame_stack)}"
            )
        yield obs, frame_stack
