"""SB3's replay buffer interface, over a relive buffer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

import relive
from relive._util import arguments
from relive._util.nests import map_leaves
from relive.integrations import _migrations
from relive.integrations._adoption import adopt_everywhere
from relive.integrations._internal import STEP_KEYS, options_of, wait_for_saves
from relive.integrations.sb3.arrays import StockArrays, run_length
from relive.integrations.sb3.copying import Run, adapter_runs, stock_runs
from relive.integrations.sb3.options import check_names
from relive.integrations.sb3.placement import Placed, Postponed
from relive.integrations.sb3.shapes import fit_step, split_done
from relive.options import HostOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ReplayBuffer(StockArrays):
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`.

    SB3's arrays, such as `observations`, are read-only copies that are built on each access.

    Args:
        n_steps: The most steps in a return.
        gamma: The model's discount, which `n_steps > 1` needs: SB3 doesn't pass it on.
        handle_timeout_termination: If False, a time limit counts as a termination.
        **buffer_options: For `relive.Buffer`, such as `frame_stack`, `compress` or `scratch_dir`.
            By default the seed is drawn from NumPy's global generator, which the model seeds.

    Attributes:
        buffer: The `relive.Buffer` underneath.
    """

    _further_options: tuple[str, ...] = ()
    _hindsight: relive.Hindsight | None = None
    # On a system with no shared memory it loads as a private buffer, whose copies refuse changes.
    _is_meant_to_be_shared = False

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
        n_steps: int = 1,
        gamma: float | None = None,
        **buffer_options: Unpack[HostOptions],
    ) -> None:
        check_names(type(self).__name__, buffer_options, self._further_options)
        if optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage would let SB3 rewrite stored flags. Leave it off: large "
                "observations are stored once anyway, and frame_stack= saves more"
            )
        if n_steps < 1 or (n_steps > 1 and gamma is None):
            raise ValueError(
                "n_steps must be 1, or more with the model's gamma in replay_buffer_kwargs"
            )
        self.n_steps = arguments.integer("n_steps", n_steps)
        self.gamma = None if gamma is None else arguments.number("gamma", gamma, most=1)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.buffer_size = max(buffer_size // n_envs, 1)  # in rows of `n_envs` steps, as in SB3
        self.device, self.n_envs, self.optimize_memory_usage = get_device(device), n_envs, False
        self.handle_timeout_termination = handle_timeout_termination
        self._never, self._none_done = np.zeros(n_envs, bool), [False] * n_envs

        if action_space.dtype == np.float64:  # SB3's policies work in float32
            action_space = spaces.Box(-np.inf, np.inf, action_space.shape, np.float32)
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
        if self.handle_timeout_termination and (
            type(done) is not np.ndarray or done.tolist() != self._none_done
        ):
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
        return self._as_samples(self._draw(batch_size, env, None), env)

    def sample_weighted(
        self, batch_size: int, env: VecNormalize | None = None, beta: float | None = None
    ) -> tuple[Any, torch.Tensor, Any]:
        """SB3's samples, their weights `(B, 1)`, and their ids for `buffer.update_priorities`."""
        batch = self._draw(batch_size, env, beta)
        return self._as_samples(batch, env), self._tensor(batch.weight[:, None]), batch.id

    def _draw(self, count: int, env: VecNormalize | None, beta: float | None) -> Any:
        return self.buffer.sample(
            count,
            n_step=self.n_steps,
            gamma=self.gamma,
            beta=beta,
            reward_transform=env.normalize_reward if env is not None and env.norm_reward else None,
            hindsight=self._hindsight,
        )

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> Any:
        """The samples at these rows, each of a random env. Code that chooses its rows calls it."""
        envs = np.random.randint(self.n_envs, size=len(batch_inds))  # noqa: NPY002 (as in SB3)
        batch = self.buffer.get(
            self._ids_at(np.asarray(batch_inds), envs),
            n_step=self.n_steps,
            gamma=self.gamma,
            reward_transform=None if env is None else env.normalize_reward,
        )
        return self._as_samples(batch, env)

    def _as_samples(self, batch: relive.Batch, env: VecNormalize | None) -> Any:
        def observations(obs: Any) -> Any:
            return map_leaves(with_an_axis, obs if env is None else env.normalize_obs(obs))

        def with_an_axis(rows: Any) -> torch.Tensor:
            return self._tensor(rows if rows.ndim > 1 else rows[:, None])

        discounts = None
        if self.n_steps > 1:  # unlike `batch.discount`, SB3's isn't 0 at a termination
            powers = np.power(self.gamma or 0, batch.steps[:, None], dtype=np.float32)
            discounts = self._tensor(powers)
        kind: Any = DictReplayBufferSamples if isinstance(batch.obs, dict) else ReplayBufferSamples
        return kind(
            observations(batch.obs),
            self._tensor(batch.action.reshape(-1, self.action_dim)),
            observations(batch.next_obs),
            self._tensor(batch.terminated[:, None].astype(np.float32)),
            self._tensor(batch.reward[:, None]),
            discounts,
        )

    def _tensor(self, array: Any) -> torch.Tensor:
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
            return dict(vars(self))
        return vars(self) | {"buffer": Placed(self.buffer)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(state["buffer"], Placed):  # a shallow copy
            state = state | {"buffer": state["buffer"].buffer}
        vars(self).update(_migrations.sb3_buffer(state))
        if not self._is_meant_to_be_shared:
            adopt_everywhere(self)
