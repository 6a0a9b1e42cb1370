"""Arrival rows, and the other options of sequences. The state machine compares them at random."""

import gymnasium as gym
import numpy as np
import pytest

import relive
from relive.integrations.gymnasium import record
from support.helpers import add_run, assert_frequencies, filled


def two_episodes(**options):
    """Observations 10 to 13, terminated, and 20 to 22, truncated. The ring has wrapped."""
    buffer = relive.Buffer(5, seed=0, **options)
    add_run(buffer, [0] * 4, end="terminated", cost=0.0)
    add_run(buffer, [1, 2, 3], start=10, end="terminated", cost=7.0)
    add_run(buffer, [4, 5], start=20, end="truncated", cost=8.0)
    return buffer


def test_an_episode_of_t_steps_has_t_plus_one_rows():
    batch = two_episodes().get_sequences(4, 8, cross_episodes=True, align="arrival", gamma=0.5)
    assert {key: batch[key][0].tolist() for key in batch} == {
        "obs": [10, 11, 12, 13, 20, 21, 22, 0],
        "action": [0] * 8,
        "reward": [0, 1, 2, 3, 0, 4, 5, 0],
        "cost": [0, 7, 7, 7, 0, 8, 8, 0],
        "discount": [0, 0.5, 0.5, 0, 0, 0.5, 0.5, 0],
        "terminated": [0, 0, 0, 1, 0, 0, 0, 0],
        "truncated": [0, 0, 0, 0, 0, 0, 1, 0],
        "is_first": [1, 0, 0, 0, 1, 0, 0, 0],
        "is_last": [0, 0, 0, 1, 0, 0, 1, 0],
        "valid": [1, 1, 1, 1, 1, 1, 1, 0],
        "steps": [0, 1, 1, 1, 0, 1, 1, 0],
        "id": [-1, 4, 5, 6, -1, 7, 8, -1],
        "anchor_id": 4,
        "weight": 1,
    }


def test_the_rows_are_those_of_a_loop_that_logs_each_observation():
    """Dreamer logs an action beside the observation that prompted it, and shifts it later."""
    env, log = record(gym.make("CartPole-v1"), buffer := relive.Buffer(999)), []
    env.action_space.seed(0)
    for episode in range(5):
        obs, reward, is_terminal, is_first = env.reset(seed=episode)[0], 0, False, True
        while not is_terminal:
            log.append((obs, reward, is_first, False, action := env.action_space.sample()))
            (obs, reward, is_terminal, *_), is_first = env.step(action), False
        log.append((obs, reward, False, True, 0))
    obs, reward, is_first, is_terminal, action = map(np.array, zip(*log, strict=True))
    rows = buffer.get_sequences(0, len(log), cross_episodes=True, align="arrival", pad=False)[0]
    expected = {"obs": obs, "reward": reward, "action": np.roll(action, 1), "is_first": is_first}
    for key, values in (expected | {"terminated": is_terminal, "is_last": is_terminal}).items():
        assert rows[key].tolist() == values.tolist(), key


def test_the_anchor_s_row_or_its_front_row_is_at_burn_in():
    batch = two_episodes().get_sequences([4, 5, 7], 1, burn_in=2, align="arrival")
    assert batch.obs.tolist() == [[0, 0, 10], [10, 11, 12], [0, 0, 20]]


def test_an_episode_whose_start_is_evicted_has_no_front_row():
    buffer = two_episodes()
    buffer.drop_before(5)
    batch = buffer.get_sequences(5, 2, burn_in=1, align="arrival")
    assert (batch.obs.tolist(), batch.is_first.any()) == ([[0, 12, 13]], False)


@pytest.mark.parametrize(
    ("options", "anchors"),
    [
        ({"length": 3}, [4, 7]),
        ({"length": 4}, [4]),
        ({"length": 2, "burn_in": 2}, [5]),
        ({"length": 4, "burn_in": 1, "cross_episodes": True}, [5, 6]),
        ({"length": 3, "burn_in": 3, "cross_episodes": True}, [6, 7]),
    ],
)
def test_front_rows_count_toward_a_full_sequence(options, anchors):
    batch = two_episodes().sample_sequences(600, align="arrival", pad=False, **options)
    assert_frequencies(batch.anchor_id, dict.fromkeys(anchors, 1))


def test_front_rows_are_not_counted_as_steps_or_written_back():
    buffer = two_episodes()
    batch = buffer.sample_sequences(9, 3, align="arrival")
    assert buffer.update(batch.id, cost=batch.obs) == buffer.stats().sampled < batch.valid.sum()


@pytest.mark.parametrize(
    ("error", "cause", "options"),
    [
        (ValueError, "align must be one of 'departure', 'arrival'", {"align": "next"}),
        (ValueError, "can't go with n_step", {"align": "arrival", "n_step": 2, "gamma": 1}),
        (ValueError, "have no 'next_obs'", {"align": "arrival", "fields": ["next_obs"]}),
        (ValueError, "n_step=2 needs a discount", {"n_step": 2}),
        (ValueError, "reward_transform must return", {"reward_transform": np.sum}),
    ],
)
def test_a_refused_draw_changes_nothing(error, cause, options):
    buffer = two_episodes()
    with pytest.raises(error, match=cause):
        buffer.sample_sequences(4, 3, **options)
    assert buffer.sample(9) == two_episodes().sample(9)


def test_get_sequences_names_an_anchor_that_it_cannot_serve():
    with pytest.raises(KeyError, match="id 3 is not stored"):
        two_episodes().get_sequences([4, 3], 2)
    with pytest.raises(relive.NotEnoughData, match="the sequence around id 6 needs padding"):
        two_episodes().get_sequences([4, 6], 2, pad=False)


@pytest.mark.parametrize("transform", [None, np.negative])
def test_long_windows_in_padded_sequences(transform):
    options = {"n_step": 999, "gamma": 1, "reward_transform": transform}
    buffer = filled(300, 200)
    batch = buffer.get_sequences([100, 250], 150, burn_in=3, **options)
    assert not batch.reward[~batch.valid].any()
    assert (batch.reward[batch.valid] == buffer.get(batch.id[batch.valid], **options).reward).all()


def test_a_transform_is_not_called_without_a_reward():
    options = {"align": "arrival", "reward_transform": lambda rewards: rewards / rewards.max()}
    assert two_episodes().get_sequences(4, 1, **options).reward.tolist() == [[0]]
