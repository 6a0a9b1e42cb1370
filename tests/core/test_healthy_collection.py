"""The checks of a collection loop never refuse a healthy stream."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import relive
from support.loops import (
    GoesOn,
    constant_policy,
    continuing_tasks,
    make_env,
    random_policy,
    single_loop,
    sticky_policy,
    vector_loop,
)

SMALL = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "FrozenLake-v1", "Taxi-v4"]
SMALL += ["CliffWalking-v1", "Blackjack-v1"]
POLICIES = [random_policy, constant_policy, sticky_policy]
MODES = ["NextStep", "SameStep", "Disabled"]


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("seed", "limit"), list(enumerate([1, 2, 3, 5, 12])))
def test_right_loops(name, seed, limit):
    make = partial(make_env, name, limit)
    single_loop(relive.Buffer(700), make(), 510, POLICIES[seed % 3], seed)
    mode = MODES[(seed + SMALL.index(name)) % 3]
    vector_loop(relive.Buffer(700), make, mode, 130, POLICIES[seed // 2], seed)


@pytest.mark.parametrize("name", ["Hopper-v5", "FetchReach-v4", "MiniGrid-Empty-5x5-v0"])
def test_right_loops_over_larger_envs(name):
    single_loop(relive.Buffer(700), make_env(name, 5), 260)


def test_a_good_policy():
    def balance(space, seed):
        return lambda obs: (obs[:, 2] + obs[:, 3] > 0).astype(int)

    vector_loop(relive.Buffer(9999), partial(make_env, "CartPole-v1", 20), "SameStep", 300, balance)


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_the_next_start_is_harmless_as_the_next_obs_of_a_termination(name):
    vector_loop(relive.Buffer(9999), partial(make_env, name), "SameStep", 520, plain=True)


@pytest.mark.parametrize("name", [*SMALL[1:], "HalfCheetah-v5"])
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_real_envs_that_go_on_past_their_flags(name, flag):
    env = gym.wrappers.TransformReward(make_env(name, 10**6), lambda reward: 0.0)
    single_loop(relive.Buffer(9999), GoesOn(env, 5, flag), 1010)


@pytest.mark.parametrize("name", ["ALE/Breakout-v5", "ALE/Asterix-v5"])
def test_lost_lives(name):
    env = gym.wrappers.FrameStackObservation(GoesOn(make_env(name)), 2)
    buffer = relive.Buffer(2010, frame_stack=2, compress=True)
    single_loop(buffer, env, 2010)
    assert buffer.num_episodes > 8


@pytest.mark.parametrize("period", [1, 2, 3, 5, 24])
@pytest.mark.parametrize("delay", [0, 1])
@pytest.mark.parametrize("ends", [18, 70])
def test_continuing_tasks(period, delay, ends):
    rng, time = np.random.default_rng([period, ends]), np.arange(max(ends * period, 260))
    flags = time % period == period - 1
    for obs in continuing_tasks(rng, len(time), period, delay).values():
        for reward in (0 * time, time % period):
            steps = obs[:-1], time, reward, obs[1:], time < 0, flags
            relive.Buffer(9).extend(*steps)


T = np.arange(2000)
WALK = np.random.default_rng(0).normal(size=(2001, 5)).cumsum(axis=0)
LEAPS = np.where(np.arange(2001) % 45 == 1, 999, 1).cumsum()
HEALTHY = {
    "lost lives, and no reward": (WALK[:-1], 0 * T, WALK[1:], T % 9 == 8),
    "lost lives, and a reward on each step": (WALK[:-1], 1 + T, WALK[1:], T % 9 == 8),
    "lost lives, and no reward just after": (WALK[:-1], T % 9, WALK[1:], T % 9 == 8),
    "a counter with rare rewards": (T, T % 10 == 5, T + 1, T % 10 == 9),
    "one state": (0 * T, T % 3 > 0, 0 * T, T % 3 == 2),
    "a bandit with one observation and no flags": (0 * T, T % 2, 0 * T, T < 0),
    "a bandit with contexts": (WALK[1:], T % 2, WALK[1:], T >= 0),
    "an agent that stands still until a reset with no flag": (T // 5, 0 * T, T // 5, T < 0),
    "goals relabelled by hand": ((T // 4, T % 7), 0 * T, (T // 4 + 1, T % 7), T < 0),
    "lost lives that now and then leap": (LEAPS[:-1], 0 * T, LEAPS[1:], T % 9 == 8),
    "a goal that stays for an episode": ((T, T // 5), 0 * T, (T + 1, T // 5), T < 0),
    "no numbers": ((), 0 * T, (), T % 9 == 8),
    "text that moves on": ((T, list(map(str, T))), 0 * T, (T, list(map(str, -T))), T < 0),
}


@pytest.mark.parametrize("stream", HEALTHY)
@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_streams_that_look_alike(stream, flag):
    (obs, reward, next_obs, flags), buffer = HEALTHY[stream], relive.Buffer(1500)
    for _ in range(2):  # the second call looks at what the first has stored
        flagged = {"terminated": T < 0, "truncated": T < 0, flag: flags}
        buffer.extend(obs, T, reward, next_obs, **flagged)
    assert len(buffer) == 1500


def test_a_goal_that_obs_and_next_obs_rightly_share():
    buffer = relive.Buffer(100)
    for t in range(1100):
        goal = WALK[t % 7]
        buffer.add((WALK[t], goal), 0, 1.0, (WALK[t + 1], goal), False, False)
    assert buffer.stats().breaks == 1099


def test_a_shared_goal_that_is_overwritten_now_and_then():
    buffer, goal = relive.Buffer(999), np.zeros(5)
    for t in range(1100):
        goal[:] = WALK[t // 10]
        buffer.add((WALK[t], goal), 0, 1.0, (WALK[t + 1], goal), False, False)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_bandit_whose_context_is_overwritten(by_hand):
    buffer, context = relive.Buffer(999), np.zeros(5)
    for t in range(1100):
        context[:] = WALK[t]
        buffer.add(context, 0, 1.0, context, not by_hand, False)
        if by_hand:
            buffer.end_episode()


def test_arrays_that_are_rightly_reused():
    buffer, pair = relive.Buffer(999), np.zeros((2, 5))
    for t in range(1100):
        pair[:] = WALK[t : t + 2]
        buffer.add(pair[0], 0, 1.0, pair[1], False, False)
