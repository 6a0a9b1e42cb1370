import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from ding.reward_model import HerRewardModel as StockModel
from ding.worker import create_buffer
from easydict import EasyDict
from scipy import stats

import relive
from relive.integrations.ding import EpisodeReplayBuffer, HerRewardModel
from support import release_0_1 as release
from support.paths import ROOT
from support.public_api import assert_documented_names_resolve, assert_pinned


def episode(length, start=0):
    return [
        {
            "obs": torch.tensor([t, -1.0]),
            "next_obs": torch.tensor([t + 1, -1.0]),
            "action": torch.tensor([t]),
            "reward": torch.zeros(1),
            "done": t == start + length - 1,
            "collect_iter": 7,
            "more": {"value": 0.1, "mask": np.arange(2)},
        }
        for t in range(start, start + length)
    ]


def buffer_of(size):
    return create_buffer(
        EasyDict(EpisodeReplayBuffer.default_config(), replay_buffer_size=size, seed=0)
    )


def test_the_capacity_counts_episodes_of_any_length():
    buffer, pushed = buffer_of(3), [episode(n, 10 * n) for n in (2, 900, 1, 3000, 5)]
    assert buffer.sample(1, 0) is None
    for one in pushed:
        buffer.push([one], cur_collector_envstep=0)
    assert (buffer.count(), buffer.push_count, buffer.episode_len) == (3, 5, [1, 3000, 5])
    assert repr(sorted(buffer.sample(3, 0), key=len)) == repr(sorted(pushed[2:], key=len))
    assert (buffer.sample(4, 0), buffer.sample(0, 0)) == (None, [])
    assert list(map(len, buffer.sample(4, 0, slice(-1, None), replace=True))) == [5] * 4
    buffer.clear()
    assert buffer.count() == 0


def test_episodes_are_drawn_uniformly_and_are_copies():
    buffer = buffer_of(4)
    buffer.push([episode(n) for n in range(1, 7)], 0)
    buffer.sample(4, 0)[0][0]["obs"] += 99
    drawn = buffer.sample(2000, 0, replace=True)
    assert stats.chisquare(np.bincount(list(map(len, drawn)))[3:]).pvalue > 1e-3
    assert {one[0]["obs"][0].item() for one in drawn} == {0}


def test_state_dicts_and_files_resume_exactly(tmp_path):
    buffer, by_state, by_file = buffer_of(5), buffer_of(5), buffer_of(5)
    buffer.push([episode(n) for n in range(1, 9)], 0)
    by_state.load_state_dict(buffer.state_dict())
    buffer.save_data(tmp_path / "file")
    by_file.load_data(tmp_path / "file")
    assert repr(by_state.sample(3, 0)) == repr(by_file.sample(3, 0)) == repr(buffer.sample(3, 0))


def test_bad_input_changes_nothing():
    buffer = buffer_of(1)
    buffer.push([episode(2)], 0)
    ragged = episode(2)
    ragged[1]["obs"] = torch.zeros(5)
    for message, data in [
        ("list of episodes", episode(2)),
        ("obs: expected the same form in every step", [ragged]),
        (r"obs: expected shape \(1, 2\), got \(1, 5\)", [ragged[1:]]),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.push(data, 0)
    assert repr(buffer.sample(1, 0)) == repr([episode(2)])
    with pytest.raises(ValueError, match="enable_track_used_data is for steps kept in files"):
        EpisodeReplayBuffer(EasyDict(replay_buffer_size=1, enable_track_used_data=True))
    with pytest.raises(ValueError, match="her_strategy must be final, future or episode"):
        HerRewardModel(EasyDict(her_strategy="random"))


def test_final_goals_give_exactly_the_stock_result():
    cfg, steps = EasyDict(her_strategy="final", her_replay_k=2), episode(4)
    before = copy.deepcopy(steps)
    assert repr(HerRewardModel(cfg).estimate(steps)) == repr(StockModel(cfg).estimate(steps))
    assert repr(steps) == repr(before)


@pytest.mark.parametrize(("strategy", "first_goal"), [("future", 2), ("episode", 1)])
def test_goals_are_uniform(strategy, first_goal):
    model = HerRewardModel(EasyDict(her_strategy=strategy, her_replay_k=1200, seed=0))
    model.estimate(episode(2))
    steps = [relabelled[1] for relabelled in model.estimate(episode(4))]
    counts = np.bincount([int(step["obs"][1]) for step in steps])
    assert counts[:first_goal].sum() == 0
    assert stats.chisquare(counts[first_goal:]).pvalue > 1e-3
    assert all(step["reward"] == (step["obs"][1] == 2) for step in steps)


def test_sample_per_episode_and_custom_functions():
    cfg = EasyDict(her_strategy="final", her_replay_k=2, sample_per_episode=7, episode_size=32)
    model = HerRewardModel(cfg)
    one, other = model.estimate(episode(3), goal_reward_func=lambda achieved, goal: achieved - goal)
    assert (model.episode_size, model.sample_per_episode, len(one)) == (32, 7, 7)
    assert repr(one) == repr(other)
    assert all(step["reward"] == step["action"] - 2 for step in one)


def test_di_engines_bit_flip_pipeline_learns(tmp_path):
    example = ROOT / "examples" / "ding_bit_flip.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, check=True)
    assert b"Solved" in done.stdout


def test_the_core_works_on_numpy_1():
    assert np.__version__.startswith("1.26")
    buffer = relive.Buffer(3, sampler=relive.Prioritized(), frame_stack=2)
    for t in range(5):
        buffer.add(
            np.float32([t, t + 1]), np.int64(t), 1.0, np.float32([t + 1, t + 2]), False, False
        )
    assert copy.deepcopy(buffer).get(2, n_step=3, gamma=0.5).reward.tolist() == [1.75]


def test_the_public_names_and_signatures_are_pinned():
    assert_pinned("relive.integrations.ding")


def test_every_name_that_the_manual_has_shown_resolves():
    assert_documented_names_resolve("ding")


@pytest.mark.parametrize("name", ["save-data", "state-dict", "episode-buffer"])
def test_what_a_release_saved_opens_whole(name):
    buffer = buffer_of(4)
    if name == "save-data":
        buffer.load_data(release.FOLDER / "ding-save-data.pkl")
    elif name == "state-dict":
        buffer.load_state_dict(release.unpickled("ding-state-dict"))
    else:
        buffer = release.unpickled("ding-episode-buffer")
    assert (type(buffer), buffer.count(), buffer.push_count) == (EpisodeReplayBuffer, 4, 6)
    assert buffer.episode_len == [3, 4, 5, 6]
    for lengths in ([5, 6, 3], [3, 5, 6]):
        assert repr(buffer.sample(3)) == repr(list(map(release.ding_episode, lengths)))
    buffer.push([release.ding_episode(2000)])  # more than its ring of steps has room for
    assert buffer.episode_len == [4, 5, 6, 2000]
    assert repr(buffer.sample(1, 0, slice(1))) == repr([release.ding_episode(4)])


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickle holds bytecode of 3.11")
def test_a_released_pickle_of_the_hindsight_model_draws_on():
    model = release.unpickled("ding-her-model")
    assert (type(model), model.episode_size, model.sample_per_episode) == (HerRewardModel, 32, 3)
    for length, expected in [
        (5, [[[51, 52], [50, 53], [50, 51]], [[51, 54], [50, 53], [50, 53]]]),  # a length it knows
        (7, [[[71, 77], [75, 76], [74, 75]], [[71, 73], [75, 76], [74, 75]]]),
    ]:
        copies = model.estimate(release.ding_episode(length))
        assert [[step["obs"].tolist() for step in steps] for steps in copies] == expected
        assert all(s["reward"] == (s["obs"][1] == s["obs"][0] + 1) for s in copies[0])
