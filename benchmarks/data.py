"""Synthetic steps with HalfCheetah's shapes, in episodes that really continue."""

from typing import Any, NamedTuple

import numpy as np

OBS, ACTION = 17, 6
EPISODE = 1000


class Shape(NamedTuple):
    """How many floats an observation and an action have."""

    obs: int
    action: int

    def __str__(self) -> str:
        return f"{self.obs} + {self.action} floats"


SHAPES = Shape(OBS, ACTION), Shape(40, 10), Shape(4, 1)
ANT = Shape(105, 8)


class Steps(NamedTuple):
    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any

    def at(self, index: Any) -> "Steps":
        return Steps(*(column[index] for column in self))

    @property
    def shape(self) -> Shape:
        return Shape(self.obs.shape[-1], self.action.shape[-1])


def make_steps(
    length: int, envs: int | None = None, episode: int = EPISODE, shape: Shape = SHAPES[0]
) -> Steps:
    """Arrays with leading axes `(length,)` or `(length, envs)`. The last step ends an episode."""
    rng, rows = np.random.default_rng(0), () if envs is None else (envs,)
    states = rng.random((length + 1, *rows, shape.obs), np.float32)
    truncated = np.zeros((length, *rows), bool)
    truncated[episode - 1 :: episode] = truncated[-1] = True
    next_obs = states[1:].copy()
    next_obs[truncated] += 1  # a final observation isn't the next episode's first
    return Steps(
        states[:-1],
        rng.random((length, *rows, shape.action), np.float32),
        rng.random((length, *rows), np.float32),
        next_obs,
        np.zeros_like(truncated),
        truncated,
    )
