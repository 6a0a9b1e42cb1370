"""Fields of varying size. The state machine and the table of combinations have them too."""

import copy
import os

import jax
import numpy as np
import psutil
import pytest
import torch

import relive
from relive import Ragged
from relive.lockstep.torch import LockstepBuffer
from support.goals import sparse
from support.helpers import assert_same, varying_buffer
from support.model import Item, stack

PLACES = pytest.mark.parametrize("place", ["memory", "shared", "scratch_dir"])


def placed(place, folder):
    return {"memory": {}, "shared": {"shared": True}, "scratch_dir": {"scratch_dir": folder}}[place]


def add_clouds(buffer, sizes, streams=4):
    """Each size is that of a `next_obs`, in points of 12 bytes."""
    newest = [np.zeros((0, 3), np.float32)] * streams
    for t, size in enumerate(sizes):
        obs, next_obs = newest[t % streams], np.full((size, 3), t, np.float32)
        buffer.add(obs, 0, 0, next_obs, False, False, stream=t % streams)
        newest[t % streams] = next_obs


def bytes_held(buffer, place):
    """What the system has given, not what the buffer says."""
    if place == "memory":
        return psutil.Process().memory_info().rss
    return sum(
        os.fstat(file).st_blocks * 512 for file in buffer._core.storage.store.files().values()
    )


@pytest.mark.parametrize("pattern", ["steady", "rising", "falling", "one giant"])
def test_memory_follows_the_items_over_ten_turnovers(pattern):
    buffer, rng = relive.Buffer(3000, ragged="obs"), np.random.default_rng(0)
    for turn in range(10):
        scale = {"rising": 1 + turn, "falling": 10 - turn}.get(pattern, 1)
        sizes = rng.integers(25, 75, 3000) * scale
        sizes[1500] *= 1000 if pattern == "one giant" and turn % 3 == 0 else 1
        add_clouds(buffer, sizes)
        assert 12 * sizes.sum() < buffer.nbytes < 1.2 * 12 * sizes.sum() + 3000 * 72


@PLACES
def test_nbytes_is_what_the_system_has_given_and_gets_back(place, tmp_path):
    buffer = relive.Buffer(2000, ragged="obs", **placed(place, tmp_path))
    add_clouds(buffer, [1])
    start = bytes_held(buffer, place)
    for size in (3000, 10, 2000):
        add_clouds(buffer, [size] * 2000)
        assert bytes_held(buffer, place) - start == pytest.approx(buffer.nbytes, abs=6e6)
        assert buffer.nbytes == pytest.approx(2000 * 12 * size, rel=0.05, abs=4e5)
    assert (buffer.get(buffer.ids()[-1]).next_obs.values == 1999).all()
    buffer.clear()
    assert bytes_held(buffer, place) - start < 6e6


def test_a_repeated_text_is_stored_about_once_and_pins_little():
    buffer, text = relive.Buffer(4000, ragged="obs/points"), "pick up the key " * 200
    plain = relive.Buffer(4000, ragged="obs/points")
    for t in range(20_000):
        for target, mission in ((buffer, text + str(t % 16)), (plain, "")):
            obs, next_obs = ({"points": np.full(50, k), "mission": mission} for k in (t, t + 16))
            target.add(obs, 0, 0, next_obs, False, False, stream=t % 16, note=mission[:40])
    assert buffer.nbytes < plain.nbytes + 0.1 * 4000 * len(text)
    assert copy.copy(buffer).nbytes <= 1.1 * buffer.nbytes


@pytest.mark.parametrize(
    "rows",
    [
        [[[1, 2]], [], [[3, 4], [5, 6]]],
        (torch.tensor([[1.0, 2]]), torch.empty(0, 2), np.int8([[3, 4], [5, 6]])),
        [jax.numpy.array([[1.0, 2]]), np.empty((0, 2)), np.float64([[3, 5], [4, 6]]).T],
        Ragged([[1, 2], [3, 4], [5, 6]], [0, 1, 1, 3]),
        Ragged(torch.arange(1.0, 7).view(3, 2), torch.tensor([0, 1, 1, 3], dtype=torch.int32)),
    ],
)
def test_items_come_in_any_container(rows):
    example = Ragged(np.zeros((1, 2), np.float32), [0, 1])
    buffer = relive.Buffer(9, schema=relive.Schema.from_example(example, "", tag=0))
    for texts in (["a", "", "b"], ("a", "", "b"), np.array(["a", "", "b"])):
        ids = buffer.add_batch(rows, texts, [0] * 3, rows, [0] * 3, [0] * 3, tag=[0] * 3)
        batch = buffer.get(ids)
        assert batch.obs == Ragged(np.float32([[1, 2], [3, 4], [5, 6]]), [0, 1, 1, 3])
        assert (batch.action.dtype, batch.action.tolist()) == (object, ["a", "", "b"])


def test_the_first_write_settles_the_schema():
    buffer = relive.Buffer(9, ragged=["obs/#0", "extras/a b"])
    obs = ([[], [[0.5, 1]]], ("x", "y"))
    buffer.extend(
        obs, Ragged([7], [0, 0, 1]), [0, 0], obs, [0, 0], [0, 0], **{"a b": np.ones((2, 3))}
    )
    shown = "obs=(float32[*, 2], text), action=int64[*], reward=float32, a b=float64[*]"
    assert repr(buffer.schema) == f"Schema({shown})"
    declared = relive.Buffer(9, schema=relive.Schema.from_example(np.ones((5, 2)), 0), ragged="obs")
    assert repr(declared.schema.fields["next_obs"]) == "float64[*, 2]"


def good_rows():
    obs = {"points": [np.ones((1, 2), np.float32)] * 2, "mission": ["a", "b"]}
    flags = {"terminated": [0, 0], "truncated": [0, 0]}
    return {
        "obs": obs,
        "action": [[1], []],
        "reward": [0, 0],
        "next_obs": obs,
        "note": ["", ""],
    } | flags


@pytest.mark.parametrize(
    ("cause", "name", "value"),
    [
        (r"action: expected shape \(any\), got \(1, 2\)", "action", [[1], np.ones((1, 2), "i2")]),
        (r"action: expected shape \(any\), got \(\)", "action", [1, 2]),
        ("action: expected 2 rows, got 3", "action", [[1]] * 3),
        ("action: expected a list of arrays or a Ragged", "action", 3),
        ("action: expected values that int16 can hold", "action", [[1], np.array([2**20])]),
        ("action: expected offsets that rise from 0 to 2", "action", Ragged([1, 2], [0, 3, 2])),
        ("action: expected offsets that rise from 0 to 2", "action", Ragged([1, 2], [0, 1, 9])),
        ("action: expected offsets that rise from 0 to 2", "action", Ragged([1, 2], [-1, 1, 2])),
        ("action: expected 3 offsets for 2 rows", "action", Ragged([1, 2], [0, 2])),
        ("the offsets of action: expected integers", "action", Ragged([1, 2], [0, 0.5, 2])),
        (
            "action: an item of 268,435,458 bytes",
            "action",
            [[], np.broadcast_to(np.int16(0), 2**27 + 1)],
        ),
        ("note: expected valid Unicode, got a lone surrogate at index 1", "note", ["", "a\ud800"]),
        ("note: expected a string, got b'a'", "note", ["", b"a"]),
        ("note: expected 2 strings, got 'ab'", "note", "ab"),
        ("reward: expected finite values", "reward", [0, np.nan]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_is_named_and_nothing_is_stored(cause, name, value):
    buffer = varying_buffer()
    with pytest.raises(relive.SchemaError, match=cause):
        buffer.add_batch(**good_rows() | {name: value})
    assert buffer.stats() == varying_buffer().stats()
    assert buffer.add_batch(**good_rows()).tolist() == [19, 20]


def add_one(buffer, obs):
    buffer.add({"points": obs}, 0, 0, {"points": obs}, False, False)
    return buffer


def add_rows(buffer, rows):
    buffer.add_batch(rows, [0, 0], [0, 0], rows, [0, 0], [0, 0])


TEXT = relive.Schema.from_example("", 0)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        (
            r"got \(2, 3\)\. If .* ragged=\['obs/points'\]",
            lambda: add_one(add_one(relive.Buffer(9), np.ones((1, 3))), np.ones((2, 3))),
        ),
        (r"ragged=\['obs'\]", lambda: add_rows(relive.Buffer(9), [np.ones(1), np.ones(2)])),
        (
            "'points' is not one of the leaves obs/points, action",
            lambda: add_one(relive.Buffer(9, ragged="points"), [1]),
        ),
        ("needs an axis to vary", lambda: add_one(relive.Buffer(9, ragged="action"), [1])),
        ("an empty list can't settle", lambda: add_one(relive.Buffer(9, ragged="obs/points"), [])),
        (
            "can't have entries of",
            lambda: add_one(relive.Buffer(9, ragged="obs/points"), np.ones((2, 0))),
        ),
        ("obs: its size varies, but device=", lambda: relive.Buffer(9, schema=TEXT, device="cpu")),
        ("obs: its size varies, but a lockstep", lambda: LockstepBuffer(9, 1, TEXT)),
        (
            "obs varies in size, so it has no frames",
            lambda: relive.Buffer(9, schema=TEXT, frame_stack=2),
        ),
        ("note: expected a string", lambda: varying_buffer().update(18, note=7)),
        (
            "must have a fixed shape",
            lambda: varying_buffer().sample(
                1, hindsight=relive.Hindsight(sparse, achieved="points", desired="mission")
            ),
        ),
        ("obs: a TensorDict can't hold", lambda: varying_buffer().sample(1).to_tensordict()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(cause, call):
    with pytest.raises(relive.SchemaError, match=cause):
        call()


def test_a_batch_past_the_limit_is_refused_before_it_is_built():
    buffer = add_one(relive.Buffer(9, ragged="obs/points"), np.zeros(2**24, np.uint8))
    with pytest.raises(ValueError, match="ragged fields is past the limit of 16 GiB"):
        buffer.sample(1025)
    assert buffer.stats().sampled == 0


@pytest.mark.parametrize("convert", [lambda b: b, relive.Batch.to_torch, relive.Batch.to_jax])
def test_a_ragged_in_each_library(convert):
    batch = convert(varying_buffer().get_sequences([12, 13], 3))
    points, kind = batch.obs["points"], type(batch.reward)
    assert points.lengths.tolist() == [[1, 2, 0], [1, 2, 0]]
    assert points.row_index.tolist() == [0, 1, 1, 3, 4, 4]
    assert points[1, 1].tolist() == points[1][1].tolist() == [[107, 107]] * 2
    assert [len(row) for row in batch[:, 1:].obs["points"][0]] == [2, 0]
    assert batch[batch.weight > 0] == batch
    assert batch[0].obs["mission"].tolist() == ["go to \0é", "go to \0é", ""]
    array, mask = points.padded(3, fill=-1)
    assert array[0, :, :, 0].tolist() == [[6, -1, -1], [7, 7, -1], [-1, -1, -1]]
    assert (mask.sum(-1) == points.lengths).all()
    assert {type(x) for x in (array, mask, points.row_index, points[:1].offsets)} == {kind}
    with pytest.raises(ValueError, match="a row has 2 items, which is more than length=1"):
        points.padded(1)
    with pytest.raises(ValueError, match=r"fill must be a value that .*int16 can hold, got 0\.5"):
        batch.action.padded(fill=0.5)


def test_a_ragged_passes_through_jit():
    @jax.jit
    def sums(batch):
        return jax.ops.segment_sum(batch.action.values, batch.action.row_index, batch.size)

    assert sums(varying_buffer().get([7, 8, 9], fields=["action"]).to_jax()).tolist() == [0, 1, 0]


def test_a_mixture_keeps_each_row_s_items():
    members = varying_buffer(), varying_buffer()
    members[1].drop_before(15)
    mixed = relive.Mixture({"a": (members[0], 1), "b": (members[1], 1)}, seed=0)
    batch = mixed.sample(20, n_step=2, gamma=1)
    expected = members[0].get(batch.local_id, n_step=2, gamma=1)
    assert_same(
        {key: batch[key] for key in expected.keys() - {"id"}},
        {key: expected[key] for key in expected.keys() - {"id"}},
    )

    members[1].end_episode()
    episodes = mixed.sample_padded_episodes(4, replace=True)
    expected = members[0].get_sequences(episodes.local_id[:, 0], 4)
    assert {2, 4} >= set(episodes.valid.sum(1).tolist()) >= {4}
    assert_same((episodes.obs, episodes.note), (expected.obs, expected.note))


def test_hindsight_hands_items_to_the_reward_function():
    buffer, rows = relive.Buffer(9, ragged=["obs/trail", "words"], seed=0), []

    def obs(t):
        return {"achieved_goal": [t], "desired_goal": [9], "trail": np.arange(t).view(Item)}

    for t in range(4):
        rows.append(obs(t + 1)["trail"])
        buffer.add(obs(t), 0, 0, obs(t + 1), False, t == 3, words=np.ones(t))
    hindsight = relive.Hindsight(
        lambda achieved, desired, info: info["words"].lengths,
        ratio=1,
        terminated_fn=lambda achieved, desired, info: (achieved == desired)[:, 0],
    )
    batch = buffer.get([0] * 40, n_step=4, gamma=1, hindsight=hindsight)
    assert set(batch.steps) == {1, 2, 3, 4}
    assert (batch.reward == batch.steps * (batch.steps - 1) / 2).all()
    assert batch.next_obs["trail"] == stack([rows[steps - 1] for steps in batch.steps])
    padded = buffer.sample_padded_episodes(1, length=5, hindsight=hindsight)
    assert padded.next_obs["trail"].lengths.tolist() == [[1, 2, 3, 4, 0]]
