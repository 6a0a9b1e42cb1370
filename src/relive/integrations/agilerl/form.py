"""Where each key of an AgileRL transition lies in a relive step, and in which dtype."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor

import relive
from relive._util.nests import leaves, map_leaves

Step: TypeAlias = dict[str, Any]  # nested tensors or arrays, with a row for each env
Path: TypeAlias = tuple[str, ...]

CPU = torch.device("cpu")

DONE_KEYS = ("done", "termination", "terminated")


@dataclass(frozen=True)
class Form:
    """How a buffer stores transitions, as its first transition settles it.

    Attributes:
        keys: The transition's key for each of relive's fields that it fills. Every other key goes
            into the extra `rest`.
        rounded: The paths of the floating observations, which are stored as the buffer's dtype.
        bits: The paths in `rounded` that are stored as uint16, since NumPy lacks bfloat16.
        wide_reward: Whether `rest` has the reward too, since relive's own is float32.
        inner_axes: The transition's `batch_size` after its rows, such as a sequence's length.
    """

    keys: dict[str, str]
    rounded: frozenset[Path] = frozenset()
    bits: frozenset[Path] = frozenset()
    wide_reward: bool = False
    inner_axes: tuple[int, ...] = ()

    @classmethod
    def of_steps(cls, step: Step, dtype: torch.dtype) -> "Form":
        """The form for single steps. Keys that match relive's fields get its checks and savings."""
        keys = {"action": "action"} if "action" in step else {}
        for obs in ("state", "obs"):
            if _are_alike(step.get(obs), step.get(f"next_{obs}")):
                keys |= {"obs": obs, "next_obs": f"next_{obs}"}
        # Several agents' rewards and dones are nests, and may be NaN.
        if _is_reward(step.get("reward")) and not isinstance(step.get("done"), dict):
            keys["reward"] = "reward"
        if _has_one_per_env(step.get("done")):
            keys["terminated"] = "done"
        is_wide = "reward" in keys and step["reward"].dtype == dtype == torch.float64
        return cls(keys, *_floating_observations(step, keys, dtype), is_wide)

    @classmethod
    def of_windows(
        cls, step: Step, dtype: torch.dtype, reward: str, done: str | None, next_obs: str
    ) -> "Form":
        """The form for n-step returns, which need a reward, a flag and a next observation."""
        done = next((key for key in (done, *DONE_KEYS) if key in step), None)
        if done is None:
            raise relive.SchemaError(f"done: the transition has none of {', '.join(DONE_KEYS)}")
        _require(step, reward, next_obs)
        if not _has_one_per_env(step[done]):
            raise relive.SchemaError(f"{done}: n-step returns need one flag for each env")
        keys = {"reward": reward, "terminated": done}
        if "action" in step:
            keys["action"] = "action"
        for obs in (next_obs.removeprefix("next_"), "obs", "state"):
            if obs != next_obs and _are_alike(step.get(obs), step[next_obs]):
                keys |= {"obs": obs, "next_obs": next_obs}
                break
        else:
            keys["next_alone"] = next_obs  # an extra named next_* is that of a window's last step
        return cls(keys, *_floating_observations(step, keys, dtype))

    def narrowed(self, step: Step, dtype: torch.dtype) -> Step:
        """Casts a step for storage. Refuses a value that `dtype` would ruin, now or in a batch."""

        def narrow(path: Path, value: Any) -> Any:
            if path in self.bits:
                return _checked_cast(path, value, torch.bfloat16).view(torch.uint16)
            if value.dtype == dtype or not value.is_floating_point():
                return value
            rounded = _checked_cast(path, value, dtype)
            is_finer = dtype.itemsize > value.dtype.itemsize
            return rounded if is_finer or path in self.rounded else value

        return _map_paths(narrow, step)

    def write(
        self, buffer: relive.Buffer, step: Step, rows: int, truncated: Any, **options: Any
    ) -> Any:
        _require(step, *self.keys.values())
        rest, zeros = dict(step), np.zeros(rows, bool)
        fields = {field: rest.pop(key) for field, key in self.keys.items()}
        if self.wide_reward:
            rest["reward"] = fields["reward"]
        empty = {"obs": (), "action": (), "reward": zeros, "next_obs": (), "terminated": zeros}
        truncated = zeros if truncated is None else truncated
        return buffer.add_batch(**empty | fields, truncated=truncated, rest=rest, **options)

    def read(self, batch: relive.Batch, done: Any = None) -> Step:
        step = {key: batch[field] for field, key in self.keys.items()}
        if key := self.keys.get("terminated"):
            step[key] = step[key].astype(np.float32) if done is None else done
        step.update(batch["rest"])
        return step

    def to_tensordict(
        self, step: Step, rows: int, dtype: torch.dtype, device: Any, on_cpu: bool = True
    ) -> Any:
        """Builds AgileRL's batch. As in its own buffers, a value with one axis becomes a column."""
        tensors = self._tensors(step, dtype, ())
        if self.inner_axes or not (on_cpu and device in ("cpu", CPU)):
            return TensorDict(tensors, [rows, *self.inner_axes], device=device)
        # The constructor's checks take as long as a draw, and these tensors are known to pass.
        return TensorDict._new_unsafe(tensors, torch.Size((rows,)), CPU)

    def with_keys(self, samples: Any, **tensors: torch.Tensor) -> Any:
        """Adds tensors that have a value for each row, and so lack the batch's inner axes."""
        if self.inner_axes:
            samples.batch_size = samples.batch_size[:1]
        for key, tensor in tensors.items():
            samples.set(key, tensor)
        return samples

    def _tensors(self, nest: Step, dtype: torch.dtype, path: Path) -> Step:
        tensors = {}
        for key, value in nest.items():
            if type(value) is dict:
                tensors[key] = self._tensors(value, dtype, (*path, key))
                continue
            tensor = value if value.ndim > 1 else value[:, None]
            if type(tensor) is np.ndarray:
                tensor = torch.from_numpy(tensor)
            if tensor.dtype is not dtype:
                if (*path, key) in self.bits:
                    tensor = tensor.view(torch.bfloat16)
                if tensor.is_floating_point():
                    tensor = tensor.to(dtype)
            tensors[key] = tensor
        return tensors


def as_collection(data: Any) -> Any:
    """A TensorDict or a `Transition` as it is, or a dict of tensors or arrays as a TensorDict."""
    if type(data) is TensorDict or is_tensor_collection(data):
        return data
    if not isinstance(data, Mapping):
        raise TypeError(f"expected a TensorDict, a Transition or a dict, got {type(data).__name__}")
    return TensorDict(dict(data)).auto_batch_size_(1)


def step_of(data: Any) -> tuple[Step, int]:
    """The tensors of a TensorDict or a `Transition`, and their number of rows."""
    step = _tensors_of(data)
    first = next(leaves(step), None)
    if first is None or not first.ndim:
        raise relive.SchemaError("expected tensors with a leading axis, of a row for each env")
    return step, first.shape[0]


def _tensors_of(data: Any) -> Step:
    if type(data) is not TensorDict and is_tensorclass(data):
        data = data.to_tensordict()
    step = dict(data.items())
    for key, value in step.items():
        if not isinstance(value, torch.Tensor):
            if is_non_tensor(value):
                raise relive.SchemaError(f"{key}: only tensors can be stored, and this isn't one")
            step[key] = _tensors_of(value)
    return step


def _require(step: Step, *keys: str) -> None:
    for key in keys:
        if key not in step:
            raise relive.SchemaError(f"{key}: missing from the transition")


def _checked_cast(path: Path, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if value.dtype == dtype:
        return value
    rounded = value.to(dtype)
    if value.is_floating_point() and value.dtype.itemsize < dtype.itemsize:
        return rounded
    if rounded.isinf().any() and (rounded.isinf() & value.isfinite()).any():
        raise relive.SchemaError(f"{'.'.join(path)}: these values are too large for {dtype}")
    if path[0] == "action" or not value.is_floating_point():
        exact = value.double()
        if ((exact == exact.round()) & (exact != rounded)).any():
            raise relive.SchemaError(f"{'.'.join(path)}: {dtype} can't hold these whole numbers")
    return rounded


def _floating_observations(
    step: Step, keys: dict[str, str], dtype: torch.dtype
) -> tuple[frozenset[Path], frozenset[Path]]:
    """The values of `Form.rounded` and `Form.bits`."""
    observed = "obs", "next_obs", keys.get("obs"), keys.get("next_obs")
    found = leaves(_map_paths(lambda path, value: [path, value.is_floating_point()], step))
    paths = frozenset(path for path, is_float in found if is_float and path[0] in observed)
    return paths, paths if dtype == torch.bfloat16 else frozenset()


def _are_alike(one: Any, other: Any) -> bool:
    def outline(value: torch.Tensor) -> list[Any]:
        shape = () if value.shape[1:].numel() == 1 else value.shape[1:]
        return [shape, value.is_floating_point() or value.dtype]

    if one is None or other is None:
        return False
    return bool(map_leaves(outline, one) == map_leaves(outline, other))


def _has_one_per_env(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[1:].numel() == 1


def _is_reward(value: Any) -> bool:
    return _has_one_per_env(value) or (isinstance(value, torch.Tensor) and value.ndim == 2)


def _map_paths(function: Callable[[Path, Any], Any], nest: Step, path: Path = ()) -> Step:
    return {
        key: _map_paths(function, value, (*path, key))
        if type(value) is dict
        else function((*path, key), value)
        for key, value in nest.items()
    }
