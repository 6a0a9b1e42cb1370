"""Leaves' paths in `fields=`, and the padding id in `get`, under each view."""

import numpy as np
import pytest

import relive
from support.devices import DEVICE, on_host
from support.goals import reached, sparse, walk
from support.helpers import assert_same
from support.trails import Trails, nested_fields

HINDSIGHT = relive.Hindsight(sparse, strategy="final", ratio=1, terminated_fn=reached)


def walks(**options):
    buffer = relive.Buffer(7, seed=0, **options)
    for start in (0, 10, 20):
        walk(buffer, start)
    return buffer


@pytest.mark.parametrize(
    "read",
    [
        lambda buffer, **o: buffer.get(buffer.ids(), n_step=3, gamma=0.5, **o),
        lambda buffer, **o: buffer.get_episode(80, reward_transform=np.sqrt, **o),
        lambda buffer, **o: buffer.get_sequences(buffer.ids(), 4, burn_in=1, **o),
        lambda buffer, **o: buffer.get_sequences(buffer.ids(), 4, align="arrival", **o),
    ],
    ids=["windows", "episode", "sequences", "arrival"],
)
def test_a_path_fetches_its_leaves_alone(read):
    buffer = Trails(relive.Buffer(60), nested_fields).buffer
    whole = read(buffer)
    batch = read(buffer, fields=["obs/state", "cost"])
    assert_same((batch.obs, batch.cost), ({"state": whole.obs["state"]}, whole.cost))
    assert not {"action", "next_obs", "next_mask"} & batch.keys()
    assert_same(read(buffer, fields="obs/arm").obs, {"arm": whole.obs["arm"]})
    assert_same(read(buffer, fields=["obs/arm/0", "obs"]).obs, whole.obs)
    arm = read(buffer, fields=["obs/arm/1/grip"]).obs["arm"]
    assert_same(arm[1], whole.obs["arm"][1])  # a tuple's member keeps its place
    if "next_obs" in whole:
        batch = read(buffer, fields=["next_obs/state"])
        assert_same(batch.next_obs, {"state": whole.next_obs["state"]})
        assert "obs" not in batch
    else:
        with pytest.raises(ValueError, match="arrival rows have no 'next_obs'"):
            read(buffer, fields=["next_obs/state"])


def test_a_batch_with_part_of_a_tuple_converts_and_mixes():
    buffer = Trails(relive.Buffer(60, seed=0), nested_fields).buffer
    mixed = relive.Mixture({"all": (buffer, 1), "one": (buffer.select([80]), 1)}, seed=0)
    batch = mixed.sample(9, fields=["obs/arm/1"])
    for one in (batch[1:], batch.to_torch(), batch.to_jax()):
        assert one.obs["arm"][1]["grip"].tolist() == one.reward.tolist()


@pytest.mark.parametrize("name", ["obs", "next_obs"])
@pytest.mark.parametrize("leaf", ["achieved_goal", "desired_goal"])
def test_hindsight_needs_no_leaf_to_be_fetched(name, leaf):
    buffer = walks()
    for id in (3, 6):  # goal 1 is reached early, and then again
        for at, to in ((0, 1), (1, 2), (2, 1)):
            obs, next_obs = ({"achieved_goal": [x + id], "desired_goal": [9]} for x in (at, to))
            buffer.add(obs, 0, -1, next_obs, False, at == 2, cost=0.25)
    options = {"n_step": 3, "gamma": 0.5, "hindsight": HINDSIGHT}
    whole = buffer.get(buffer.ids(), **options)
    batch = buffer.get(buffer.ids(), **options, fields=[f"{name}/{leaf}"])
    assert whole.steps[1] == 1
    assert_same((batch[name], batch.reward), ({leaf: whole[name][leaf]}, whole.reward))


def assert_blank(nest, key=None):
    if isinstance(nest, dict):
        for name in nest:
            assert_blank(nest[name], name)
    else:
        assert (nest == (-1 if key in ("id", "anchor_id") else 0)).all(), key


@pytest.mark.parametrize("storage", [{}, {"device": DEVICE}, {"sampler": relive.Prioritized()}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_step": 3},
        {"reward_transform": np.exp},
        {"n_step": 500, "reward_transform": np.exp},
        {"hindsight": HINDSIGHT},
        {"hindsight": HINDSIGHT, "n_step": 3, "reward_transform": np.exp},
        {"hindsight": relive.Hindsight(sparse, strategy="final", ratio=1), "n_step": 2},
        {"length": 3, "burn_in": 1},
        {"length": 3, "cross_episodes": True, "n_step": 2, "reward_transform": np.exp},
        {"length": 3, "align": "arrival"},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_padding_id_reads_as_zeros_and_disturbs_no_other_row(options, storage):
    buffer = walks(**storage)
    read = buffer.get_sequences if "length" in options else buffer.get
    batch = read([-1, 3, -1, -1, 7, -1], gamma=0.5, **options)
    assert batch[[1, 4]] == read([3, 7], gamma=0.5, **options)
    for blank in (batch[[0, 2, 3, 5]], read([-1], gamma=0.5, **options)):
        assert_blank(on_host(blank.to_torch()))
