"""Two bugs of a collection loop are noticed, once, and healthy streams are left in peace.

Any warning that a test doesn't expect fails it.
"""

import gymnasium as gym
import numpy as np
import pytest

import relive
from support.devices import DEVICE
from support.systems import shared

RESETS, ALIASED = "steps that only reset an env", "one array, which the env overwrites"


def plain_loop(buffer, name, mode="NextStep", steps=600, **options):
    envs = gym.make_vec(name, 4, "sync", vector_kwargs={"autoreset_mode": mode}, **options)
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        final = next_obs.copy()
        for row in np.flatnonzero(info.get("_final_obs", [])):
            final[row] = info["final_obs"][row]
        buffer.add_batch(obs, action, reward, final, terminated, truncated)
        obs = next_obs


def assert_warns_once(match, collect):
    with pytest.warns(relive.ReliveWarning, match=match) as caught:
        collect()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("options", [{}, {"device": DEVICE}, {"check_continuity": False}])
def test_reset_rows_are_noticed(name, options):
    buffer = relive.Buffer(700, **options)
    assert_warns_once(RESETS, lambda: plain_loop(buffer, name, max_episode_steps=40))
    plain_loop(buffer.writer(), name, steps=200, max_episode_steps=40)


def test_reset_rows_are_noticed_through_add():
    env, buffer = gym.wrappers.Autoreset(gym.make("CartPole-v1")), relive.Buffer(700)

    def collect():
        obs, _ = env.reset(seed=0)
        for _ in range(600):
            next_obs, *rest, _ = env.step(0)
            buffer.add(obs, 0, rest[0], next_obs, *rest[1:])
            obs = next_obs

    assert_warns_once(RESETS, collect)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Taxi-v4"])
def test_real_envs_that_are_stored_rightly_give_no_warning(name):
    buffer = relive.Buffer(700)
    plain_loop(buffer, name, "SameStep", max_episode_steps=20)
    assert buffer.num_episodes > 8


T = np.arange(2000)
WALK = np.random.default_rng(0).normal(size=(2001, 5)).cumsum(axis=0)
LEAPS = np.where(np.arange(2001) % 45 == 1, 999, 1).cumsum()
HEALTHY = {
    "lost lives, and no reward": (WALK[:-1], 0 * T, WALK[1:], T % 9 == 8),
    "lost lives, and a reward on each step": (WALK[:-1], 1 + T, WALK[1:], T % 9 == 8),
    "a counter with rare rewards": (T, T % 10 == 5, T + 1, T % 10 == 9),
    "one state": (0 * T, T % 3 > 0, 0 * T, T % 3 == 2),
    "a bandit with contexts": (WALK[1:], T % 2, WALK[1:], T >= 0),
    "goals relabelled by hand": ((T // 4, T % 7), 0 * T, (T // 4 + 1, T % 7), T < 0),
    "lost lives that now and then leap": (LEAPS[:-1], 0 * T, LEAPS[1:], T % 9 == 8),
    "a goal that stays for an episode": ((T, T // 5), 0 * T, (T + 1, T // 5), T < 0),
}


@pytest.mark.parametrize("stream", HEALTHY)
def test_streams_that_look_alike_give_no_warning(stream):
    (obs, reward, next_obs, terminated), buffer = HEALTHY[stream], relive.Buffer(1500)
    buffer.extend(obs, T, reward, next_obs, terminated, T < 0)
    assert len(buffer) == 1500


@pytest.mark.parametrize(
    "options", [{}, {"compress": True}, {"device": DEVICE}, shared({"shared": True})]
)
@pytest.mark.parametrize("nest", [lambda state, t: state, lambda state, t: {"t": t, "x": state}])
def test_an_array_that_the_env_overwrites_is_noticed(options, nest):
    buffer, state = relive.Buffer(100, **options), np.zeros(300, np.float32)

    def collect():
        for t in range(600):
            obs = nest(state, t)
            state[:] += 1
            buffer.add(obs, 0, 1.0, nest(state, t + 1), False, False)

    assert_warns_once(ALIASED, collect)


def test_an_array_that_the_env_seldom_changes_is_noticed():
    buffer, position = relive.Buffer(100), np.zeros(2)

    def collect():
        for t in range(600):
            position[0] += t % 5 == 0
            buffer.add(position, 0, 1.0, position, False, False)

    assert_warns_once(ALIASED, collect)


def test_a_goal_that_obs_and_next_obs_rightly_share_gives_no_warning():
    buffer = relive.Buffer(100)
    for t in range(1100):
        goal = WALK[t % 7]
        buffer.add((WALK[t], goal), 0, 1.0, (WALK[t + 1], goal), False, False)
    assert buffer.stats().breaks == 1099


def test_reset_rows_are_noticed_where_only_most_other_steps_pay():
    starts, buffer = T % 9 == 0, relive.Buffer(1500)
    step = WALK[:-1], T, ~starts & (T % 5 > 0), WALK[1:], T % 9 == 8, T < 0
    assert_warns_once(RESETS, lambda: buffer.extend(*step))


def test_looking_uses_no_random_numbers_and_counts_no_draw():
    looked_at, twin = relive.Buffer(300, seed=0), relive.Buffer(300, seed=0)
    steps = T[:300], T[:300], T[:300], T[:300] + 1, T[:300] % 9 == 0, T[:300] < 0
    looked_at.extend(*steps)
    for part in (slice(0, 153 + 1), slice(153 + 1, None)):
        twin.writer().extend(*(column[part] for column in steps))
    assert looked_at.stats().sampled == 0
    assert looked_at.sample(99).id.tolist() == twin.sample(99).id.tolist()
