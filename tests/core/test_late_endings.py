"""`update` of flags and actions. The state machine also calls it at random."""

import copy
import multiprocessing

import numpy as np
import pytest
import torch

import relive
from support.goals import relabel, walk
from support.helpers import add_run
from support.systems import needs_sharing


def open_game(**options):
    """Ids 3 to 5 are an open episode, in a ring that has wrapped."""
    buffer = relive.Buffer(5, seed=0, **options)
    add_run(buffer, [0] * 3, end="truncated")
    add_run(buffer, [1] * 3, start=10)
    return buffer


def test_it_shows_in_windows_episodes_and_checkpoints():
    buffer = open_game()
    assert buffer.update(5, reward=-4, terminated=True) == 1
    for one in (copy.copy(buffer), buffer):
        add_run(one, [9], start=13)  # from the last observation, and yet a new episode
        batch = one.get([3, 5], n_step=9, gamma=0.5)
        assert (batch.reward.tolist(), batch.discount.tolist()) == ([0.5, -4], [0, 0])
        assert one.episodes().total_reward.tolist() == [-2]
        assert (one.stats().episodes, one.stats().breaks) == (2, 0)


def test_a_truncation_can_become_a_termination_too():
    buffer = open_game()
    buffer.update(torch.tensor([[2], [4]]), terminated=torch.tensor([1.0, 0.0]))
    batch = buffer.get([2, 4], gamma=1)
    assert (batch.discount.tolist(), batch.truncated.tolist()) == ([0, 1], [True, False])
    assert buffer.stats().episodes == 1


@pytest.mark.parametrize("check_continuity", [True, False], ids=["resumed", "cut"])
def test_an_episode_that_was_open_in_a_checkpoint_becomes_whole(check_continuity):
    loaded = copy.copy(open_game(check_continuity=check_continuity))
    assert loaded.num_episodes == 0
    loaded.update([5, 5], terminated=True)
    assert loaded.num_episodes == copy.copy(loaded).num_episodes == 1


def test_it_shows_in_hindsight():
    buffer = walk(relive.Buffer(9, seed=0), end=(False, False))
    buffer.update(2, terminated=True)
    walk(buffer, start=3)
    batch = relabel(buffer, 1, n_step=9, strategy="final")
    assert (batch.obs["desired_goal"] == 3).all()
    assert not batch.discount.any()


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_only_the_newest_step_s_flag_ends_the_episode(flag):
    buffer = open_game()
    buffer.update(4, **{flag: True})
    buffer.update(5, **{flag: False})
    assert buffer.num_episodes == 0
    buffer.update(5, **{flag: True})
    assert buffer.episodes().length.tolist() == [3]


def test_an_episode_that_loses_its_last_flag_is_truncated():
    buffer = open_game()
    buffer.update(5, terminated=True)
    for flag in ("terminated", "truncated"):
        buffer.update(5, **{flag: False})
        batch = buffer.get(5, gamma=0.5)
        assert (batch.terminated, batch.truncated, batch.discount) == (False, True, 0.5)
    add_run(buffer, [9], start=13)
    assert buffer.episodes().length.tolist() == [3]


def test_an_action_can_be_rewritten_and_an_observation_cannot():
    buffer = open_game()
    assert buffer.update([0, 4, -1], action=[7, 8, 9]) == 1
    assert buffer.get(3, offsets={"action": range(3)}).action.tolist() == [[0, 8, 0]]
    with pytest.raises(relive.SchemaError, match="action: "):
        buffer.update(4, action=0.5)
    with pytest.raises(relive.SchemaError, match="obs: update can rewrite only action, reward"):
        buffer.update(4, obs=0.0)


def end_the_game(buffer):
    buffer.update(5, terminated=True)


@needs_sharing
def test_another_process_can_end_an_episode():
    with open_game(shared=True) as buffer:
        process = multiprocessing.get_context("fork").Process(target=end_the_game, args=[buffer])
        process.start()
        process.join()
        add_run(buffer, [9], start=13)
        assert buffer.get(5, n_step=2, gamma=1).discount.tolist() == [0]
        assert buffer.num_episodes == 1


@pytest.mark.parametrize(
    ("cause", "ids", "flags"),
    [
        (r"terminated: expected one flag, or the shape \(2,\), got \(3,\)", [5, 2], [1, 1, 1]),
        ("terminated: expected 0 or 1", [5, 2], 2),
        ("id 6 was never issued", [5, 6], True),
    ],
)
def test_a_refusal_changes_nothing(cause, ids, flags):
    buffer = open_game()
    buffer.update(2, terminated=True)
    before = buffer.get(buffer.ids()), buffer.stats()
    with pytest.raises(ValueError, match=cause):
        buffer.update(ids, action=[7, 7], reward=[7, 7], terminated=flags)
    assert (buffer.get(buffer.ids()), buffer.stats()) == before


def test_the_last_duplicate_wins_and_evicted_ids_are_skipped():
    buffer = open_game()
    assert buffer.update([0, -1, 5, 5], terminated=[True, True, True, False]) == 2
    assert (buffer.num_episodes, buffer.stats().stale_updates) == (0, 1)


def test_a_mixture_refuses_before_any_member_changes():
    members = open_game(), open_game()
    mixed = relive.Mixture({"a": (members[0], 1), "b": (members[1], 1)}, seed=0)
    batch = mixed.sample(200)
    ids = {(s, own): id for s, own, id in np.c_[batch.source, batch.local_id, batch.id].tolist()}
    with pytest.raises(ValueError, match="never issued"):
        mixed.update([ids[0, 5], 2 * ids[1, 5] - ids[1, 4]], terminated=True)
    assert members[0].num_episodes == 0
    assert mixed.update([ids[0, 5], ids[1, 5]], terminated=True) == 2
    assert [member.num_episodes for member in members] == [1, 1]
