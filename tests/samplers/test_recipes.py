"""Runs the code of docs/recipes.md against each method's rule."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import relive
from support.drawing import STORED, add_steps, episode_of, episodic, first_of
from support.helpers import assert_frequencies
from support.pages import program
from support.paths import ROOT

PAGE = ROOT / "docs/recipes.md"


@pytest.fixture(scope="module")
def page():
    exec(compile(program(PAGE), PAGE.name, "exec"), names := {})
    return SimpleNamespace(**names)


def test_each_recipe_is_under_15_lines():
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    assert max(block.count("\n") for block in blocks) < 15


def test_combined_replay_adds_the_newest_step_to_uniform_ones(page):
    buffer = episodic()
    source = page.combined(buffer, seed=0)
    ids = np.array([source.sample(11).id for _ in range(200)])
    assert set(ids[:, -1]) == {99}
    assert_frequencies(ids[:, :-1], dict.fromkeys(STORED.tolist(), 1))
    add_steps(buffer, 1)
    assert source.sample(1).id == 100


def test_emphasized_recent_replay_shrinks_its_window(page):
    batches = page.emphasize_recent(episodic(1200, 1000), 4, 6000, least=30, seed=0)
    for batch, window in zip(batches, [367, 134, 49, 30], strict=True):  # 1000 * 0.996^(250 k)
        assert_frequencies(batch.id, dict.fromkeys(range(1200 - window, 1200), 1))
    (batch,) = page.emphasize_recent(episodic(10, 1000), 1, 200, seed=0)
    assert set(batch.id) == set(range(10))


def test_laber_keeps_steps_by_their_errors_and_weighs_the_bias_away(page):
    asked = []

    def errors_of(batch):
        asked.append(batch.id)
        return 39 - batch.obs

    batch = page.laber(episodic(), errors_of, seed=0).sample(20_000)
    (large,) = asked
    assert len(large) == 80_000
    assert_frequencies(large, dict.fromkeys(STORED.tolist(), 1))
    assert_frequencies(batch.id, {id: (large == id).sum() * (id - 39) for id in STORED.tolist()})
    np.testing.assert_allclose(batch.weight, (large - 39).mean() / (batch.id - 39), rtol=1e-5)


def test_curious_replay_counts_each_visit(page):
    buffer = episodic(0, sampler=relive.Prioritized(alpha=1, eps=0))
    add_steps(buffer, 100, visits=0, priority=1e5)
    visits = np.zeros(100)
    for batch in buffer.sample(30), buffer.get([50, 50, 51]), buffer.get_sequences([50, 58], 2):
        page.update_curious(buffer, batch, -batch.obs)
        np.add.at(visits, batch.id[batch.id >= 0], 1)
    expected = np.where(visits, 1e4 * 0.7**visits + (np.arange(100) + 0.01) ** 0.7, 1e5)
    np.testing.assert_allclose(buffer.priorities(STORED), expected[STORED], rtol=1e-6)


def test_reaper_scales_an_error_by_its_share_of_the_episodes(page):
    buffer = episodic(0, sampler=relive.Prioritized(eps=0))
    add_steps(buffer, 104, error=1.0)
    page.update_reliable(buffer, [48, 51], np.array([-2.0, 0.0]))
    assert buffer.priorities([44, 46, 48]).tolist() == [0.25 * 1, 0.5 * 1, 1 * 2]
    assert buffer.priorities(episode_of(51)).tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert buffer.priorities(episode_of(50)).tolist() == [1] * 5


def test_dreamers_queue_gives_each_fresh_window_once_and_then_uniform_ones(page):
    buffer = episodic()
    source, note = page.online_first(buffer, 3, seed=0)
    for start in range(100, 114, 2):
        add_steps(buffer, 2)
        note(np.array([start, start + 1]))
    first, second = (source.sample_sequences(n, 3, cross_episodes=True) for n in (3, 2001))
    assert first.id.tolist() == [[100, 102, 104], [101, 103, 105], [106, 108, 110]]
    assert second.id[0].tolist() == [107, 109, 111]
    assert_frequencies(second.anchor_id[1:], dict.fromkeys(range(54, 114), 1))


def test_balanced_draws_give_each_class_the_same_share(page):
    buffer, labels = episodic(0), np.digitize(np.arange(100), [42, 50])
    add_steps(buffer, 100, task=labels)
    batch = page.balanced(buffer, "task").sample(3000)
    assert np.bincount(batch.task).tolist() == [1000] * 3
    chances = 1 / np.bincount(labels[STORED])[labels[STORED]]
    assert_frequencies(batch.local_id, dict(zip(STORED.tolist(), chances, strict=True)))


@pytest.mark.parametrize(("share", "held_out"), [(0.02, 1), (0.25, 3)])
def test_no_window_of_the_training_episodes_reaches_a_validation_step(page, share, held_out):
    train, validation = page.split(episodic(), share)
    assert len(validation) == 5 * held_out
    assert sorted([*train.ids(), *validation.ids()]) == STORED.tolist()
    assert not np.isin(train.sample_sequences(500, 5, burn_in=4).id, validation.ids()).any()


def test_only_successful_demonstrations_are_drawn(page):
    buffer = episodic()
    buffer.update(STORED, reward=np.isin(STORED, [58, 79]) * 1.0)
    assert set(first_of(page.successes(buffer).sample(100).id)) == {50, 71}
    assert len(page.successes(buffer)) == 10


def test_the_quantiles_are_those_of_all_steps(page):
    normalize = page.normalizer(episodic(201, 101), "obs")  # the values 100 to 200
    np.testing.assert_allclose(normalize(np.array([101, 150, 199, 248])), [-1, 0, 1, 2], atol=1e-6)


def test_ppo_goes_over_its_own_rollout_with_gaes_advantages(page):
    buffer = episodic(0)
    add_steps(buffer, 96, advantage=0.0)
    buffer.update(79, terminated=False, truncated=True)
    rollout = np.arange(64, 96)
    batches = list(page.ppo_batches(buffer, rollout.reshape(-1, 2), np.sqrt, 1, 3, batch_size=8))
    orders = np.concatenate([batch.id for batch in batches]).reshape(3, 32)
    assert (np.sort(orders) == rollout).all()
    assert len(set(map(tuple, orders))) == 3

    def delta(id):
        return id + 0.99 * (id % 10 < 8 or id == 79) * (id + 2) ** 0.5 - id**0.5

    def gae(id):
        later = [step for step in episode_of(id) if id <= step < 96]
        return sum((0.99 * 0.95) ** k * delta(step) for k, step in enumerate(later))

    for batch in batches:
        np.testing.assert_allclose(batch.advantage, list(map(gae, batch.id)), rtol=1e-5)
