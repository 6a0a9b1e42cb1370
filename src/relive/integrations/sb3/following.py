"""Makes a buffer's `n_steps` and `gamma` those of its model.

SB3 passes a custom buffer neither those two values nor the model. So the buffer looks for the model
among its callers, when it is built, when it is loaded, and when it is drawn from.
"""

import math
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from relive._util import arguments

_NEAR = 6  # how many calls may lie between a model's `train` and the draw


class FollowsModel:
    """While it is a model's `replay_buffer`, both attributes read and write the model's own."""

    _n_steps = 1
    _gamma: float | None = None
    # The attributes that the user has set, and that no model has yet been compared with.
    _chosen: frozenset[str] = frozenset()
    # Whether it has yet to meet a model. A one-step model then takes even a default `n_steps`.
    _is_new = False
    # A strong reference would make a cycle, which keeps a dropped model's steps in memory.
    _weak_model: Callable[[], Any] | None = None

    @property
    def n_steps(self) -> int:
        """The most steps in a return."""
        self._follow()
        return self._n_steps

    @n_steps.setter
    def n_steps(self, value: int) -> None:
        self._choose("n_steps", arguments.integer("n_steps", value))

    @property
    def gamma(self) -> float | None:
        """The discount within a return, or None if there is no model and none was given."""
        self._follow()
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._choose("gamma", arguments.number("gamma", value, most=1))

    def _meet_builder(self, n_steps: int | None, gamma: float | None) -> None:
        """Takes the constructor's options, and the model that is building this buffer, if any."""
        self._is_new = True
        if n_steps is not None:
            self.n_steps = n_steps
        if gamma is not None:
            self.gamma = gamma
        frame = _caller("_setup_model")
        model = _model_in(frame)
        # A subclass of a model may build further buffers, which are no `replay_buffer`.
        if model and model.replay_buffer is None and type(self) is model.replay_buffer_class:
            self._yield_to_load(model)
            self._weak_model = weakref.ref(model)
            self._agree_with(model)
            # From now on, and in its files, the model alone has the two values.
            options = model.replay_buffer_kwargs.items()
            model.replay_buffer_kwargs = {k: v for k, v in options if k not in ("n_steps", "gamma")}
        elif self._n_steps > 1 and self._gamma is None:
            raise ValueError("n_steps needs gamma too, since no SB3 model is building this buffer")

    def _yield_to_load(self, model: Any) -> None:
        """In `load`, options come from the file, and may be older than the model's own values."""
        frame = _caller("load", lambda frame: frame.f_locals.get("model") is model)
        if frame is None or "replay_buffer_kwargs" in (given := frame.f_locals.get("kwargs", {})):
            return
        self._chosen -= {"gamma"}
        if model.n_steps > 1 or "n_steps" in given or "n_steps" not in self._chosen:
            self._n_steps = model.n_steps

    def _meet_loader(self) -> None:
        if model := _model_in(_caller("load_replay_buffer")):
            self._weak_model = weakref.ref(model)

    def _meet_learner(self) -> None:
        """Brings both values up to date for a draw.

        A buffer may have been assigned to a model by hand, or serve two of them.
        """
        frame: FrameType | None = sys._getframe(2)
        for _ in range(_NEAR):
            if frame is None:
                break
            if frame.f_code.co_name == "train":
                if (model := _model_in(frame)) and model.replay_buffer is self:
                    self._weak_model = weakref.ref(model)
                break
            frame = frame.f_back
        self._follow()

    def _follow(self) -> Any:
        """Copies the values of the model whose buffer this is. Returns that model, or None."""
        model = self._weak_model and self._weak_model()
        if model is None or model.replay_buffer is not self:
            return None
        if self._is_new or self._chosen:
            self._agree_with(model)
        self._n_steps, self._gamma = model.n_steps, model.gamma
        return model

    def _choose(self, name: str, value: float) -> None:
        self._chosen -= {name}  # so that a refused value can be corrected
        if model := self._follow():
            setattr(model, name, value)
        else:
            self._chosen |= {name}
        setattr(self, f"_{name}", value)

    def _agree_with(self, model: Any) -> None:
        """Refuses a chosen value that isn't the model's. A model of one step takes the buffer's."""
        for name in sorted(self._chosen):
            ours, theirs = getattr(self, f"_{name}"), getattr(model, name)
            if not math.isclose(ours, theirs, rel_tol=1e-7) and (name, theirs) != ("n_steps", 1):
                raise ValueError(
                    f"the buffer was given {name}={ours}, but its model has {name}={theirs}. "
                    f"Pass {name} to the model alone, and the buffer follows it"
                )
        if model.n_steps == 1 and (self._is_new or "n_steps" in self._chosen):
            model.n_steps = self._n_steps
        self._n_steps, self._gamma = model.n_steps, model.gamma
        self._chosen, self._is_new = frozenset(), False

    def _without_model(self) -> dict[str, Any]:
        """The attributes for a pickle. A copy follows whichever model it is given to."""
        if not self._chosen:
            self._follow()
        left_out = "_weak_model", "_chosen", "_is_new"
        return {name: value for name, value in vars(self).items() if name not in left_out}


def _caller(name: str, fits: Callable[[FrameType], bool] = bool) -> FrameType | None:
    """The nearest running function of this name that `fits`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == name and fits(frame)):
        frame = frame.f_back
    return frame


def _model_in(frame: FrameType | None) -> Any:
    model = frame and frame.f_locals.get("self")
    return model if isinstance(model, OffPolicyAlgorithm) else None
