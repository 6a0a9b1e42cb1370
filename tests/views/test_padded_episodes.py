import numpy as np
import pytest

import relive
from support.devices import DEVICE, on_host
from support.goals import sparse, walk
from support.helpers import add_run, assert_frequencies


def of_lengths(*lengths, **options):
    buffer = relive.Buffer(sum(lengths) - 1, seed=0, **options)  # the first is no longer whole
    for length in lengths:
        add_run(buffer, [length] * length, end="terminated")
    return buffer


def test_episodes_are_drawn_alike_and_padded_to_the_longest():
    buffer = of_lengths(9, 1, 2, 5, sampler=relive.Prioritized())
    batch = buffer.sample_padded_episodes(900, replace=True, gamma=1)
    assert_frequencies(lengths := batch.valid.sum(1), {1: 1, 2: 1, 5: 1})
    assert (batch.reward == batch.valid * lengths[:, None]).all()
    assert (batch[:, 1:].id.shape, "probability" in batch) == ((900, 4), False)
    assert buffer.stats().sampled == lengths.sum()


def test_an_episode_longer_than_length_is_named_and_nothing_changes():
    buffer = of_lengths(9, 1, 2, 5)
    with pytest.raises(ValueError, match="episode has 5 steps, which is more than length=4"):
        buffer.sample_padded_episodes(3, length=4)
    with pytest.raises(relive.NotEnoughData, match="4 distinct episodes: the buffer holds 3"):
        buffer.sample_padded_episodes(4)
    with pytest.raises(ValueError, match="past the limit of 16 GiB"):
        buffer.sample_padded_episodes(10**5, length=10**5, replace=True)
    assert buffer.stats().sampled == 0
    assert buffer.sample(9) == of_lengths(9, 1, 2, 5).sample(9)


@pytest.mark.parametrize("options", [{}, {"device": DEVICE}], ids=["host", "device"])
def test_hindsight_relabels_the_steps_and_leaves_the_padding(options):
    buffer = walk(walk(relive.Buffer(9, seed=0, **options)), start=20)
    hindsight = relive.Hindsight(sparse, strategy="final", ratio=1)
    batch = on_host(buffer.sample_padded_episodes(2, length=4, hindsight=hindsight).to_torch())
    assert sorted(batch["obs"]["desired_goal"][..., 0].tolist()) == [[3, 3, 3, 0], [23, 23, 23, 0]]
    assert batch["reward"].tolist() == [[-1, -1, 0, 0]] * 2
    assert batch["relabelled"].tolist() == [[1, 1, 1, 0]] * 2


@pytest.mark.parametrize("options", [{}, {"device": DEVICE}], ids=["host", "device"])
def test_a_mixture_pads_its_members_to_one_length(options):
    short, long = of_lengths(9, 2, 2, **options), of_lengths(9, 3, 3, **options)
    mixed = relive.Mixture({"short": (short, 1), "long": (long, 1)}, seed=0)
    batch = on_host(mixed.sample_padded_episodes(4, gamma=1).to_torch())
    assert (batch["valid"].sum(1) == 2 + batch["source"]).all()
    assert ((batch["id"] == -1) == ~batch["valid"]).all()
    assert ((batch["local_id"] == -1) == ~batch["valid"]).all()
    assert mixed.update(batch["id"], reward=np.zeros((4, 3))) == 10
    with pytest.raises(ValueError, match="more than length=2"):
        mixed.sample_padded_episodes(4, length=2)
    assert short.stats().sampled == 4
