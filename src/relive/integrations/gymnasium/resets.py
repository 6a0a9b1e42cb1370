"""What a vector env really does when it resets, which isn't always what it was asked to."""

from __future__ import annotations

from typing import Any

import numpy as np

from relive._util.casting import Array
from relive._util.nests import leaves
from relive.integrations.gymnasium.host import AutoresetMode, VectorEnv, gym
from relive.integrations.gymnasium.rows import as_mask


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first, because envs of one class may share their metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(
            "this vector env doesn't say when it resets: set env.metadata['autoreset_mode']"
        )
    return AutoresetMode(mode)


def were_reset(env: VectorEnv[Any, Any, Any], mask: Array, before: Any, after: Any) -> Array:
    """Which envs a reset changed. Some ignore `reset_mask`, as only their observations show."""
    # These classes obey the mask, though a wrapper that adds noise would change every observation.
    if isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        return mask
    for old, new in zip(leaves(before), leaves(after), strict=True):
        mask = mask | np.array([_differ(*pair) for pair in zip(old, new, strict=True)])
    return mask


def _differ(old: Any, new: Any) -> bool:
    if isinstance(old, str):
        return bool(old != new)
    # The first add may have settled another dtype.
    return bool(old.tobytes() != new.astype(old.dtype).tobytes())


def running_after_reset(
    env: VectorEnv[Any, Any, Any], mode: AutoresetMode, running: Array | None, was_reset: Array
) -> Array:
    """The envs whose next step is real. `running` is that mask before the reset, if known.

    Two of Gymnasium's classes still spend a step on the reset of an env that had finished, even
    though it was reset in between.
    """
    base: Any = env.unwrapped
    if mode is AutoresetMode.NEXT_STEP:
        if isinstance(base, gym.vector.AsyncVectorEnv) and not base.shared_memory:
            if running is None:
                raise RuntimeError(
                    "an earlier step or reset didn't finish, and without shared memory even a "
                    "reset leaves it unknown which envs will only reset at their next step. "
                    "Build and record a new AsyncVectorEnv"
                )
            return running
        # By name, so that JAX need not be imported.
        if any(kind.__name__ == "FunctionalJaxVectorEnv" for kind in type(base).__mro__):
            return ~as_mask("prev_done", base.prev_done)
    return was_reset if running is None else running | was_reset
