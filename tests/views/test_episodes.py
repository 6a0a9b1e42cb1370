import numpy as np
import pytest

import relive
from support.helpers import add_run, assert_frequencies, filled


def episodes(*lengths, capacity=100, **options):
    buffer = relive.Buffer(capacity, seed=0, **options)
    for length in lengths:
        add_run(buffer, range(1, length + 1), end="truncated")
    return buffer


def test_only_ended_and_whole_episodes_count():
    buffer = episodes(4, 2, 3, capacity=9)
    add_run(buffer, [7])
    assert buffer.num_episodes == 2
    assert [column.tolist() for column in buffer.episodes()] == [[4, 6], [2, 3], [3, 6]]
    assert sorted(episode.size for episode in buffer.sample_episodes(2)) == [2, 3]
    assert buffer.get_episode(2).reward.tolist() == [2, 3, 4]
    assert buffer.get_episode(9).reward.tolist() == [7]
    with pytest.raises(KeyError, match="id 0 is not stored"):
        buffer.get_episode(0)
    with pytest.raises(relive.NotEnoughData, match="3 distinct episodes"):
        buffer.sample_episodes(3)


@pytest.mark.parametrize("replace", [False, True])
def test_episodes_are_uniform_whatever_their_length(replace):
    buffer = episodes(*[1, 2, 9] * 60, capacity=300)
    drawn = [e.id[0] for _ in range(300) for e in buffer.sample_episodes(10, replace=replace)]
    assert_frequencies(drawn, dict.fromkeys(buffer.episodes().first_id.tolist(), 1))


def test_per_episode_favours_short_episodes():
    buffer = episodes(3, 2, 5, capacity=9, sampler=relive.PerEpisode(4))
    ids = buffer.sample(8000).id.reshape(-1, 4)
    assert ((ids < 5).all(axis=1) | (ids >= 5).all(axis=1)).all()
    for column in (0, 3):
        assert_frequencies(ids[:, column], {id: 1 / 4 if id < 5 else 1 / 10 for id in range(3, 10)})
    with pytest.raises(ValueError, match="multiple of PerEpisode's steps, 4"):
        buffer.sample(6)


def test_before_any_episode_ends():
    buffer = filled(5, sampler=relive.PerEpisode(1))
    for draw in (lambda: buffer.sample(1), lambda: buffer.sample_episodes(1, replace=True)):
        with pytest.raises(relive.NotEnoughData, match="no episode has ended"):
            draw()
    buffer.end_episode()
    assert buffer.sample_episodes(1)[0].size == 5


def test_absurd_counts_are_refused():
    buffer = filled(100_000)
    buffer.end_episode()
    for count in (10**5, 10**15):
        with pytest.raises(ValueError, match=r"a batch of \d+ steps .*is past the limit"):
            buffer.sample_episodes(count, replace=True)


def test_a_reward_that_arrives_on_the_other_players_turn():
    buffer = relive.Buffer(10)
    x_moved = buffer.add(10, 0, 0, 11, False, False, stream=0)
    buffer.add(20, 0, 0, 21, False, False, stream=1)
    assert buffer.update(x_moved, reward=-1) == 1
    buffer.add(11, 0, 4, 12, True, False, stream=0)
    row = buffer.get(x_moved)[0]
    assert (row.obs, row.reward, row.next_obs) == (10, -1, 11)
    assert buffer.get(x_moved, n_step=2, gamma=0.5).reward[0] == 1
    assert buffer.episodes().total_reward.tolist() == [3]


def test_an_agent_that_leaves_early():
    by_agent, joint = relive.Buffer(10), relive.Buffer(10)
    for t in range(4):
        present = np.array([t < 2, True])
        agents = np.flatnonzero(present)
        obs, done = np.full(len(agents), t), np.array([t == 1, t == 3])[agents]
        by_agent.add_batch(obs, obs, obs, obs + 1, done, obs < 0, streams=agents)
        joint.add(t, t, present * 1.0, t + 1, t == 3, False, present=present)
    assert (len(by_agent), by_agent.episodes().length.tolist()) == (6, [2, 4])
    assert joint.get_episode(0).present[:, 0].tolist() == [1, 1, 0, 0]
    assert joint.episodes().total_reward.tolist() == [[2, 4]]
