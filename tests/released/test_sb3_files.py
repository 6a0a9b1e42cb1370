"""What SB3 saved under released versions opens whole. Only the public API may be used to tell."""

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from relive.integrations.sb3 import HerReplayBuffer, PrioritizedDQN, ReplayBuffer
from support import releases as release


@pytest.mark.parametrize(
    "file",
    [
        *(folder / "sb3-replay-buffer.pkl" for folder in release.FOLDERS.values()),
        *(release.LATER / f"sb3-replay-buffer-{place}.pkl" for place in ("shared", "on-disk")),
    ],
    ids=lambda file: f"{file.parent.name}/{file.stem}",
)
def test_a_replay_buffer_with_two_envs_and_n_steps(file):
    model = release.sb3_with_n_steps()
    model.load_replay_buffer(file)
    buffer = model.replay_buffer
    assert (type(buffer), buffer.n_envs, buffer.n_steps, buffer.gamma) == (ReplayBuffer, 2, 3, 0.5)
    assert (buffer.size(), buffer.buffer_size, buffer.pos, buffer.full) == (8, 8, 2, True)

    def columns(data):
        values = data.observations, data.rewards, data.next_observations, data.dones, data.discounts
        return torch.stack([column[:, 0] for column in values], 1).tolist()

    assert columns(buffer.sample(8)) == [
        [5, 1.5, 7, 1, 0.25],
        [106, 3, 108, 0, 0.25],
        [103, 3.5, 106, 0, 0.125],
        [107, 2, 108, 0, 0.5],
        [106, 3, 108, 0, 0.25],
        [2, 1.75, 5, 0, 0.125],
        [9, 1, 10, 0, 0.5],
        [109, 2, 110, 0, 0.5],
    ]
    release.sb3_add(buffer, 10)
    assert [108, 3.5, 111, 0, 0.125] in columns(buffer.sample(200))
    release.sb3_add(buffer, 7)  # a time limit is still told from a termination
    assert buffer.buffer.get(buffer.buffer.ids()[-1]).truncated.all()
    model.learn(12)
    assert buffer.buffer.stats().added == 36


def test_a_her_replay_buffer_with_its_infos(folder):
    model = release.sb3_with_hindsight()
    model.load_replay_buffer(folder / "sb3-her-replay-buffer.pkl", truncate_last_traj=False)
    buffer, seen = model.replay_buffer, []
    assert (type(buffer), buffer.size(), buffer.pos) == (HerReplayBuffer, 16, 4)
    assert (buffer.n_sampled_goal, buffer.her_ratio, buffer.copy_info_dict) == (3, 0.75, True)

    def compute_reward(achieved, desired, infos):
        seen.extend(steps := [info["t"] for info in infos])
        return np.float32(steps)

    model.env.envs[0].unwrapped.compute_reward = compute_reward
    data, _, ids = buffer.sample_weighted(8)
    assert ids.tolist() == [7, 7, 9, 18, 19, 10, 8, 9]
    assert data.rewards[:, 0].tolist() == [7, 7, 9, -1, 19, 10, 8, 9]
    goals = data.observations["desired_goal"].numpy() @ [1, 2, 4]
    assert goals.tolist() == [1, 1, 4, 0, 4, 4, 1, 4]  # where each episode ended, modulo 8

    release.sb3_add_with_goals(buffer, 20)
    buffer.sample(400)
    assert set(seen) == set(range(5, 21))
    assert [info["t"] for info in buffer.infos[:, 0]] == [*range(16, 21), *range(5, 16)]
    del model.env.envs[0].unwrapped.compute_reward
    model.learn(10)
    assert buffer.buffer.stats().added == 31


def assert_predicts_and_learns(model, q_values):
    obs = np.ones(4, np.float32)

    def values():
        return model.q_net(torch.from_numpy(obs[None]))[0].tolist()

    assert (before := values()) == pytest.approx(q_values, abs=1e-4)
    assert model.predict(obs, deterministic=True)[0] == 0
    model.learn(20, reset_num_timesteps=False)
    assert model.num_timesteps == 40
    assert np.isfinite(values()).all()
    assert values() != before


def test_a_dqn_with_our_buffer_class(folder):
    model = DQN.load(folder / "sb3-dqn.zip", make_vec_env("CartPole-v1", 2), device="cpu")
    buffer = model.replay_buffer
    assert (type(buffer), buffer.n_envs, buffer.n_steps, buffer.gamma) == (ReplayBuffer, 2, 3, 0.5)
    assert_predicts_and_learns(model, [-0.0527, -0.0927])
    assert buffer.buffer.stats().added == 20


@pytest.mark.parametrize("with_its_buffer", [False, True])
def test_a_prioritized_dqn(commit, folder, with_its_buffer):
    env = make_vec_env("CartPole-v1")
    model = PrioritizedDQN.load(folder / "sb3-prioritized-dqn.zip", env, device="cpu")
    assert (model.sampler, model.final_beta) == (release.SAMPLERS["prioritized"], 0.75)
    if with_its_buffer:
        model.load_replay_buffer(folder / "sb3-prioritized-replay-buffer.pkl")
        stored = model.replay_buffer.buffer
        priorities, next_draw = {
            "2353e20": ([1.751912, 1, 1.306507], [8, 11, 17, 14, 19, 8]),
            "6ed8fcf": ([1.751546, 1.757696, 1.306495], [9, 18, 17, 14, 6, 12]),
        }[commit]
        assert stored.priorities([4, 5, 10]) == pytest.approx(priorities)
        assert model.replay_buffer.sample_weighted(6)[2].tolist() == next_draw
    buffer = model.replay_buffer
    assert (buffer.n_steps, buffer.gamma, buffer.buffer.sampler) == (2, 0.5, model.sampler)
    assert_predicts_and_learns(model, [-0.0530, -0.0921])
    assert buffer.buffer.stats().added == 20 + 20 * with_its_buffer
    assert len(set(buffer.buffer.priorities(buffer.buffer.ids()))) > 2
