import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from sb3_contrib import TQC
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import relive
from relive.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, PrioritizedSAC, ReplayBuffer
from support.helpers import run_python

N_STEP = {"n_steps": 3, "gamma": 0.99}
torch.set_num_threads(1)


def model(algorithm, env, kind=ReplayBuffer, options=None, policy="MlpPolicy", **settings):
    if isinstance(env.observation_space, gym.spaces.Dict):
        policy = "MultiInputPolicy"
    defaults = {"learning_starts": 60, "batch_size": 16, "buffer_size": 100, "seed": 0}
    settings = {"policy_kwargs": {"net_arch": [8]}, **defaults, **settings}
    return algorithm(
        policy, env, replay_buffer_class=kind, replay_buffer_kwargs=options, **settings
    )


def weights(trained):
    return torch.nn.utils.parameters_to_vector(trained.policy.parameters()).detach()


def layout(samples):
    def describe(value):
        if isinstance(value, dict):
            return {key: describe(child) for key, child in value.items()}
        return None if value is None else (value.shape, value.dtype)

    return type(samples), [describe(value) for value in samples]


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [(sb3.DQN, "CartPole-v1"), (sb3.DQN, "FrozenLake-v1"), (sb3.SAC, "Pendulum-v1"),
     (sb3.TD3, "Pendulum-v1"), (TQC, "Pendulum-v1")],
)  # fmt: skip
def test_each_algorithm_trains_and_gets_what_the_stock_buffer_gives(algorithm, name):
    def trained(seed, kind=ReplayBuffer, options=N_STEP, **settings):
        return model(algorithm, make_vec_env(name, 2), kind, options, seed=seed, **settings).learn(
            130
        )

    ours, theirs = trained(0), trained(0, None, None, n_steps=3)
    assert layout(ours.replay_buffer.sample(5)) == layout(theirs.replay_buffer.sample(5))
    for name_of in ("size", "pos", "full", "buffer_size"):
        mine, stock_value = (getattr(m.replay_buffer, name_of) for m in (ours, theirs))
        assert mine() == stock_value() if callable(mine) else mine == stock_value
    assert ours._n_updates > 0
    assert torch.equal(weights(ours), weights(trained(0)))
    assert (
        trained(1).replay_buffer.buffer.sample(9).id.tolist()
        != trained(0).replay_buffer.buffer.sample(9).id.tolist()
    )


def distinct_rows(samples):
    return np.unique(torch.hstack([part for part in samples if part is not None]).numpy(), axis=0)


@pytest.mark.parametrize("timeouts", [True, False])
def test_n_step_samples_under_vecnormalize_equal_the_stock_ones(timeouts):
    options, rows = {"handle_timeout_termination": timeouts}, []
    for kind in (stock.NStepReplayBuffer, ReplayBuffer):
        env = VecNormalize(make_vec_env("CartPole-v1", env_kwargs={"max_episode_steps": 14}))
        buffer = (
            model(sb3.DQN, env, kind, options | N_STEP, learning_starts=999)
            .learn(150)
            .replay_buffer
        )
        rows.append(distinct_rows(buffer.sample(5000, env)))
    assert len(rows[0]) == 100
    np.testing.assert_allclose(*rows, rtol=1e-5, atol=1e-6)


def test_a_second_learn_does_not_join_two_episodes():
    trained = model(sb3.SAC, gym.make("Pendulum-v1"), options=N_STEP).learn(5).learn(5)
    assert trained.replay_buffer.buffer.get(range(10), n_step=9, gamma=1).steps.max() == 5


def test_dict_observations_with_n_step():
    trained = model(sb3.DQN, SimpleMultiObsEnv(), options=N_STEP, buffer_size=50).learn(80)
    theirs = model(sb3.DQN, SimpleMultiObsEnv(), None, buffer_size=50).learn(20)
    samples = trained.replay_buffer.sample(200)
    assert layout(samples._replace(discounts=None)) == layout(theirs.replay_buffer.sample(200))
    assert samples.discounts.min() == pytest.approx(0.99**3)


def test_stacked_compressed_images():
    env = VecFrameStack(
        make_vec_env(FakeImageEnv, env_kwargs={"screen_height": 40, "screen_width": 40}), 4
    )
    options = {"frame_stack": 4, "compress": True}
    buffer = model(sb3.DQN, env, options=options, policy="CnnPolicy").learn(100).replay_buffer
    assert buffer.sample(3).observations.shape == (3, 4, 40, 40)
    assert buffer.buffer.nbytes < 100 * 1600 * 1.6


class CostlyBits(BitFlippingEnv):
    """Its reward needs the step's info."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        cost = {"cost": float(obs["achieved_goal"].sum())}
        return obs, reward, terminated, truncated, info | cost

    def compute_reward(self, achieved, desired, infos):
        costs = 0 if infos is None else np.array([info.get("cost", 0) for info in infos])
        return super().compute_reward(achieved, desired, None) - costs


@pytest.mark.parametrize("algorithm", [sb3.DQN, sb3.SAC, sb3.TD3, TQC, PrioritizedDQN])
def test_hindsight_with_n_step_under_each_algorithm(algorithm, tmp_path):
    def build():
        continuous = not issubclass(algorithm, sb3.DQN)
        env = make_vec_env(CostlyBits, 2, env_kwargs={"n_bits": 5, "continuous": continuous})
        options = {
            "goal_selection_strategy": "final",
            "copy_info_dict": True,
            "n_sampled_goal": 10**9,
        }
        return model(algorithm, env, HerReplayBuffer, options, n_steps=2, gamma=0.5)

    build().learn(150).save_replay_buffer(tmp_path / "buffer")
    (resumed := build()).load_replay_buffer(tmp_path / "buffer")
    samples, _, ids = resumed.replay_buffer.sample_weighted(50)
    for id, reward, goal in zip(
        ids, samples.rewards, samples.observations["desired_goal"], strict=True
    ):
        episode = resumed.replay_buffer.buffer.get_episode(id)
        achieved = episode.next_obs["achieved_goal"][episode.id >= id]
        assert (achieved[-1] == goal.numpy()).all()
        rewards = (achieved == achieved[-1]).all(1) - 1.0 - achieved.sum(1)
        assert reward == rewards[0] + 0.5 * rewards[1:2].sum()
    resumed.learn(80)


def test_saving_the_buffer_and_the_model(tmp_path):
    trained = model(PrioritizedDQN, gym.make("CartPole-v1"), None, n_steps=3).learn(150)
    trained.save(tmp_path / "model")
    trained.save_replay_buffer(tmp_path / "buffer")
    loaded = PrioritizedDQN.load(tmp_path / "model", gym.make("CartPole-v1"))
    assert loaded.replay_buffer.n_steps == 3
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert loaded.replay_buffer.buffer.sample(9) == trained.replay_buffer.buffer.sample(9)
    loaded.learn(80)
    loaded.replay_buffer.device = "meta"
    assert loaded.replay_buffer.sample_weighted(2)[0].rewards.is_meta


@pytest.mark.parametrize(
    ("ours", "theirs", "name"),
    [(PrioritizedDQN, sb3.DQN, "CartPole-v1"), (PrioritizedSAC, sb3.SAC, "Pendulum-v1")],
)
def test_prioritized_training_is_sb3s_with_weights(ours, theirs, name):
    def update(algorithm, rows, row_weights=None):
        """The change in the weights from one plain gradient step on these rows."""
        kwargs = {"net_arch": [8], "optimizer_class": torch.optim.SGD}
        trained = model(algorithm, gym.make(name), policy_kwargs=kwargs, learning_rate=0.01).learn(
            40
        )
        buffer, before = trained.replay_buffer, weights(trained)
        samples = buffer._as_samples(buffer.buffer.get(rows), None)
        buffer.sample = lambda *_, **__: samples
        buffer.sample_weighted = lambda *_: (samples, torch.tensor(row_weights)[:, None], rows)
        trained.train(1, len(rows))
        return weights(trained) - before

    plain = update(theirs, [3, 7])
    torch.testing.assert_close(update(ours, [3, 7], [1.0, 1.0]), plain)
    first, second = update(ours, [3, 7], [1.0, 0.0]), update(ours, [3, 7], [0.0, 1.0])
    assert not torch.allclose(first, second, atol=1e-5)
    torch.testing.assert_close(first, update(ours, [3, 20], [1.0, 0.0]))

    trained = model(
        ours, gym.make(name), None, sampler=relive.Prioritized(beta=0.2), final_beta=0.8
    )
    assert trained.beta == pytest.approx(0.2)
    buffer = trained.learn(200).replay_buffer.buffer
    assert trained.beta == pytest.approx(0.8)
    assert len(set(buffer.priorities(buffer.ids()))) > 50


@pytest.mark.parametrize("steps", [40, 160])
@pytest.mark.parametrize("overlapping", [False, True])
def test_an_existing_buffers_contents_come_in(steps, overlapping):
    env = make_vec_env("CartPole-v1", 2, env_kwargs={"max_episode_steps": 14})
    options = {"handle_timeout_termination": not overlapping}
    old = (
        model(sb3.DQN, env, None, options, optimize_memory_usage=overlapping)
        .learn(steps)
        .replay_buffer
    )
    new = model(sb3.DQN, env).replay_buffer
    new.extend_from(old)
    np.testing.assert_array_equal(distinct_rows(new.sample(5000)), distinct_rows(old.sample(5000)))
    assert new.buffer.stats().breaks == 0


def test_a_stock_hindsight_buffers_contents_come_in():
    env, options = CostlyBits(n_bits=4), {"copy_info_dict": True}
    old = model(sb3.DQN, env, sb3.HerReplayBuffer, options).learn(40).replay_buffer
    new = model(sb3.DQN, env, HerReplayBuffer, options).replay_buffer
    new.extend_from(old)
    assert layout(new.sample(99)) == layout(old.sample(99))
    assert new.sample(99).rewards.min() < -1


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("given gamma=0.5, but its model has gamma=0.99", {"options": {"gamma": 0.5}}),
        ("n_steps=2, but its model has n_steps=3", {"options": {"n_steps": 2}, "n_steps": 3}),
        ("unexpected keyword argument 'n_step'", {"options": {"n_step": 3}}),
        ("multiple values for keyword argument 'device'", {"options": {"device": "cpu"}}),
        ("needs a Dict observation with achieved_goal", {"kind": HerReplayBuffer}),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_construction(message, settings):
    with pytest.raises((ValueError, TypeError), match=message):
        model(sb3.DQN, gym.make("CartPole-v1"), **settings)


def test_priorities_under_a_stock_algorithm_are_refused():
    with pytest.raises(ValueError, match=r"would ignore the weights.* PrioritizedDQN"):
        model(sb3.DQN, gym.make("CartPole-v1"), options={"sampler": relive.Prioritized()}).learn(99)


@pytest.mark.parametrize(
    ("module", "host"),
    [
        ("sb3", "stable_baselines3"),
        ("gymnasium", "gymnasium"),
        ("agilerl", "agilerl"),
        ("ding", "ding"),
    ],
)
def test_a_missing_host_says_what_to_install(module, host):
    code = f"""
        import sys
        sys.modules["{host}"] = None
        try:
            import relive.integrations.{module}
        except ImportError as error:
            print(error)
    """
    printed = run_python(code)
    assert f"[{module}]" in printed
    assert printed.startswith("this part of relive needs ")
    assert host in printed


def test_a_loaded_buffer_follows_the_prioritized_model(tmp_path):
    def build(**settings):
        return model(PrioritizedDQN, gym.make("FrozenLake-v1"), None, **settings)

    saved = build(n_steps=5, gamma=0.5)
    for _ in range(10):
        saved.learn(1)
    assert saved.replay_buffer.buffer.num_episodes >= 9
    saved.save_replay_buffer(tmp_path / "buffer")
    (same := build(n_steps=3)).load_replay_buffer(tmp_path / "buffer")
    assert (same.replay_buffer.n_steps, same.replay_buffer.gamma) == (3, 0.99)
    other = build(sampler=relive.RankPrioritized())
    with pytest.raises(ValueError, match=r"wasn't saved with RankPrioritized.*extend_from"):
        other.load_replay_buffer(tmp_path / "buffer")
    other.replay_buffer.extend_from(saved.replay_buffer)
    assert other.replay_buffer.size() == saved.replay_buffer.size()
