import warnings

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer

import relive
from support.helpers import add_run, assert_frequencies, filled


def targets(batch, value):
    return (batch.reward + batch.discount * value).tolist()


def test_the_final_observation_survives_the_next_episode():
    buffer = relive.Buffer(10)
    add_run(buffer, [1, 2], start=10, end="truncated")
    add_run(buffer, [0], start=50, end="terminated")
    batch = buffer.get([1, 2], gamma=0.5)
    assert batch.obs.tolist() == [11, 50]
    assert batch.next_obs.tolist() == [12, 51]
    assert targets(batch, batch.next_obs)[0] == 8


@pytest.mark.parametrize("sampler", [relive.Uniform(), relive.Prioritized()])
@pytest.mark.parametrize(
    ("end", "discounts", "expected"),
    [("truncated", [0.125, 0.25, 0.5], [3.75, 5.5, 7]), ("terminated", [0, 0, 0], [2.75, 3.5, 3])],
)
def test_windows_stop_at_the_episode_end(sampler, end, discounts, expected):
    buffer = relive.Buffer(10, sampler=sampler)
    add_run(buffer, [1, 2, 3], end=end)
    add_run(buffer, [100], start=3)  # from the same observation: only the flag parts them
    batch = buffer.get([0, 1, 2], n_step=3, gamma=0.5)
    assert batch.reward.tolist() == [2.75, 3.5, 3]
    assert batch.steps.tolist() == [3, 2, 1]
    assert batch.next_obs.tolist() == [3, 3, 3]
    assert batch[end].all()
    assert batch.discount.tolist() == discounts
    assert targets(batch, 8) == expected


def test_windows_pass_the_end_of_the_array_but_not_the_write_head():
    buffer = relive.Buffer(4)
    add_run(buffer, [1, 2, 3, 4, 5, 6])
    batch = buffer.get([4, 2], n_step=3, gamma=0.5)
    assert batch.reward.tolist() == [8, 6.25]
    assert batch.discount.tolist() == [0.25, 0.125]
    assert batch.next_obs.tolist() == [6, 5]


def test_short_windows_are_drawn_like_any_other():
    buffer = relive.Buffer(7, seed=0)
    add_run(buffer, [1] * 6, end="terminated")
    add_run(buffer, [1] * 4)
    drawn = buffer.sample(7000, n_step=3, gamma=0.5).id
    assert_frequencies(drawn, dict.fromkeys(range(3, 10), 1))


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_only_termination_zeroes_the_discount(terminated, truncated, target):
    buffer = relive.Buffer(4)
    buffer.add(0.0, 0, 1, 1.0, terminated, truncated)
    add_run(buffer, [100], start=1)
    batch = buffer.get(0, n_step=2, gamma=0.9)
    assert targets(batch, 10) == pytest.approx([target])
    assert (batch.terminated[0], batch.truncated[0]) == (terminated, truncated)


def test_interleaved_streams_stay_apart():
    buffer = relive.Buffer(10)
    buffer.add_batch([0.0, 0.0], [0, 0], [1, 10], [1.0, 1.0], [0, 0], [0, 0])
    buffer.add_batch([1.0, 1.0], [0, 0], [2, 20], [2.0, 2.0], [0, 0], [0, 0])
    assert buffer.get([0, 1], n_step=2, gamma=0.5).reward.tolist() == [2, 20]


def test_writers_stay_apart_on_the_same_stream_number():
    buffer = relive.Buffer(10)
    other = buffer.writer()
    add_run(buffer, [1])
    add_run(other, [10], start=1)
    add_run(buffer, [2], start=1)
    assert buffer.get([0, 1], n_step=2, gamma=0.5).reward.tolist() == [2, 10]


def test_an_unflagged_reset_ends_the_window():
    buffer = relive.Buffer(10)
    add_run(buffer, [1])
    add_run(buffer, [100], start=50)
    batch = buffer.get(0, n_step=2, gamma=0.5)
    assert (batch.reward[0], batch.discount[0], batch.next_obs[0]) == (1, 0.5, 1)
    assert not batch.truncated[0]
    assert buffer.stats().breaks == 1


def test_continuity_compares_bytes():
    buffer = relive.Buffer(10)
    buffer.add(1.0, 0, 1, np.nan, False, False)
    buffer.add(np.nan, 0, 1, 0.0, False, False)
    buffer.add(-0.0, 0, 1, 1.0, False, False)
    assert buffer.get(0, n_step=3, gamma=1).steps[0] == 2


def test_a_buffer_of_breaks_warns_once_and_names_the_cure():
    def noisy(**options):
        buffer = relive.Buffer(20, **options)
        for t in range(10):
            buffer.add(t + 0.5, 0, 1, t + 1.0, False, False)
        return buffer

    buffer = noisy()
    buffer.sample(1)
    with pytest.warns(
        relive.ReliveWarning, match="most steps begin a new episode.*check_continuity=False"
    ) as caught:
        buffer.sample(1, n_step=3, gamma=0.5)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buffer.sample(1, n_step=3, gamma=0.5)
    assert noisy(check_continuity=False).get(0, n_step=3, gamma=0.5).reward[0] == 1.75


def test_the_mask_belongs_to_the_bootstrap_observation():
    buffer = relive.Buffer(4)
    buffer.add(0.0, 0, 1, 1.0, False, False, mask=[0, 1, 0], next_mask=[1, 0, 0])
    buffer.add(1.0, 0, 1, 2.0, False, False, mask=[1, 0, 0], next_mask=[0, 1, 1])
    for first, n_step, target in [(1, 1, 4), (0, 2, 3)]:
        batch = buffer.get(first, n_step=n_step, gamma=0.5)
        assert targets(batch, np.max(np.array([9, 4, 6]) * batch.next_mask)) == [target]
    assert batch.mask.tolist() == [[0, 1, 0]]


def test_vector_rewards_are_summed_separately():
    buffer = relive.Buffer(4)
    add_run(buffer, [[1, 10], [2, 20], [3, 30]])
    batch = buffer.get([0, 2], n_step=3, gamma=0.5)
    assert batch.reward.tolist() == [[2.75, 27.5], [3, 30]]
    assert batch.discount.shape == (2,)


def test_the_transform_sees_single_real_rewards_and_changes_nothing_stored():
    buffer = relive.Buffer(4)
    add_run(buffer, [2, 4, 8])

    def log_in_place(rewards):
        return np.log2(rewards, out=rewards)  # padding would give -inf

    batch = buffer.get([0, 2], n_step=3, gamma=0.5, reward_transform=log_in_place)
    assert batch.reward.tolist() == [2.75, 3]
    assert buffer.get([0, 1, 2]).reward.tolist() == [2, 4, 8]


@pytest.mark.parametrize(
    ("transform", "message"),
    [(np.sum, "shape"), (lambda r: r * np.nan, "finite"), (lambda r: None, "floats")],
)
def test_a_bad_transform_is_named(transform, message):
    with pytest.raises(ValueError, match=f"reward_transform.*{message}"):
        filled(5).sample(3, reward_transform=transform)


def test_there_is_no_default_gamma():
    buffer = filled(5)
    with pytest.raises(ValueError, match="n_step=2 needs a discount: pass gamma="):
        buffer.sample(2, n_step=2)
    with pytest.raises(AttributeError, match="no 'discount': pass gamma="):
        _ = buffer.sample(2).discount
    with pytest.raises(KeyError, match="no 'discount': pass gamma="):
        buffer.sample(2)["discount"]


def test_a_window_longer_than_any_episode_gives_the_whole_return():
    batch = filled(1000).get(0, n_step=10**12, gamma=1, reward_transform=np.sign)
    assert (batch.reward[0], batch.steps[0]) == (999, 1000)


@pytest.mark.parametrize("n_step", [1, 3, 7])
def test_windows_equal_those_of_stable_baselines3(n_step):
    rows, rng = 50, np.random.default_rng(n_step)
    box = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    theirs = NStepReplayBuffer(rows, box, box, device="cpu", n_steps=n_step, gamma=0.9)
    ours = relive.Buffer(rows)
    obs = rng.random((1, 3), np.float32)
    for _ in range(173):
        action, next_obs = rng.random((2, 1, 3), np.float32)
        reward = rng.normal(size=1).astype(np.float32)
        terminated = rng.random(1) < 0.1
        truncated = (rng.random(1) < 0.1) & ~terminated
        done = terminated | truncated
        theirs.add(obs, next_obs, action, reward, done, [{"TimeLimit.truncated": truncated[0]}])
        ours.add_batch(obs, action, reward, next_obs, terminated, truncated)
        obs = rng.random((1, 3), np.float32) if done else next_obs

    batch = ours.get(ours.ids(), n_step=n_step, gamma=0.9)
    expected = theirs._get_samples(ours.ids() % rows)
    np.testing.assert_array_equal(batch.obs, expected.observations)
    np.testing.assert_array_equal(batch.action, expected.actions)
    np.testing.assert_array_equal(batch.next_obs, expected.next_observations)
    np.testing.assert_array_equal(batch.terminated, expected.dones[:, 0])
    np.testing.assert_allclose(batch.reward, expected.rewards[:, 0], atol=1e-6)
    discounts = expected.discounts * (1 - expected.dones)
    np.testing.assert_allclose(batch.discount, discounts[:, 0], rtol=1e-6)
