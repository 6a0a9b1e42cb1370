"""SB3's replay buffer interface, over a relive buffer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

import relive
from relive._kernel import is_unset_in_all
from relive._util.casting import FLOAT32, Array
from relive.integrations import _migrations
from relive.integrations._adoption import adopt_everywhere
from relive.integrations._internal import STEP_KEYS, options_of, wait_for_saves
from relive.integrations._overrides import find_overrides
from relive.integrations.sb3.arrays import StockArrays, run_length
from relive.integrations.sb3.copying import Run, adapter_runs, stock_runs
from relive.integrations.sb3.following import FollowsModel
from relive.integrations.sb3.options import check_names
from relive.integrations.sb3.placement import Placed, Postponed
from relive.integrations.sb3.shapes import TIME_LIMIT, fit_step, split_done
from relive.options import HostOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CPU = torch.device("cpu")


class ReplayBuffer(FollowsModel, StockArrays):
    """Stands in for SB3's `ReplayBuffer`, for any observations and any `n_steps` of its model.

    SB3's arrays, such as `observations`, are read-only copies that are built on each access.

    Args:
        optimize_memory_usage: Changes nothing here, since large observations are stored once.
        n_steps: The most steps in a return. By default the model's, or 1 without a model.
        gamma: The discount. A buffer with no model needs it if `n_steps > 1`.
        handle_timeout_termination: If False, a time limit counts as a termination.
        **buffer_options: For `relive.Buffer`, such as `frame_stack`, `compress` or `scratch_dir`.
            By default the seed is drawn from NumPy's global generator, which the model seeds.

    Attributes:
        buffer: The `relive.Buffer` underneath.
    """

    _HOOKS: ClassVar[tuple[str, ...]] = (
        *("add", "sample", "sample_weighted", "reset", "size", "to_torch", "_get_samples"),
        *("_normalize_obs", "_normalize_reward", "_maybe_cast_dtype"),
    )
    _REFUSED_HOOKS: ClassVar[dict[str, str]] = {}
    _overrides: frozenset[str] = frozenset()
    _drawn: tuple[Array, Array] | None = None  # the rows and ids that an override was just given

    _further_options: tuple[str, ...] = ()
    _always_gives_discounts = False
    _hindsight: relive.Hindsight | None = None
    # Without shared memory, a shared buffer loads as a private one. Its copies must refuse changes.
    _is_meant_to_be_shared = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._overrides = find_overrides(cls, cls._HOOKS, cls._REFUSED_HOOKS)

    # SB3's constructor isn't called, since it would allocate its own arrays.
    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
        **buffer_options: Unpack[HostOptions],
    ) -> None:
        check_names(type(self).__name__, buffer_options, self._further_options)
        self._meet_builder(n_steps, gamma)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.buffer_size = max(buffer_size // n_envs, 1)  # in rows of `n_envs` steps, as in SB3
        self.device, self.n_envs = get_device(device), n_envs
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._never = np.zeros(n_envs, bool)

        # SB3's policies work in float32, so it holds float64 actions as that.
        if (dtype := self._maybe_cast_dtype(action_space.dtype)) != action_space.dtype:
            action_space = spaces.Box(0, 1, action_space.shape, cast(Any, dtype))
        schema = relive.Schema.from_spaces(observation_space, action_space, **self._extras())
        random_state = np.random.get_state()  # noqa: NPY002
        if "seed" not in buffer_options:
            # The draw advances the generator, so the next buffer gets another seed.
            buffer_options["seed"] = int(np.random.randint(2**63, dtype=np.int64))  # noqa: NPY002
        options: Any = {"capacity": self.buffer_size * n_envs, "schema": schema, **buffer_options}
        try:
            self.buffer = relive.Buffer(**options)
        except BaseException as error:
            if not isinstance(error, OSError) or options.get("scratch_dir") is None:
                np.random.set_state(random_state)  # noqa: NPY002
                raise
            # SB3 builds a buffer even for a model that is loaded elsewhere, only to predict.
            self.buffer = cast(relive.Buffer, Postponed(self, options))
        self._is_meant_to_be_shared = bool(options.get("shared"))
        if not self._is_meant_to_be_shared:
            adopt_everywhere(self)

    def _extras(self) -> dict[str, Any]:
        return {}

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: Any,
        **extras: Any,
    ) -> None:
        truncated = self._never
        if self.handle_timeout_termination and not is_unset_in_all(infos, TIME_LIMIT, self.n_envs):
            done, truncated = split_done(done, infos, self.n_envs)
        try:
            if extras:
                self.buffer.add_batch(obs, action, reward, next_obs, done, truncated, **extras)
            else:  # unpacking an empty dict would take a tenth of the add's time
                self.buffer.add_batch(obs, action, reward, next_obs, done, truncated)
            return
        except relive.SchemaError:
            values = obs, action, reward, next_obs, done, truncated
        # SB3 takes more shapes than a VecEnv gives. Only such values pay for a reshape.
        step = self._fit(dict(zip(STEP_KEYS, values, strict=True)), self.n_envs)
        self.buffer.add_batch(**step, **extras)

    def _fit(self, step: dict[str, Any], count: int) -> dict[str, Any]:
        assert self.buffer.schema is not None
        return fit_step(step, self.buffer.schema.fields, count)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        if hasattr(self.buffer.sampler, "alpha"):
            raise ValueError(
                "SB3's own algorithms would ignore the weights and never update the priorities: "
                "use PrioritizedDQN or PrioritizedSAC, or call sample_weighted"
            )
        return self._draw(batch_size, env, None)[0]

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, beta: float | None = None
    ) -> tuple[Any, torch.Tensor, Any]:
        """SB3's samples, their weights `(B, 1)`, and their ids for `buffer.update_priorities`."""
        if "sample" in self._overrides and "sample_weighted" not in self._overrides:
            raise TypeError(
                f"{type(self).__name__} overrides sample, which a draw with weights would skip. "
                "Override sample_weighted too, or _get_samples in place of both"
            )
        samples, batch = self._draw(batch_size, env, beta)
        if batch is None:
            raise TypeError(
                f"{type(self).__name__} chooses steps itself, so the weights and priorities would "
                "be those of other steps. Pass the given batch_inds on to super()._get_samples"
            )
        return samples, self._to_device(batch.weight[:, None]), batch.id

    def _draw(
        self, count: int, env: VecNormalize | None, beta: float | None
    ) -> tuple[Any, relive.Batch | None]:
        """SB3's samples, and the draw that they come from, unless a subclass chose other steps."""
        self._meet_learner()
        if "_get_samples" not in self._overrides:
            batch = self.buffer.sample(count, beta=beta, **self._read_options(env))
            return self._as_samples(batch, env), batch
        batch = self.buffer.sample(count, beta=beta, fields=())
        rows = self._slots_of(batch.id) // self.n_envs
        self._drawn = rows.copy(), batch.id
        try:
            with self._lazy_arrays():
                samples = self._get_samples(rows, env=env)
            if self._n_steps > 1 and getattr(samples, "discounts", None) is None:
                raise TypeError(
                    f"n_steps is {self._n_steps}, but {type(self).__name__}._get_samples returns "
                    "no discounts. Build on super()._get_samples, as with samples._replace(...)"
                )
            return samples, batch if self._drawn is None or self.n_envs == 1 else None
        finally:
            self._drawn = None

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> Any:
        """The samples at these rows, each of a random env."""
        self._follow()
        if self._drawn and np.array_equal(batch_inds, self._drawn[0]):
            ids, self._drawn = self._drawn[1], None  # the draw has chosen the envs too
        else:
            envs = np.random.randint(self.n_envs, size=len(batch_inds))  # noqa: NPY002 (as in SB3)
            ids = self._ids_at(np.asarray(batch_inds), envs)
        if not self._is_stored(ids).all():
            raise IndexError(f"only {self.size():,} of the buffer's rows have been written")
        options: dict[str, Any] = self._read_options(env) | {"hindsight": None}
        return self._as_samples(self.buffer.get(ids, **options), env)

    def _read_options(self, env: VecNormalize | None) -> dict[str, Any]:
        transform: Any = None
        if "_normalize_reward" in self._overrides or (env is not None and env.norm_reward):
            transform = partial(self._normalized_rewards, env)
        return {
            "n_step": self._n_steps,
            "gamma": self._gamma if self._n_steps > 1 else None,
            "reward_transform": transform,
            "hindsight": self._hindsight,
        }

    def _normalized_rewards(self, env: VecNormalize | None, rewards: Array) -> Array:
        return np.reshape(self._normalize_reward(rewards.reshape(-1, 1), env), rewards.shape)

    def _as_samples(self, batch: relive.Batch, env: VecNormalize | None) -> Any:
        tensor: Any = torch.from_numpy if self.device == _CPU else self._to_device
        if "to_torch" in self._overrides:
            tensor = self.to_torch

        def observations(obs: Any) -> Any:
            if type(obs) is not dict:
                return tensor(self._normalize_obs(_with_an_axis(obs), env))
            normalized: Any = self._normalize_obs({k: _with_an_axis(obs[k]) for k in obs}, env)
            return {key: tensor(rows) for key, rows in normalized.items()}

        discounts = None
        if self._n_steps > 1 or self._always_gives_discounts:
            # Unlike `batch.discount`, SB3's isn't 0 at a termination.
            discounts = tensor(np.power(self._gamma or 0, batch.steps[:, None], dtype=FLOAT32))
        kind: Any = DictReplayBufferSamples if type(batch.obs) is dict else ReplayBufferSamples
        return kind(
            observations(batch.obs),
            tensor(batch.action.reshape(-1, self.action_dim)),
            observations(batch.next_obs),
            tensor(batch.terminated[:, None].astype(FLOAT32)),
            tensor(batch.reward[:, None]),
            discounts,
        )

    def _to_device(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def save(
        self, path: str | os.PathLike[str], *, wait: bool = True, incremental: bool = False
    ) -> Future[None] | None:
        """Saves the steps as `relive.Buffer.save` does, without SB3's pickle. See `restore`."""
        self._refuse_infos()
        return self.buffer.save(path, wait=wait, incremental=incremental)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the steps and the random state by those saved. This buffer's options stay.

        Raises:
            SchemaError: The saved steps are from other spaces. Nothing has changed.
        """
        self._refuse_infos()
        schema = self.buffer.schema  # this read builds a postponed buffer
        options: dict[str, Any] = options_of(self.buffer) | {"schema": schema}
        del options["seed"]
        wait_for_saves(self.buffer)
        self.buffer = relive.Buffer.load(path, **options)
        self._first_id = 0 if self.full else self.buffer.stats().added - len(self.buffer)
        self._cut_ids = ()

    def _refuse_infos(self) -> None:
        if self._extras():
            raise ValueError(
                "a checkpoint can't hold the objects that copy_info_dict keeps: use the model's "
                "save_replay_buffer and load_replay_buffer"
            )

    def extend_from(self, other: stock.ReplayBuffer) -> None:
        """Copies in the contents of one of SB3's own buffers, or of one of these, oldest first.

        The numbers of envs may differ. Episodes stay as they are, and unfinished ones are cut.

        Raises:
            SchemaError: A value doesn't fit. Nothing has changed.
        """
        if not isinstance(other, stock.ReplayBuffer):
            raise TypeError(f"extend_from takes an SB3 replay buffer, got {type(other).__name__}")
        schema = self.buffer.schema
        with relive.Buffer(
            1, schema=schema, check_continuity=False, check_collection=False
        ) as trial:
            for run in self._runs_of(other):  # a bad value must show before anything is evicted
                blanks: Any = {name: np.zeros_like(run.streams) for name in self._extras()}
                trial.extend(**run.values, **blanks)
        # In a copy from itself, a write could evict steps that are still to be read.
        is_own = getattr(other, "buffer", None) is self.buffer
        with self.buffer.writer() as writer:
            for run in list(self._runs_of(other)) if is_own else self._runs_of(other):
                extras = self._keep_infos(run.infos)
                writer.add_batch(**run.values, streams=run.streams, **extras)
                self._drop_infos(extras)
                if run.ends_whole:
                    writer.end_episode(run.streams[-1])

    def _runs_of(self, other: stock.ReplayBuffer) -> Iterator[Run]:
        length = run_length(self.buffer)
        if isinstance(other, ReplayBuffer):
            runs = adapter_runs(other, getattr(other, "_infos", None), length)
        else:
            runs = stock_runs(other, length)
        for run in runs:
            values = self._fit(run.values, len(run.streams))
            if not self.handle_timeout_termination:
                values["terminated"] = values["terminated"] | values["truncated"]
                values["truncated"] = np.zeros_like(values["truncated"])
            yield run._replace(values=values)

    def _keep_infos(self, infos: Any) -> dict[str, Any]:
        """Stores infos before their steps are added. Returns the extras that link the two."""
        return {}

    def _drop_infos(self, extras: dict[str, Any]) -> None:
        """Forgets the infos of the steps that an add with these extras has evicted."""

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.buffer, Postponed) or not options_of(self.buffer)["scratch_dir"]:
            return self._without_model()
        return self._without_model() | {"buffer": Placed(self.buffer)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state["buffer"], Placed):  # a shallow copy
            state = state | {"buffer": state["buffer"].buffer}
        vars(self).update(_migrations.sb3_buffer(state))
        self._meet_loader()
        if not self._is_meant_to_be_shared:
            adopt_everywhere(self)


class DictReplayBuffer(ReplayBuffer, stock.DictReplayBuffer):
    """`ReplayBuffer`, as an instance of SB3's `DictReplayBuffer`."""


class NStepReplayBuffer(ReplayBuffer, stock.NStepReplayBuffer):  # type: ignore[misc]
    """`ReplayBuffer` with SB3's defaults of 3 steps and, without a model, a gamma of 0.99.

    Its samples always have `discounts`.
    """

    _n_steps, _gamma = 3, 0.99
    _always_gives_discounts = True


def _with_an_axis(rows: Array) -> Array:
    """SB3 gives a Discrete observation an axis of size 1."""
    return rows if rows.ndim > 1 else rows[:, None]
