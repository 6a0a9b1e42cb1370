"""Under SB3's algorithms, the adapters give the targets that the model's own options ask for."""

import copy
import gc
import pickle
import weakref

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from sb3_contrib import QRDQN
from sb3_contrib.qrdqn import qrdqn
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from relive.integrations.sb3 import (
    DictReplayBuffer,
    NStepReplayBuffer,
    PrioritizedDQN,
    ReplayBuffer,
)

torch.set_num_threads(1)


class Treadmill(gym.Env):
    """Every step pays 1, and the observation counts the steps."""

    observation_space, action_space = gym.spaces.Box(0, 999, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 1.0, False, False, {}


SPACES = Treadmill.observation_space, Treadmill.action_space


def dqn(options=None, kind=ReplayBuffer, algorithm=sb3.DQN, **settings):
    return algorithm(
        "MlpPolicy",
        Treadmill(),
        buffer_size=40,
        learning_starts=999,
        policy_kwargs={"net_arch": [4]},
        seed=0,
        replay_buffer_class=kind,
        replay_buffer_kwargs=options,
        **settings,
    )


def watch_the_loss(monkeypatch, owner, name):
    """Returns a list that gains the targets of each call of this loss."""
    targets, loss = [], getattr(owner, name)

    def watched(values, wanted, **options):
        targets.append(wanted)
        return loss(values, wanted, **options)

    monkeypatch.setattr(owner, name, watched)
    return targets


@pytest.fixture
def trains_on(monkeypatch):
    """Asserts that a model's `train` forms n-step targets. Every next state is made worth 100."""
    losses = [watch_the_loss(monkeypatch, torch.nn.functional, name) for name in LOSSES]

    def check(model, n_steps, gamma, **options):
        with model.q_net_target.register_forward_hook(lambda net, given, values: values * 0 + 100):
            model.learn(60, **options).train(1, 200)
        target = losses[isinstance(model, PrioritizedDQN)][-1].median().item()
        assert target == pytest.approx(sum(gamma**k for k in range(n_steps)) + 100 * gamma**n_steps)
        assert (model.replay_buffer.n_steps, model.replay_buffer.gamma) == (n_steps, gamma)

    return check


LOSSES = "smooth_l1_loss", "huber_loss"
both_algorithms = pytest.mark.parametrize("algorithm", [sb3.DQN, PrioritizedDQN])


@both_algorithms
@pytest.mark.parametrize(
    ("kind", "options", "settings", "n_steps"),
    [
        (ReplayBuffer, None, {}, 1),
        (ReplayBuffer, None, {"n_steps": 4}, 4),
        (ReplayBuffer, {"n_steps": 2}, {}, 2),
        (ReplayBuffer, {"n_steps": 2, "gamma": 0.5}, {"n_steps": 2}, 2),
        (NStepReplayBuffer, None, {}, 3),
        (NStepReplayBuffer, None, {"n_steps": 5}, 5),
        (NStepReplayBuffer, {"n_steps": 1}, {}, 1),
    ],
)
def test_a_model_trains_on_its_own_values_also_after_a_load(
    algorithm, kind, options, settings, n_steps, trains_on, tmp_path
):
    before = copy.copy(options)
    trains_on(model := dqn(options, kind, algorithm, gamma=0.5, **settings), n_steps, 0.5)
    assert options == before
    model.save(path := tmp_path / "model")
    trains_on(algorithm.load(path, Treadmill()), n_steps, 0.5)
    algorithm.load(path, Treadmill(), gamma=0.25, n_steps=1).save(path)
    trains_on(algorithm.load(path, Treadmill()), 1, 0.25)


def test_options_that_a_file_holds_yield_to_the_model(trains_on, tmp_path):
    model = dqn(gamma=0.5)
    model.replay_buffer_kwargs = {"n_steps": 3, "gamma": 0.99}  # as release 0.1 saved them
    model.save(path := tmp_path / "model")
    trains_on(sb3.DQN.load(path, Treadmill()), 3, 0.5)
    trains_on(sb3.DQN.load(path, Treadmill(), n_steps=1), 1, 0.5)
    with pytest.raises(ValueError, match=r"given gamma=0\.9, but its model has gamma=0\.5"):
        sb3.DQN.load(path, Treadmill(), replay_buffer_kwargs={"gamma": 0.9})


@both_algorithms
@pytest.mark.parametrize("through_the_buffer", [False, True])
def test_a_callbacks_change_is_followed(algorithm, through_the_buffer, trains_on):
    class Anneal(BaseCallback):
        def _on_step(self):
            owner = self.model.replay_buffer if through_the_buffer else self.model
            owner.gamma, owner.n_steps = 0.25, 2
            return True

    model = dqn(algorithm=algorithm, n_steps=3, gamma=0.5)
    trains_on(model, 2, 0.25, callback=Anneal())
    assert (model.n_steps, model.gamma) == (2, 0.25)


def test_a_loaded_copied_or_lent_buffer_follows_the_model_that_draws(trains_on, tmp_path):
    first, second = dqn(n_steps=3, gamma=0.5).learn(8), dqn(n_steps=2, gamma=0.25)
    first.save_replay_buffer(tmp_path / "buffer")
    second.load_replay_buffer(tmp_path / "buffer")
    assert second.replay_buffer.sample(99).discounts.min() == 0.25**2
    trains_on(second, 2, 0.25)
    for buffer in (copy.deepcopy(first.replay_buffer), first.replay_buffer):
        assert buffer.sample(99).discounts.min() == 0.5**3
        second.replay_buffer = buffer
        trains_on(second, 2, 0.25)
    trains_on(first, 3, 0.5)


def test_a_buffer_that_is_assigned_by_hand_is_compared_at_its_first_draw(trains_on):
    model = dqn(kind=None, gamma=0.5)
    model.replay_buffer = NStepReplayBuffer(40, *SPACES, "cpu")
    trains_on(model, 3, 0.5)
    model.replay_buffer = ReplayBuffer(40, *SPACES, "cpu", n_steps=3, gamma=0.9)
    with pytest.raises(ValueError, match=r"given gamma=0\.9, but its model has gamma=0\.5"):
        model.learn(8).train(1, 4)
    model.replay_buffer.gamma = 0.5
    trains_on(model, 3, 0.5)


def test_a_models_further_buffer_keeps_its_own_values():
    class WithDemonstrations(sb3.DQN):
        def _setup_model(self):
            super()._setup_model()
            self.demonstrations = ReplayBuffer(8, *SPACES, "cpu", n_steps=10, gamma=0.5)

        def train(self, gradient_steps, batch_size):
            return self.demonstrations.sample(batch_size).discounts.min()

    model = dqn(algorithm=WithDemonstrations).learn(12)
    model.demonstrations.extend_from(model.replay_buffer)
    assert (model.train(1, 99), model.n_steps) == (0.5**8, 1)


def test_without_a_model_no_gamma_is_guessed():
    with pytest.raises(ValueError, match="n_steps needs gamma too, since no SB3 model"):
        ReplayBuffer(8, *SPACES, n_steps=3)
    (buffer := ReplayBuffer(8, *SPACES, "cpu")).extend_from(dqn().learn(4).replay_buffer)
    assert (buffer.gamma, buffer.sample(1).discounts) == (None, None)
    buffer.n_steps = 3
    with pytest.raises(ValueError, match="gamma"):
        buffer.sample(1)


def test_a_buffer_does_not_keep_its_model_alive_and_remembers_its_values():
    model = dqn(n_steps=3, gamma=0.5).learn(8)
    buffer, is_alive = model.replay_buffer, weakref.ref(model)
    assert b"DQN" not in pickle.dumps(buffer)
    del model
    gc.collect()
    assert is_alive() is None
    assert buffer.sample(99).discounts.min() == 0.125


def test_the_stock_names_have_the_stock_types_and_defaults():
    ours, theirs = (kind(8, *SPACES) for kind in (NStepReplayBuffer, stock.NStepReplayBuffer))
    assert isinstance(ours, type(theirs))
    assert (ours.n_steps, ours.gamma) == (theirs.n_steps, theirs.gamma)
    assert issubclass(DictReplayBuffer, stock.DictReplayBuffer)
    one_step = NStepReplayBuffer(8, *SPACES, "cpu", n_steps=1, gamma=0.5)
    one_step.extend_from(dqn().learn(4).replay_buffer)
    assert one_step.sample(2).discounts.tolist() == [[0.5], [0.5]]


@pytest.mark.parametrize("flag", [True, np.True_, 1])
@pytest.mark.parametrize("done", [False, True])
def test_a_time_limit_stops_a_return_with_or_without_done(flag, done):
    rows = []
    for kind in (NStepReplayBuffer, stock.NStepReplayBuffer):
        buffer = kind(4, *SPACES, "cpu", gamma=0.5)
        for t in range(6):
            step = np.float32([[t]]), np.float32([[t + 1]]), np.zeros(1, int), np.float32([t])
            infos = [{"TimeLimit.truncated": t == 3 and flag}]
            buffer.add(*step, np.array([done and t == 3]), infos)
        rows.append(torch.hstack(buffer._get_samples(np.arange(4))).tolist())
    assert rows[0] == rows[1]
    assert rows[0][2] == [2, 0, 4, 0, 3.5, 0.25]


@pytest.mark.parametrize("timeouts", [False, True])
def test_optimize_memory_usage_invents_no_termination_at_a_second_learn(timeouts):
    model = dqn({"handle_timeout_termination": timeouts}, optimize_memory_usage=True).learn(4)
    with pytest.warns(UserWarning, match="The last trajectory in the replay buffer"):
        buffer = model.learn(4).replay_buffer
    assert buffer.dones[:8, 0].tolist() == buffer.timeouts[:8, 0].tolist() == [0, 0, 0, 1] + [0] * 4
    assert not buffer.sample(99).dones.any()
    with pytest.raises(ValueError, match="read-only"):
        buffer.dones[2] = True


def same_run(algorithm, name, kind, normalizes=False, **settings):
    """The model has collected 150 random steps, through a wrap, with both kinds of end."""
    env = make_vec_env(name, 2, seed=0, env_kwargs={"max_episode_steps": 14})
    env = VecNormalize(env) if normalizes else env
    settings |= {"buffer_size": 100, "learning_starts": 999, "gamma": 0.9, "seed": 0}
    return algorithm("MlpPolicy", env, replay_buffer_class=kind, **settings).learn(150)


def draws_in_train(model, batch_size):
    draws, sample = [], model.replay_buffer.sample
    model.replay_buffer.sample = lambda *given, **env: (
        draws.append(sample(*given, **env)) or draws[0]
    )
    model.train(gradient_steps=1, batch_size=batch_size)
    return draws[0]


def by_step(samples, values):
    """One row of `values` for each distinct observation, in the observations' order."""
    _, firsts = np.unique(samples.observations.numpy(), axis=0, return_index=True)
    assert len(firsts) == 100
    return values[firsts]


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    ("algorithm", "name", "settings", "loss"),
    [
        (sb3.DQN, "CartPole-v1", {}, (torch.nn.functional, "smooth_l1_loss")),
        (QRDQN, "CartPole-v1", {}, (qrdqn, "quantile_huber_loss")),
        (sb3.TD3, "Pendulum-v1", {"target_policy_noise": 0}, (torch.nn.functional, "mse_loss")),
    ],
)
def test_the_learner_forms_the_same_targets_as_with_the_stock_buffer(
    algorithm, name, settings, loss, n_steps, normalizes, monkeypatch
):
    targets, found = watch_the_loss(monkeypatch, *loss), []
    for kind in (ReplayBuffer, None):
        network = {"net_arch": [8]} | ({"n_quantiles": 3} if algorithm is QRDQN else {})
        options = settings | {"n_steps": n_steps, "policy_kwargs": network}
        samples = draws_in_train(same_run(algorithm, name, kind, normalizes, **options), 2000)
        found.append(by_step(samples, targets[-1]))
    torch.testing.assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "env"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_sbx_trains_on_the_same_rows_as_with_the_stock_buffer(name, env):
    import sbx

    found = []
    for kind in (ReplayBuffer, None):
        options = {"n_steps": 3, "policy_kwargs": {"net_arch": [8]} if name == "SAC" else {}}
        model = same_run(getattr(sbx, name), env, kind, **options)
        samples = draws_in_train(model, 2000)
        assert model._n_updates == 1
        found.append(by_step(samples, torch.hstack(samples)))
    torch.testing.assert_close(*found)
