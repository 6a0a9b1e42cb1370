"""Keeps what AgileRL's loop doesn't pass on: truncations, and which steps only reset an env."""

import sys
from types import FrameType
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from relive import SchemaError
from relive.integrations import _migrations
from relive.integrations.gymnasium.rows import as_mask


def refuse_unwatched_loop(memory: object) -> None:
    """Raises if AgileRL's own loop is giving an env's steps to this buffer, which doesn't watch.

    The steps themselves can't tell: after a truncation, a reset row looks like any other step.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name == "add":  # a subclass may add frames of this name
        frame = frame.f_back
    if not frame or frame.f_globals.get("__name__") != "agilerl.training.train_off_policy":
        return
    name = "memory" if frame.f_locals.get("n_step_memory") is None else "n_step_memory"
    if frame.f_locals.get(name) is memory:
        raise SchemaError(
            "AgileRL's loop would store steps that only reset an env as experience, and doesn't "
            f"pass on truncations. Train on env = {name}.watch(env), or with a LocalTrainer set "
            f"trainer.env = trainer.{name}.watch(trainer.env). To store such steps all the "
            "same, build the buffers with check_collection=False"
        )


class LastStep:
    """What a watcher has seen. A buffer holds this and no env, so that it can be pickled."""

    def __init__(self, envs: int) -> None:
        self.is_real = np.ones(envs, bool)
        self.truncated = np.zeros(envs, bool)
        self.finished = np.zeros(envs, bool)
        self.were_reset: set[int] = set()  # the envs that `reset` has reset since the last add
        self.unread = 0  # env steps since the last add
        self.was_refused = False  # whether the last add raised

    def require_fresh(self, rows: int) -> None:
        if self.unread != 1:
            raise RuntimeError(
                "each step of a watched env must be added at once. With an n_step_memory, "
                "call watch on that and not on its partner"
            )
        if rows != len(self.is_real):
            raise ValueError(f"expected a row for each of {len(self.is_real)} envs, got {rows}")


class Watcher(VectorWrapper[Any, Any, Any, Any, Any]):
    def __init__(self, env: Any) -> None:
        if not isinstance(env, Env | VectorEnv):
            raise TypeError(f"watch takes a Gymnasium env or vector env, got {type(env).__name__}")
        envs: Any = env if isinstance(env, VectorEnv) else SyncVectorEnv([lambda: env])
        mode = getattr(envs.unwrapped, "autoreset_mode", None)
        mode = mode or envs.metadata.get("autoreset_mode")
        if AutoresetMode(mode or AutoresetMode.NEXT_STEP) is not AutoresetMode.NEXT_STEP:
            raise ValueError(f"AgileRL's loop needs next-step autoreset, and this env has {mode}")
        super().__init__(envs)
        self.last = LastStep(self.num_envs)

    def reset(self, **options: Any) -> Any:
        mask = (options.get("options") or {}).get("reset_mask")  # read first: the env removes it
        result = self.env.reset(**options)
        mask = np.ones(self.num_envs, bool) if mask is None else as_mask("reset_mask", mask)
        self.last.finished = self.last.finished & ~mask
        self.last.were_reset.update(np.flatnonzero(mask).tolist())
        self.last.unread = 0
        return result

    def step(self, actions: Any) -> Any:
        result, last = self.env.step(actions), self.last
        last.is_real, last.truncated = ~last.finished, as_mask("truncated", result[3]).copy()
        last.finished = as_mask("terminated", result[2]) | last.truncated
        # A step that the buffer refused may be offered again, or left out.
        last.unread, last.was_refused = 1 if last.was_refused else last.unread + 1, False
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.agilerl_watcher(state))
