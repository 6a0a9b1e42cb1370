import numpy as np
import pytest
import torch

import relive
from support.helpers import add_run, assert_frequencies, filled


def two_episodes(lengths=(2, 5), capacity=20, **options):
    buffer = relive.Buffer(capacity, seed=0, **options)
    for length in lengths:
        add_run(buffer, [1] * length, start=1, end="terminated")
    return buffer


def by_anchor(batch, anchor):
    return batch[batch.anchor_id == anchor][0]


def test_a_short_episode_is_padded_and_masked():
    buffer = two_episodes()
    assert buffer.sample_sequences(4, 3).obs.shape == (4, 3)
    row = by_anchor(buffer.sample_sequences(99, 3, gamma=0.5), 0)
    assert row.valid.tolist() == [True, True, False]
    assert row.obs.tolist() == [1, 2, 0]
    assert row.id.tolist() == [0, 1, -1]
    assert row.discount.tolist() == [0.5, 0, 0]
    assert (row.is_first.tolist(), row.is_last.tolist()) == ([1, 0, 0], [0, 1, 0])
    assert np.array([4, 2, 0])[row.valid].mean() == 3


def test_anchors_are_uniform_over_steps_and_first_steps_fall_in_fewer_windows():
    batch = two_episodes().sample_sequences(7000, 3)
    assert_frequencies(batch.anchor_id, dict.fromkeys(range(7), 1))
    _, one_of_each = np.unique(batch.anchor_id, return_index=True)
    windows = batch[one_of_each]
    assert np.bincount(windows.id[windows.valid]).tolist() == [1, 2, 1, 2, 3, 3, 3]


def test_without_padding_only_full_windows_are_drawn():
    batch = two_episodes().sample_sequences(3000, 2, burn_in=1, pad=False)
    assert_frequencies(batch.anchor_id, dict.fromkeys([3, 4, 5], 1))
    assert np.bincount(np.unique(batch.id, axis=0).ravel()).tolist() == [0, 0, 1, 2, 3, 2, 1]


def test_full_windows_after_the_first_eviction():
    batch = two_episodes((4, 4), capacity=6).sample_sequences(1000, 3, pad=False)
    assert_frequencies(batch.anchor_id, {4: 1, 5: 1})


def test_crossing_episodes_flags_each_first_step():
    row = by_anchor(two_episodes().sample_sequences(99, 3, burn_in=2, cross_episodes=True), 1)
    assert row.id.tolist() == [-1, 0, 1, 2, 3]
    assert row.is_first.tolist() == [0, 1, 0, 1, 0]


SAMPLERS = [
    relive.Uniform(),
    relive.Uniform(False),
    relive.Prioritized(),
    relive.PerEpisode(1),
    relive.RankPrioritized(),
    relive.Recent(3),
    relive.Shuffled(),
    relive.Oldest(),
]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_full_window_is_an_error_that_changes_nothing(sampler):
    buffer, twin = (two_episodes((2, 2), sampler=sampler) for _ in range(2))
    with pytest.raises(relive.NotEnoughData, match="full window of 3 steps"):
        buffer.sample_sequences(2, 3, pad=False)
    assert buffer.sample(4) == twin.sample(4)
    assert buffer.stats() == twin.stats()


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("short_episodes", [3, 500])
def test_full_windows_keep_their_distribution_however_rare(sampler, short_episodes):
    lengths = [2] * 20 + [3, 4] + [2] * short_episodes
    buffer = two_episodes(lengths, capacity=sum(lengths) - 31, sampler=sampler)
    expected = {40: 2 if isinstance(sampler, relive.PerEpisode) else 1, 43: 1, 44: 1}
    if isinstance(sampler, relive.Prioritized):
        buffer.update_priorities([40, 43, 44], np.array([1, 2, 3]) ** (1 / sampler.alpha))
        expected = {40: 1, 43: 2, 44: 3}
    if isinstance(sampler, relive.RankPrioritized):
        ranks = {id: buffer.stats().added - id for id in expected}  # all tie, so the newest leads
        expected = {id: rank**-sampler.alpha for id, rank in ranks.items()}
    if isinstance(sampler, relive.Recent):
        expected = {id: 2 ** (id / 3) for id in expected}
    if isinstance(sampler, relive.Oldest):
        expected = {40: 1, 43: 1}
    anchors = [buffer.sample_sequences(2, 3, pad=False).anchor_id for _ in range(1500)]
    assert_frequencies(anchors, expected)


def test_recurrent_state_is_written_back():
    buffer = relive.Buffer(4, seed=0)
    add_run(buffer, [1] * 4, state=(np.zeros(2, np.float32), 0))
    batch = buffer.sample_sequences(50, 3, burn_in=1).to_torch()
    add_run(buffer, [1], start=4, state=(np.zeros(2, np.float32), 0))
    hidden = batch.obs[..., None].expand(-1, -1, 2) * torch.ones(2, requires_grad=True)
    assert buffer.update(batch.id, state=(hidden, batch.id)) == (batch.id > 0).sum()
    assert buffer.stats().stale_updates == (batch.id == 0).sum()
    stored = buffer.get(buffer.ids()).state
    assert stored[0][:, 1].tolist() == stored[1].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("message", "ids", "values"),
    [
        ("obs: update can rewrite only action, reward, tag", [0], {"obs": [9.0]}),
        ("reward: expected finite", [0, 1], {"tag": [9, 9], "reward": [9, np.nan]}),
        ("tag: expected shape", [0, 1], {"reward": [9, 9], "tag": [9]}),
        ("id 2 was never issued", [0, 2], {"reward": [9, 9]}),
    ],
)
def test_a_refused_update_changes_nothing(message, ids, values):
    buffer = relive.Buffer(4)
    add_run(buffer, [1, 1], tag=0)
    before = buffer.get([0, 1])
    with pytest.raises(ValueError, match=message):
        buffer.update(ids, **values)
    assert buffer.get([0, 1]) == before


def test_sequence_priority():
    errors = torch.tensor([[4, -2, np.nan], [1, 1, 1]], requires_grad=True)
    priorities = relive.sequence_priority(errors, [[1, 1, 0], [0, 0, 0]])
    assert priorities.tolist() == pytest.approx([0.9 * 4 + 0.1 * 3, 0])
    with pytest.raises(ValueError, match=r"must both have shape .* \(2, 3\) and \(2, 4\)"):
        relive.sequence_priority(errors, np.ones((2, 4), bool))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length must be at least 1"),
        ({"length": 2**40}, "length must be at most"),
        ({"length": 2, "burn_in": -1}, "burn_in must be at least 0"),
        ({"length": 2**27}, "a batch of 134217728000 steps .* is past the limit"),
    ],
)
def test_absurd_sequences_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        filled(3).sample_sequences(1000, **options)


def test_sequences_from_thousands_of_ragged_streams():
    streams, rng = 3000, np.random.default_rng(0)
    buffer, clocks = relive.Buffer(20_000, seed=0), np.zeros(streams, np.int64)
    pace = rng.random(streams)
    for _ in range(50):
        active = np.flatnonzero(rng.random(streams) < pace)
        obs, never = active * 1000 + clocks[active], np.zeros(len(active), bool)
        buffer.add_batch(obs, obs, never, obs + 1, never, never, streams=active)
        clocks[active] += 1
    batch = buffer.sample_sequences(2000, 5, burn_in=3)
    wanted = batch.obs[:, 3:4] + np.arange(-3, 5)
    assert (batch.valid == np.isin(wanted, buffer.get(buffer.ids()).obs)).all()
    assert (batch.obs == wanted * batch.valid).all()


def test_a_second_index_cuts_in_time():
    batch = two_episodes().sample_sequences(4, 3, burn_in=2)
    assert (batch[:3, 2:].obs.shape, batch[:3, 2:].anchor_id.shape) == ((3, 3), (3,))
    with pytest.raises(IndexError, match="index its arrays"):
        batch[batch.valid]
