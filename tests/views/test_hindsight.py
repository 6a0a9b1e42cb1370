import gymnasium as gym
import gymnasium_robotics
import numpy as np
import pytest

import relive
from relive.integrations.gymnasium import record
from support.goals import reached, relabel, sparse, walk
from support.helpers import assert_frequencies, assert_same, filled


def with_goal(batch, goal):
    return batch[batch.obs["desired_goal"][:, 0] == goal][0]


@pytest.mark.parametrize(
    ("strategy", "goals"),
    [("future", [2, 3]), ("episode", [1, 2, 3]), ("random", [23, 1, 2, 3, 31, 32, 33])],
)
def test_goals_are_uniform_after_a_wrap(strategy, goals):
    buffer = relive.Buffer(7, seed=0)
    for start, stream in [(10, 0), (20, 1), (0, 0), (30, 1)]:
        walk(buffer, start, stream=stream)
    batch = relabel(buffer, 7, count=3000, strategy=strategy)
    assert_frequencies(batch.obs["desired_goal"], dict.fromkeys(goals, 1))
    assert_same(batch.obs["desired_goal"], batch.next_obs["desired_goal"])
    assert (relabel(buffer, 7, strategy="final").obs["desired_goal"] == 3).all()
    assert buffer.get(7).obs["desired_goal"][0] == 9


def test_each_row_is_relabelled_on_its_own():
    buffer = walk(relive.Buffer(9, seed=0))
    counts = [relabel(buffer, 0, count=2, ratio=0.8).relabelled.sum() for _ in range(1000)]
    assert_frequencies(counts, {0: 0.04, 1: 0.32, 2: 0.64})
    untouched = relabel(buffer, 0, n_step=3, ratio=0, reward_fn=lambda *_: 1 / 0)
    assert not untouched.relabelled.any()
    assert (untouched.reward == -1.75).all()


@pytest.mark.parametrize(("terminated_fn", "target"), [(reached, 0), (None, -1)])
def test_reaching_the_goal_ends_the_task_only_if_asked(terminated_fn, target):
    row = with_goal(relabel(walk(relive.Buffer(9, seed=0)), 1, terminated_fn=terminated_fn), 2)
    assert (row.reward, row.terminated) == (0, bool(terminated_fn))
    assert row.reward + row.discount * -2 == target


def test_the_reward_function_gets_achieved_desired_and_info():
    def costly(achieved, desired, info):
        assert (achieved <= desired).all()
        return sparse(achieved, desired, info) - info["cost"]

    row = with_goal(relabel(walk(relive.Buffer(9, seed=0)), 1, reward_fn=costly), 2)
    assert row.reward == -0.25


def test_every_reward_of_a_window_is_recomputed():
    buffer = walk(relive.Buffer(9, seed=0))
    row = with_goal(relabel(buffer, 0, n_step=3, terminated_fn=reached), 2)
    assert (row.reward, row.discount, row.steps, row.truncated) == (-1, 0, 2, False)
    assert row.next_obs["achieved_goal"] == 2
    assert with_goal(relabel(buffer, 0, n_step=3), 2).reward == -1.25


@pytest.mark.parametrize(("real_goal", "flags"), [(3, (False, True)), (9, (True, False))])
def test_a_termination_lapses_only_if_the_old_goal_explains_it(real_goal, flags):
    buffer = walk(relive.Buffer(9, seed=0), goal=real_goal, end=(True, False))
    row = with_goal(relabel(buffer, 2, strategy="episode", terminated_fn=reached), 1)
    assert (row.terminated, row.truncated, row.discount) == (*flags, 0.5 * flags[1])


def test_an_unfinished_episode_serves_as_far_as_it_goes():
    buffer = walk(relive.Buffer(9, seed=0), end=(False, False))
    assert (relabel(buffer, 0, strategy="final").obs["desired_goal"] == 3).all()


def test_flat_observations_give_what_dicts_give():
    options = {"n_step": 3, "terminated_fn": reached, "ratio": 0.5}
    nested = relabel(walk(relive.Buffer(9, seed=0)), 0, **options)
    slices = {"achieved": slice(1, 2), "desired": slice(-1, None)}
    flat = relabel(walk(relive.Buffer(9, seed=0), flat=True), 0, **options, **slices)
    for name in ("obs", "next_obs"):
        expected = np.hstack([np.full((200, 1), 7), *nested[name].values()])
        assert (flat[name] == expected).all()
    assert_same((flat.reward, flat.discount), (nested.reward, nested.discount))


def test_hindsight_on_episodes_and_on_some_fields():
    hindsight = relive.Hindsight(sparse, strategy="final", ratio=1)
    buffer = walk(relive.Buffer(9))
    [episode] = buffer.sample_episodes(1, hindsight=hindsight, fields=["action"])
    assert episode.reward.tolist() == [-1, -1, 0]
    assert "obs" not in episode


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("no key 'goal', only", {"desired": "goal"}),
        ("slice needs a flat observation", {"achieved": slice(1)}),
        (r"reward_fn must return an array of shape \(8,\)", {"reward_fn": lambda *_: 0.0}),
        ("reward_fn must return finite", {"reward_fn": lambda a, d, i: a * np.nan}),
        ("reward_fn must return finite", {"reward_fn": lambda a, d, i: np.float32(a * np.nan)}),
        ("terminated_fn must return an array", {"terminated_fn": lambda *_: False}),
        ("terminated_fn: expected 0 or 1", {"terminated_fn": lambda a, d, i: a + 5}),
        ("invalid literal", {"reward_fn": lambda *_: int("oops")}),
    ],
)
def test_a_bad_function_or_key_is_named_and_changes_nothing(message, options):
    buffer, twin = (walk(relive.Buffer(9, seed=0)) for _ in range(2))
    with pytest.raises(ValueError, match=message):
        buffer.sample(8, hindsight=relive.Hindsight(**{"reward_fn": sparse, "ratio": 1} | options))
    assert buffer.stats() == twin.stats()
    assert buffer.sample(8) == twin.sample(8)


def test_bad_slices_and_options_are_named():
    flat = walk(relive.Buffer(9), flat=True)
    for message, desired in [
        ("doesn't fit 3", slice(2, 4)),
        (r"achieved goal has shape \(1,\), and the desired one \(2,\)", slice(1, 3)),
        ("the observation isn't a dict", "x"),
    ]:
        with pytest.raises(relive.SchemaError, match=message):
            relabel(flat, 0, achieved=slice(0, 1), desired=desired)
    for options, message in [
        ({"strategy": "past"}, "strategy must be one of"),
        ({"ratio": 4}, "ratio .* from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            relive.Hindsight(sparse, **options)
    with pytest.raises(TypeError, match=r"hindsight must be a relive\.Hindsight"):
        filled(3).sample(1, hindsight=sparse)


@pytest.mark.parametrize("always", [False, True])
def test_steps_evicted_while_a_users_function_runs_are_redrawn(always):
    buffer = walk(relive.Buffer(3, seed=0))

    def evicting(*arguments):
        if always or buffer.stats().added == 3:
            walk(buffer, start=10)
        return sparse(*arguments)

    hindsight = relive.Hindsight(evicting, terminated_fn=reached, ratio=1)
    if always:
        with pytest.raises(relive.NotEnoughData, match="evicted during the read"):
            buffer.sample(50, n_step=3, gamma=1, hindsight=hindsight)
    else:
        batch = buffer.sample(50, n_step=3, gamma=1, hindsight=hindsight)
        assert (batch.id >= 3).all()
        assert_same(batch.next_obs["achieved_goal"], batch.next_obs["desired_goal"])


def test_relabelled_returns_match_a_real_robotics_env():
    gym.register_envs(gymnasium_robotics)
    buffer = relive.Buffer(250, seed=0)
    envs = record(gym.make_vec("FetchReach-v4", 3, "sync"), buffer, step_info=["is_success"])
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(120):
        envs.step(envs.action_space.sample())
    compute_reward = envs.unwrapped.envs[0].unwrapped.compute_reward

    batch = buffer.sample(400, n_step=3, gamma=0.5, hindsight=relive.Hindsight(compute_reward))
    for row in map(batch.__getitem__, range(batch.size)):
        episode = buffer.get_episode(row.id)
        outcomes = episode.next_obs["achieved_goal"][episode.id >= row.id]
        goal = row.obs["desired_goal"]
        assert (outcomes == goal).all(axis=1).any() == row.relabelled
        rewards = [compute_reward(achieved, goal, {}) for achieved in outcomes[:3]]
        assert row.reward == sum(0.5**i * reward for i, reward in enumerate(rewards))
    assert len(set(batch.reward)) > 5


class Falsy(list):
    """A callable of length 0, like a normaliser that has seen nothing yet."""

    def __init__(self, function):
        self.function = function

    def __call__(self, *arguments):
        return self.function(*arguments)


def test_functions_are_called_even_if_they_are_falsy():
    buffer, negated = walk(relive.Buffer(9)), Falsy(np.negative)
    assert buffer.get([0], reward_transform=negated).reward == -buffer.get([0]).reward != 0
    hindsight = relive.Hindsight(
        Falsy(sparse), strategy="final", ratio=1, terminated_fn=Falsy(reached)
    )
    batch = buffer.get([1, 2], hindsight=hindsight, reward_transform=negated)
    assert (batch.reward.tolist(), batch.terminated.tolist()) == ([1, 0], [False, True])
