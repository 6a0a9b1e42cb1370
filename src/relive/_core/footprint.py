"""The early warning for a buffer that won't fit when it is full."""

from collections.abc import Mapping

from relive._core import memory
from relive._core.row_format import FrameField, RowFormat
from relive._core.settings import Settings
from relive._core.stacks import LARGE_LEAF, split
from relive._util.casting import Array
from relive._util.nests import Nest
from relive.errors import warn
from relive.schema import Field

INDEX_BYTES = 5
PRIORITY_BYTES = 19
MAX_GUESSED_FRAMES = 16

Example = Mapping[Field, Array]  # the first steps, if they are known


def index_bytes(settings: Settings) -> int:
    """What a step takes in memory, wherever its row is."""
    return INDEX_BYTES + PRIORITY_BYTES * settings.sampler._has_priorities


def check_size(row_format: RowFormat, settings: Settings, example: Example | None) -> None:
    """Expects one new frame for each step, unless the example shows that the data isn't a stack."""
    if settings.device is not None:
        if settings.device.type == "cpu":  # any other fails at once, as it takes all it needs
            warn_if_too_large(
                row_format, settings, sum(2 * c.obs.nbytes for c in row_format.frame_fields)
            )
        return
    frame_bytes, hints = 0, []
    for framed in row_format.frame_fields:
        stack = framed.stack
        if stack.frames == 1:
            frame_bytes += stack.frame_bytes
            hints += _stack_hint(framed, example) if stack.frame_bytes >= LARGE_LEAF else []
        elif not example or stack.is_shifted(example[framed.obs], example[framed.next_obs]):
            frame_bytes += stack.frame_bytes
        else:
            frame_bytes += framed.obs.nbytes
            hints.append(f"check frame_stack, since {framed.obs.name} doesn't look like a stack")
            for hint in _stack_hint(framed, example):
                warn(f"these options share no frames: {hint}")
    if settings.compress:  # judged again once some frames are stored
        frame_bytes, hints = 0, []
    warn_if_too_large(row_format, settings, frame_bytes, tuple(hints))


def warn_if_too_large(
    row_format: RowFormat, settings: Settings, frame_bytes: float, hints: tuple[str, ...] = ()
) -> None:
    """`frame_bytes` is what each step adds to the frame log."""
    per_step = row_format.row_bytes + frame_bytes
    if settings.scratch_dir is None:
        per_step += index_bytes(settings)
    needed, (room, where) = (
        settings.capacity * per_step,
        memory.available_bytes(settings.scratch_dir),
    )
    if needed <= room:
        return
    options = list(hints)
    large = [framed.obs for framed in row_format.frame_fields if framed.obs.nbytes >= LARGE_LEAF]
    if large and not settings.compress:
        options.append("pass compress=True")
    if any(field.dtype.kind == "f" for field in large):
        options.append("store images as uint8")
    if settings.scratch_dir is None:
        options.append("pass scratch_dir= to keep it on disk")
    options.append(f"lower the capacity to under {int(room // per_step):,}")
    warn(
        f"when full, this buffer will need about {needed / 1e9:,.3g} GB ({settings.capacity:,} "
        f"steps of {per_step:,.0f} bytes), and there is {room / 1e9:,.3g} GB {where}. "
        f"To make it fit: {'; or '.join(options)}"
    )


def _stack_hint(framed: FrameField, example: Example | None) -> list[str]:
    field = framed.obs
    if not example:
        return [f"pass frame_stack=, if {field.name} is a stack of frames"]
    for frames in range(MAX_GUESSED_FRAMES, 1, -1):
        for axis in (0, -1):
            if field.shape[axis] % frames == 0:
                stack = split(field, frames, axis)
                if stack.is_shifted(example[field], example[framed.next_obs]):
                    option: Nest = frames
                    for key in reversed(field.path[1:]):
                        option = {key: option}
                    options = f"frame_stack={option}" + (", stack_axis=-1" if axis else "")
                    return [f"pass {options}, since {field.name} looks like a stack of frames"]
    return []
