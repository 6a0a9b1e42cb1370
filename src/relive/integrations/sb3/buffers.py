"""SB3's two buffer interfaces, over a relive buffer."""

import copy
import zlib
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

import relive


class ReplayBuffer(stock.ReplayBuffer):
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`.

    Args:
        n_steps: The most steps in a return.
        gamma: The model's discount, which `n_steps > 1` needs: SB3 doesn't pass it on.
        handle_timeout_termination: If False, a time limit counts as a termination.
        **buffer_options: For `relive.Buffer`, such as `frame_stack`, `compress` or `scratch_dir`.
            By default the seed follows from the model's.

    Attributes:
        buffer: The `relive.Buffer` underneath.
    """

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
        **buffer_options: Any,
    ) -> None:
        if optimize_memory_usage:
            raise ValueError(
                "optimize_memory_usage would let SB3 rewrite stored flags. Leave it off: large "
                "observations are stored once anyway, and frame_stack= saves more"
            )
        if n_steps < 1 or (n_steps > 1 and gamma is None):
            raise ValueError(
                "n_steps must be 1, or more with the model's gamma in replay_buffer_kwargs"
            )
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.buffer_size = max(buffer_size // n_envs, 1)  # in rows of `n_envs` steps, as in SB3
        self.device, self.n_envs, self.optimize_memory_usage = get_device(device), n_envs, False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        self._never = np.zeros(n_envs, bool)

        if action_space.dtype == np.float64:  # SB3's policies work in float32
            action_space = spaces.Box(-np.inf, np.inf, action_space.shape, np.float32)
        schema = relive.Schema.from_spaces(observation_space, action_space, **self._extras())
        # The model has just seeded NumPy's global generator. This reads it without advancing it.
        _, key, position, *_ = np.random.get_state()  # noqa: NPY002
        options = {"seed": zlib.crc32(np.append(key, position).data), **buffer_options}
        self.buffer = relive.Buffer(self.buffer_size * n_envs, schema=schema, **options)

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
        if self.handle_timeout_termination and True in done.tolist():
            timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
            truncated = np.logical_and(done, timeouts)
            done = np.logical_and(done, ~truncated)
        self.buffer.add_batch(obs, action, reward, next_obs, done, truncated, **extras)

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

    def _draw(
        self, count: int, env: VecNormalize | None, beta: float | None, **options: Any
    ) -> Any:
        return self.buffer.sample(
            count,
            n_step=self.n_steps,
            gamma=self.gamma,
            beta=beta,
            reward_transform=env.normalize_reward if env is not None and env.norm_reward else None,
            **options,
        )

    def _as_samples(self, batch: relive.Batch, env: VecNormalize | None) -> Any:
        def observations(obs: Any) -> Any:
            obs = obs if env is None else env.normalize_obs(obs)
            if isinstance(obs, dict):
                return {key: observations_of(rows) for key, rows in obs.items()}
            return observations_of(obs)

        def observations_of(rows: Any) -> torch.Tensor:
            return self._tensor(rows if rows.ndim > 1 else rows[:, None])

        discounts = None
        if self.n_steps > 1:  # unlike relive's, without the mask of terminations
            discounts = self._tensor(
                np.power(self.gamma or 0, batch.steps[:, None], dtype=np.float32)
            )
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

    def extend_from(self, other: stock.ReplayBuffer) -> None:
        """Copies in the contents of one of SB3's own buffers, or of one of these, oldest first."""
        if isinstance(other, ReplayBuffer):
            self._extend_from_adapter(other)
            return
        overlapping = other.optimize_memory_usage  # then `next_obs` is the following row's `obs`
        rows = np.arange(other.pos - other.size() + (overlapping and other.full), other.pos)
        fields = self.buffer.schema.fields  # type: ignore[union-attr]

        def shaped(values: Any, field: Any, row: int) -> Any:
            if isinstance(values, dict):
                return {key: shaped(values[key], field.get(key), row) for key in values}
            fits = field is not None and values[row, 0].size == np.prod(field.shape)
            return values[row].reshape(-1, *field.shape) if fits else values[row]

        with self.buffer.writer() as writer:
            for row in (rows % other.buffer_size).tolist():
                if overlapping:
                    next_obs = shaped(
                        other.observations, fields["obs"], (row + 1) % other.buffer_size
                    )
                else:
                    next_obs = shaped(other.next_observations, fields["obs"], row)
                done, timeout = other.dones[row] != 0, other.timeouts[row] != 0
                writer.add_batch(
                    shaped(other.observations, fields["obs"], row),
                    shaped(other.actions, fields["action"], row),
                    other.rewards[row],
                    next_obs,
                    done & ~timeout,
                    done & timeout,
                    **self._keep_infos(getattr(other, "infos", None), row),
                )

    def _extend_from_adapter(self, other: "ReplayBuffer") -> None:
        # Each of its adds was one row for every env.
        ids, infos = other.buffer.ids(), getattr(other, "_infos", None)
        with self.buffer.writer() as writer:
            for row in ids[len(ids) % other.n_envs :].reshape(-1, other.n_envs):
                b = other.buffer.get(row)
                kept = [[infos[n] for n in b.info_number.tolist()]] if infos else None
                step = b.obs, b.action, b.reward, b.next_obs, b.terminated, b.truncated
                writer.add_batch(*step, **self._keep_infos(kept, 0))

    def _keep_infos(self, infos: Any, row: int) -> dict[str, Any]:
        return {}

    def size(self) -> int:
        return len(self.buffer) // self.n_envs

    def reset(self) -> None:
        self.buffer.clear()

    @property
    def full(self) -> bool:  # type: ignore[override]
        return len(self.buffer) == self.buffer.capacity

    @property
    def pos(self) -> int:  # type: ignore[override]
        rows = self.buffer.stats().added // self.n_envs
        return rows % self.buffer_size if self.full else self.size()


class HerReplayBuffer(ReplayBuffer, sb3.HerReplayBuffer):
    """Stands in for SB3's `HerReplayBuffer`, and also takes `ReplayBuffer`'s options.

    Each row is relabelled with probability `n_sampled_goal / (n_sampled_goal + 1)`. Unlike SB3's,
    it draws from unfinished and partly evicted episodes too.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        *arguments: Any,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        keys = getattr(observation_space, "spaces", {})
        if "achieved_goal" not in keys or "desired_goal" not in keys:
            raise ValueError("HER needs a Dict observation with achieved_goal and desired_goal")
        if n_sampled_goal < 0:
            raise ValueError(f"n_sampled_goal must be 0 or more, got {n_sampled_goal}")
        self.env, self.n_sampled_goal, self.copy_info_dict = env, n_sampled_goal, copy_info_dict
        self.her_ratio = n_sampled_goal / (n_sampled_goal + 1)
        self._strategy = getattr(goal_selection_strategy, "name", goal_selection_strategy).lower()
        # An info may hold anything, so the dicts stay objects, and a step keeps its number.
        self._infos: dict[int, dict[str, Any]] = {}
        self._prepare_hindsight()
        super().__init__(buffer_size, observation_space, action_space, *arguments, **options)

    def _prepare_hindsight(self) -> None:
        self._hindsight = relive.Hindsight(
            self._reward, strategy=self._strategy, ratio=self.her_ratio
        )

    def _extras(self) -> dict[str, Any]:
        return {"info_number": 0} if self.copy_info_dict else {}

    def _keep_infos(self, infos: Any, row: int) -> dict[str, Any]:
        if not self.copy_info_dict:
            return {}
        if infos is None:
            raise ValueError("copy_info_dict is on, and the other buffer has no infos")
        numbers = (self.buffer.stats().added + np.arange(len(infos[row]))) % self.buffer.capacity
        self._infos.update(zip(numbers.tolist(), copy.deepcopy(infos[row]), strict=True))
        return {"info_number": numbers}

    def add(  # type: ignore[override]
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any
    ) -> None:
        super().add(obs, next_obs, action, reward, done, infos, **self._keep_infos([infos], 0))

    def _draw(
        self, count: int, env: VecNormalize | None, beta: float | None, **options: Any
    ) -> Any:
        return super()._draw(count, env, beta, hindsight=self._hindsight)

    def _reward(self, achieved: Any, desired: Any, extras: dict[str, Any]) -> Any:
        if self.env is None:
            raise RuntimeError("a loaded HerReplayBuffer needs set_env(env) before it can sample")
        if self.copy_info_dict:
            infos = np.array([self._infos[number] for number in extras["info_number"].tolist()])
        else:
            infos = np.full(len(achieved), {})
        return self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]

    def truncate_last_trajectory(self) -> None:
        self.buffer.end_episode()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"env": None, "_hindsight": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare_hindsight()
