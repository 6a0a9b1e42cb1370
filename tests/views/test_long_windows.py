"""Long windows that overlap take another path than short ones, and must give the same."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import relive
from support.helpers import assert_same, filled
from support.model import Model, stack


@given(
    n_step=st.sampled_from([33, 50, 10**9]),
    gamma=st.sampled_from([0.0, 0.9, 1.0]),
    reward_shape=st.sampled_from([(), (2,)]),
    transform=st.sampled_from([None, np.sign]),
    count=st.sampled_from([3, 150]),
    seed=st.integers(0, 99),
)
def test_they_match_the_model(n_step, gamma, reward_shape, transform, count, seed):
    rng, buffer, model, clocks = np.random.default_rng(seed), relive.Buffer(200), Model(200), [0, 0]
    for stream in rng.integers(2, size=330):
        clocks[stream] += 1
        step = {
            "obs": np.int64(clocks[stream]),
            "action": np.int64(stream),
            "reward": rng.normal(size=reward_shape).astype(np.float32),
            "next_obs": np.int64(clocks[stream] + 1),
            "terminated": np.bool_(rng.random() < 0.01),
            "truncated": np.bool_(rng.random() < 0.005),
        }
        buffer.add(**step, stream=stream)
        model.add(stream, step)
    ids = rng.choice(buffer.ids(), count)
    batch = dict(buffer.get(ids, n_step=n_step, gamma=gamma, reward_transform=transform))
    expected = stack([model.transition(id, n_step, gamma, transform) for id in ids])
    for name in ("reward", "discount"):
        np.testing.assert_allclose(batch.pop(name), expected.pop(name), 1e-6, 1e-12, strict=True)
    del batch["weight"]
    assert_same(batch, expected)


def test_a_huge_reward_does_not_spoil_the_windows_after_it():
    buffer = filled(500)
    buffer.update(buffer.ids(), reward=np.where(buffer.ids() == 100, 1e30, 1))
    returns = buffer.get_episode(0, n_step=40, gamma=1).reward
    assert returns[:61].tolist() == returns[101:162].tolist() == [40] * 61


def test_returns_to_go_of_a_million_steps():
    """Walking each window would take hours."""
    returns = filled(10**6).get_episode(0, n_step=10**9, gamma=1, fields=[]).reward
    np.testing.assert_allclose(returns, np.arange(10**6)[::-1].cumsum()[::-1], rtol=1e-7)
