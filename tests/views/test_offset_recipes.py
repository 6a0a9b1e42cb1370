"""Runs the code of docs/offsets.md and docs/goals.md against each method's rule."""

from types import SimpleNamespace

import numpy as np
import pytest

import relive
from support.helpers import assert_frequencies
from support.pages import program
from support.paths import ROOT

DRAWS = 4000


@pytest.fixture(scope="module")
def page():
    exec(program(ROOT / "docs/offsets.md"), names := {})
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def goals_page(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("goals"))  # the page writes a maze file
        exec(program(ROOT / "docs/goals.md"), names := {})
    return SimpleNamespace(**names)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def example(terminates=False, knows_end=True):
    """Twice the same episode, interleaved in a wrapped ring.

    Step t has the ids 10 + 2 t and 11 + 2 t, the observation t, the action 10 + t and the reward
    1 + t, for t from 0 to 4.
    """
    buffer = relive.Buffer(10, seed=0)
    for t in np.arange(10).repeat(2).reshape(-1, 2) % 5:
        next_obs = t + 1 if knows_end or t[0] < 4 else None
        buffer.add_batch(t, t + 10, t + 1, next_obs, (t == 4) & terminates, (t == 4) > terminates)
    return buffer


def at_step(t):
    return np.full(DRAWS, 10 + 2 * t)


def steps_of(ids):
    assert (ids % 2 == 0).all(), "a step of the other stream"
    return (ids - 10) // 2


def test_diffusion_policy(page):
    with page.diffusion_batches(example(knows_end=False), DRAWS, 4, pad_after=1) as batches:
        batch = next(batches)
    windows = (batch.action - 10) @ [1000, 100, 10, 1]
    assert_frequencies(windows, dict.fromkeys([12, 123, 1234, 2344], 1))
    assert (batch.obs == batch.action[:, :2] - 10).all()
    with page.diffusion_batches(page.buffer, 999) as batches:
        assert page.buffer.locate(next(batches).id)[2].min() == 7


def test_act(page):
    def policy(obs):
        seen.extend(obs)
        return obs[:, None] + 10 + np.arange(3) + 0.5  # off by a half, and on padding by more

    seen = []
    assert page.act_loss(example(knows_end=False), policy, DRAWS, chunk=3) == 0.5
    assert_frequencies(seen, dict.fromkeys(range(5), 1))


def test_q_chunking(page):
    def critic(obs, chunk):
        seen.extend(obs)
        assert (chunk == np.minimum(obs[:, None] + 10 + np.arange(3), 14)).all()
        return np.array([2.75 + 3 / 8, 4.5 + 4 / 8, 6.25, 99, 99])[obs] + 1

    seen = []
    loss = page.chunked_critic_loss(example(True), critic, np.float32, 99, h=3, gamma=0.5)
    assert loss == np.mean(np.array(seen) <= 2)


@pytest.mark.parametrize(
    ("t", "gamma", "chances"),
    [(0, 0.5, [0, 4, 2, 1, 1]), (0, None, [0, 1, 2, 2, 1]), (4, 0.5, [0, 0, 0, 0, 1])],
)
def test_ogbench_s_later_goals(goals_page, rng, t, gamma, chances):
    goals, is_random = goals_page.draw_goals(example(), at_step(t), rng, [0, 1, 0], gamma)
    assert_frequencies(steps_of(goals), dict(enumerate(chances)))
    assert not is_random.any()


def test_ogbench_s_mix_of_three_kinds(goals_page, rng):
    goals, is_random = goals_page.draw_goals(example(), at_step(0), rng, [0.2, 0.5, 0.3], 0.5)
    others = {10: 0.2, 12: 0.25, 14: 0.125, 16: 0.0625, 18: 0.0625}
    assert_frequencies(goals, {id: 0.03 + others.get(id, 0) for id in range(10, 20)})
    assert_frequencies(goals[is_random], dict.fromkeys(range(10, 20), 1))
    is_success = goals_page.goal_ids == goals_page.batch.id
    rows = zip(is_success, goals_page.reward, goals_page.mask, strict=True)
    assert set(rows) == {(1, 0, 0), (0, -1, 1)}


def test_hiql_s_subgoals(goals_page):
    ids, goals = 10 + 2 * np.array([[1, 1, 1, 3, 4], [2, 4, 2, 0, 4]])
    low, high = goals_page.subgoals(example(), ids, goals, [False, False, True, True, False], k=2)
    assert (steps_of(low).tolist(), steps_of(high).tolist()) == ([3, 3, 3, 4, 4], [2, 3, 3, 4, 4])


@pytest.mark.parametrize(("t", "chances"), [(0, [0, 8, 4, 2, 1]), (4, [0, 0, 0, 0, 1])])
def test_contrastive_rl_s_future_states(goals_page, rng, t, chances):
    futures = goals_page.future_states(example(), at_step(t), rng, gamma=0.5)
    assert_frequencies(steps_of(futures), dict(enumerate(chances)))


@pytest.mark.parametrize("knows_end", [True, False])
def test_decision_transformer_s_contexts(page, knows_end):
    parts = page.contexts(example(knows_end=knows_end), 99, length=3)
    steps = [(sum(range(t + 1, 6)), t, t + 10, t, 1) for t in range(5)]
    padded = [(0, 0, 0, 0, 0)] * 2 + steps
    found = {tuple(map(tuple, context)) for context in np.stack(parts, axis=-1).tolist()}
    assert found == {tuple(padded[t : t + 3]) for t in range(5)}
