"""DQN and SAC with prioritized replay. SB3's own `train` reads no weights and returns no errors."""

import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3 import HerReplayBuffer as StockHerReplayBuffer
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import polyak_update

import relive
from relive.integrations.sb3.her import HerReplayBuffer
from relive.integrations.sb3.replay import ReplayBuffer

# A stock model's file names the class that SB3 chose for it.
_STAND_INS: dict[Any, type[ReplayBuffer]] = {
    None: ReplayBuffer,
    stock.ReplayBuffer: ReplayBuffer,
    stock.DictReplayBuffer: ReplayBuffer,
    stock.NStepReplayBuffer: ReplayBuffer,
    StockHerReplayBuffer: HerReplayBuffer,
}
_PASSED_BY_SB3 = {"buffer_size", "device", "env", "n_envs", "optimize_memory_usage"}


class _Prioritized(OffPolicyAlgorithm):
    def __init__(
        self,
        *arguments: Any,
        sampler: relive.Prioritized | relive.RankPrioritized | None = None,
        final_beta: float = 1.0,
        **options: Any,
    ) -> None:
        self.sampler = relive.Prioritized() if sampler is None else sampler
        if not hasattr(self.sampler, "alpha"):
            raise ValueError(
                f"sampler must have priorities, as relive.Prioritized() has: {sampler}"
            )
        if not 0 <= final_beta <= 1:
            raise ValueError(f"final_beta must be from 0 to 1, got {final_beta}")
        self.final_beta = final_beta
        super().__init__(*arguments, **options)

    def _setup_model(self) -> None:
        kind: Any = _STAND_INS.get(self.replay_buffer_class, self.replay_buffer_class)
        if not issubclass(kind, ReplayBuffer):
            raise ValueError("replay_buffer_class must come from relive.integrations.sb3")
        given = dict(self.replay_buffer_kwargs)
        twice = given.keys() & _PASSED_BY_SB3
        if given.pop("sampler", self.sampler) != self.sampler:
            twice.add("sampler")
        if twice:
            raise ValueError(f"pass {sorted(twice)} to the model, not in replay_buffer_kwargs")
        self.replay_buffer_class = kind
        self.replay_buffer_kwargs = given | {"sampler": self.sampler}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`n_steps=.*` is ignored")  # it isn't
            super()._setup_model()
        del self.replay_buffer_kwargs["sampler"]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *more: Any,
        **options: Any,
    ) -> Any:
        resets_the_env = reset_num_timesteps or self._last_obs is None
        if resets_the_env and isinstance(self.replay_buffer, ReplayBuffer):
            self.replay_buffer.buffer.end_episode()
        return super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, *more, **options
        )

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Loads a buffer that was saved with the model's sampler."""
        before = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            loaded = self.replay_buffer
        finally:
            self.replay_buffer = before  # until the file has proved to fit
        if not isinstance(loaded, ReplayBuffer) or loaded.buffer.sampler != self.sampler:
            raise ValueError(
                f"that buffer wasn't saved with {self.sampler}: unpickle it, and copy its steps "
                "in with model.replay_buffer.extend_from"
            )
        self.replay_buffer = loaded

    @property
    def beta(self) -> float:
        """The current beta, which goes from the sampler's to `final_beta` over a `learn` call."""
        remaining = min(max(self._current_progress_remaining, 0), 1)
        return float(self.final_beta + remaining * (self.sampler.beta - self.final_beta))

    def _draw(self, batch_size: int) -> tuple[Any, torch.Tensor, Any]:
        if not isinstance(self.replay_buffer, ReplayBuffer):
            raise TypeError("this is one of SB3's own buffers: copy it in with extend_from")
        return self.replay_buffer.sample_weighted(batch_size, self._vec_normalize_env, self.beta)

    def _target(self, data: Any, next_value: torch.Tensor) -> torch.Tensor:
        discounts = self.gamma if data.discounts is None else data.discounts
        target: torch.Tensor = data.rewards + (1 - data.dones) * discounts * next_value
        return target

    def _reprioritize(self, ids: Any, errors: torch.Tensor) -> None:
        self.replay_buffer.buffer.update_priorities(ids, errors)  # type: ignore[union-attr]

    def _report(self, gradient_steps: int, figures: dict[str, list[float]]) -> None:
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/beta", self.beta)
        for name, values in figures.items():
            self.logger.record(f"train/{name}", np.mean(values))


def _descend(optimizer: Any, loss: Any, clip: float | None = None) -> float:
    optimizer.zero_grad()
    loss.backward()
    if clip is not None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, clip)
    optimizer.step()
    return float(loss.item())


class PrioritizedDQN(_Prioritized, DQN):
    """SB3's DQN, with each row's Huber loss weighted and its TD error as its priority.

    It takes DQN's arguments, and also `sampler=relive.Prioritized()` and `final_beta=1.0`.
    """

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        losses = []
        for _ in range(gradient_steps):
            data, weights, ids = self._draw(batch_size)
            with torch.no_grad():
                best = self.q_net_target(data.next_observations).amax(1, keepdim=True)
            target = self._target(data, best)
            value = self.q_net(data.observations).gather(1, data.actions.long())
            loss = weights * torch.nn.functional.huber_loss(value, target, reduction="none")
            losses.append(_descend(self.policy.optimizer, loss.mean(), self.max_grad_norm))
            self._reprioritize(ids, target - value)
        self._report(gradient_steps, {"loss": losses})


class PrioritizedSAC(_Prioritized, SAC):
    """SB3's SAC, with each row's losses weighted and the critics' largest error as its priority.

    It takes SAC's arguments, and those of `PrioritizedDQN`.
    """

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self.policy.set_training_mode(True)
        optimizers = self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer])
        figures: dict[str, list[float]] = defaultdict(list)
        for step in range(gradient_steps):
            data, weights, ids = self._draw(batch_size)
            if self.use_sde:
                self.actor.reset_noise()
            action, log_prob = self._act(data.observations)
            temperature = self._tune_temperature(log_prob, weights, figures)

            with torch.no_grad():
                next_action, next_log_prob = self._act(data.next_observations)
                least = _least(self.critic_target(data.next_observations, next_action))
            target = self._target(data, least - temperature * next_log_prob)
            errors = torch.cat(self.critic(data.observations, data.actions), 1) - target
            loss = 0.5 * (weights * errors.square()).sum(1).mean()
            figures["critic_loss"].append(_descend(self.critic.optimizer, loss))
            self._reprioritize(ids, errors.abs().amax(1))

            gain = _least(self.critic(data.observations, action)) - temperature * log_prob
            figures["actor_loss"].append(_descend(self.actor.optimizer, -(weights * gain).mean()))
            if step % self.target_update_interval == 0:
                polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        self._report(gradient_steps, figures)

    def _act(self, obs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        action, log_prob = self.actor.action_log_prob(obs)
        return action, log_prob.reshape(-1, 1)

    def _tune_temperature(
        self, log_prob: Any, weights: torch.Tensor, figures: dict[str, list[float]]
    ) -> torch.Tensor:
        """Trains the entropy coefficient if it is learned, and returns its value from before."""
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            temperature = self.ent_coef_tensor
        else:
            temperature = self.log_ent_coef.detach().exp()
            shortfall = (log_prob + self.target_entropy).detach()
            loss = -(weights * self.log_ent_coef * shortfall).mean()
            figures["ent_coef_loss"].append(_descend(self.ent_coef_optimizer, loss))
        figures["ent_coef"].append(temperature.item())
        return temperature


def _least(values: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return torch.cat(values, 1).amin(1, keepdim=True)
