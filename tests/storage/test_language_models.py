"""The code on the page about language models follows the rules that the page gives."""

from types import SimpleNamespace

import numpy as np
import pytest

import relive
from support.pages import program
from support.paths import ROOT

COMPLETIONS = [[11, 12, 13], [21], [31, 32]]


@pytest.fixture(scope="module")
def page():
    names = {}
    exec(program(ROOT / "docs/language-models.md"), names)
    return SimpleNamespace(**names)


def add(page, buffer, version, rewards=(1, 0, 0)):
    return page.add_group(buffer, [version, 99], COMPLETIONS, rewards, version)


def drain(buffer, groups=1):
    while buffer.stats().drawable >= 3 * groups:
        yield buffer.sample_padded_episodes(groups)


@pytest.mark.parametrize(("max_age", "kept"), [(2, [8, 9, 10]), (1, [9, 10]), (0, [10])])
def test_the_age_limit_holds_for_groups_that_came_out_of_order(page, max_age, kept):
    buffer = page.new_buffer(6, max_uses=1, seed=0)
    page.retire_stale(buffer, 10, max_age)
    for version in [10, 9, 8, 1, 9, 6, 10, 7, 8, 5]:  # the first four are evicted
        add(page, buffer, version)
    page.retire_stale(buffer, 10, max_age)
    assert sorted(batch.version[0, 0] for batch in drain(buffer)) == kept
    with pytest.raises(relive.NotEnoughData, match="episode"):
        buffer.sample_padded_episodes(1)


def test_admission_counts_evicted_groups_and_survives_a_resume(page, tmp_path):
    buffer = page.new_buffer(16)
    for _ in range(250):
        add(page, buffer, 0)
    add(page, buffer, 0, rewards=[1, 1, 1])
    buffer.save(tmp_path / "groups.relive")
    for one in (buffer, relive.Buffer.load(tmp_path / "groups.relive")):
        assert page.may_start(one, running=40, version=3, max_age=1, groups_per_update=64) == 30
        assert page.may_start(one, running=99, version=3, max_age=1, groups_per_update=64) == 0


@pytest.mark.parametrize(
    ("rewards", "stored"),
    [([0, 0, 0], 0), ([0.1, 0.1, 0.1], 0), ([0, 0, 1e-6], 0), ([0, 0, 1e-5], 3), ([1, 0, 1], 3)],
)
def test_tied_groups_are_dropped(page, rewards, stored):
    buffer = page.new_buffer(4)
    assert len(add(page, buffer, 0, rewards)) == len(buffer) == stored


@pytest.mark.parametrize("max_uses", [1, 3])
def test_each_group_is_used_exactly_so_often(page, max_uses):
    buffer, uses = page.new_buffer(4, max_uses=max_uses, seed=0), {}
    for version in range(12):
        add(page, buffer, version)
        for batch in drain(buffer) if version % 3 == 2 else ():
            uses.setdefault(batch.version[0, 0], []).append(batch.uses[0])
    assert uses == {version: list(range(1, max_uses + 1)) for version in range(12)}


@pytest.mark.parametrize(("max_uses", "order"), [(1, [2, 3, 4, 5]), (2, [2, 3, 2, 3, 4, 5, 4, 5])])
def test_the_oldest_sampler_gives_whole_groups_in_order(page, max_uses, order):
    buffer = page.new_buffer(5, max_uses=max_uses, sampler=relive.Oldest())
    for version in [9, 9, 2, 3, 0, 4, 5]:
        add(page, buffer, version)
    page.retire_stale(buffer, 5, 3)
    drawn = [buffer.sample(6).version for _ in range(2 * max_uses)]
    assert np.concatenate(drawn).tolist() == np.repeat(order, 3).tolist()


def test_an_add_waits_until_the_oldest_group_is_used_up(page):
    buffer = page.new_buffer(1, max_uses=1, when_full="wait", timeout=0.01)
    add(page, buffer, 0)
    with pytest.raises(TimeoutError, match="retired"):
        add(page, buffer, 1)
    assert buffer.sample_padded_episodes(1).version.tolist() == [[0, 0, 0]]
    add(page, buffer, 1)
    assert buffer.sample_padded_episodes(1).version.tolist() == [[1, 1, 1]]


def test_late_log_probabilities_stay_with_their_tokens_and_use_nothing_up(page):
    buffer, rng = page.new_buffer(4, max_uses=1, seed=0), np.random.default_rng(0)
    for version in range(30):
        completions = [rng.integers(100, size=rng.integers(1, 2000)) for _ in range(3)]
        ids = page.add_group(buffer, [1], completions, [1, 0, 0], version)
        stored = buffer.get(ids)
        assert np.isnan(stored.log_probs.values).all()
        scored = relive.Ragged(-stored.action.values / 4, stored.action.offsets)
        assert buffer.update(ids, log_probs=scored) == 3
    batch = buffer.sample_padded_episodes(4)
    assert batch.uses.tolist() == [1] * 4
    np.testing.assert_array_equal(batch.log_probs.offsets, batch.action.offsets)
    np.testing.assert_array_equal(batch.log_probs.values, -batch.action.values / 4)


def test_a_prompt_is_stored_once(page):
    buffer, prompt = page.new_buffer(1), np.arange(100_000)
    page.add_group(buffer, prompt, COMPLETIONS, [1, 0, 0], 0)
    assert prompt.nbytes < buffer.nbytes < 1.5 * prompt.nbytes


def test_packing_gives_offsets_positions_and_advantages(page):
    buffer = page.new_buffer(2, seed=0)
    for version in range(5):
        add(page, buffer, version, rewards=[version + 3, version, version])
    batch = buffer.sample_padded_episodes(2)
    tokens, cu_seqlens, positions = page.pack(batch.action)
    assert tokens.tolist() == [11, 12, 13, 21, 31, 32] * 2
    assert (cu_seqlens.tolist(), cu_seqlens.dtype) == ([0, 3, 4, 6, 9, 10, 12], np.int32)
    assert positions.tolist() == [0, 1, 2, 0, 0, 1] * 2
    by_token = page.advantages(batch).ravel()[batch.action.row_index]
    np.testing.assert_allclose(by_token, ([2**0.5] * 3 + [-(0.5**0.5)] * 3) * 2, rtol=1e-6)
