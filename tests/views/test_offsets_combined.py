"""`offsets=` on every source and storage, and what can be done with such a batch."""

import copy
from contextlib import closing

import jax
import numpy as np
import pytest
import torch

import relive
from support.devices import DEVICE, on_host
from support.helpers import assert_same
from support.systems import needs_sharing
from support.trails import Trails, nested_fields

HISTORY, CHUNK = [-3, -1, 0, 2], range(-1, 5)
OFFSETS = {"obs": HISTORY, "action": CHUNK}


def assert_follows(trails, batch):
    """For one-step rows of plain fields, whose reward tells which step each is."""
    batch = on_host(batch) if isinstance(batch.reward, torch.Tensor) else batch
    expected = {
        "obs": trails.shifted(batch["reward"], HISTORY, is_obs=True),
        "next_obs": trails.shifted(batch["reward"] + 1, HISTORY, is_obs=True),
        "action": trails.shifted(batch["reward"], CHUNK),
    }
    for key in expected if "discount" in batch else OFFSETS:
        assert batch[key].tolist() == expected[key][0].tolist()
        assert_same(batch["is_pad"][key], expected[key][1])


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": relive.Prioritized()},
        {"sampler": relive.RankPrioritized()},
        {"sampler": relive.Recent(20)},
        {"sampler": relive.Shuffled()},
        {"sampler": relive.PerEpisode(4)},
        {"sampler": relive.Oldest(), "max_uses": 3},
        {"check_continuity": False},
        {"device": DEVICE},
        pytest.param({"shared": True}, marks=needs_sharing),
    ],
    ids=str,
)
def test_buffers_of_every_kind(options):
    with relive.Buffer(60, seed=0, **options) as buffer:
        trails = Trails(buffer)
        assert_follows(trails, buffer.sample(40, offsets=OFFSETS))
        assert_follows(trails, buffer.sample(40, offsets=OFFSETS, gamma=0.5))


def test_checkpoints(tmp_path):
    trails = Trails(relive.Buffer(60, seed=0))
    trails.buffer.save(tmp_path / "file")
    trails.buffer.save(tmp_path / "folder", incremental=True)
    for loaded in map(relive.Buffer.load, tmp_path.iterdir()):
        assert_follows(trails, loaded.get(loaded.ids(), offsets=OFFSETS, gamma=0.5))
        assert_same(loaded.locate(loaded.ids()), trails.buffer.locate(loaded.ids()))


def test_sources_of_every_kind():
    trails = Trails(buffer := relive.Buffer(60, seed=0))
    (archive := relive.Archive(60, seed=0)).collect(buffer, allow_missed=True)
    some, ruled = buffer.select(buffer.ids()[::7]), buffer.draw_by(lambda n, rng: np.full(n, 70))
    members = {"buffer": (buffer, 2), "archive": (archive, 1), "some": (some, 1)}
    for source in (archive, some, ruled, relive.Mixture(members, seed=0)):
        assert_follows(trails, source.sample(99, offsets=OFFSETS, gamma=0.5))
        with source.batches(9, offsets=OFFSETS, device="cpu") as batches:
            assert_follows(trails, next(batches))
    for batch in buffer.epoch(16, seed=0, offsets=OFFSETS):
        assert_follows(trails, batch)


def test_a_piece_of_an_archive_is_an_episode():
    buffer, t = relive.Buffer(9), np.arange(6)
    buffer.extend(t, t, t, t + 1, t == 5, t < 0)
    (archive := relive.Archive(9, piece=3, seed=0)).collect(buffer)
    chunks = archive.sample(99, offsets={"action": [-9, 9]}).action
    assert np.unique(chunks, axis=0).tolist() == [[0, 2], [3, 5]]


def test_offsets_may_vary_between_batches():
    horizons, buffer = iter([1, 4]), Trails(relive.Buffer(60)).buffer
    batches = buffer.batches(5, prefetch=0, offsets=lambda: {"action": range(next(horizons))})
    with closing(batches):
        assert [next(batches).action.shape for _ in range(2)] == [(5, 1), (5, 4)]
    with pytest.raises(TypeError, match="offsets"):
        buffer.batches(5, length=3, offsets=OFFSETS)


def stacked_fields(place):
    frames = np.maximum(np.arange(place - 2, place + 1), place // 100 * 100)
    return {"obs": {"pixels": np.int16(frames[:, None] + np.zeros(300)), "at": place}, "action": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"frame_stack": {"pixels": 3}},
        {"compress": True},
        {"frame_stack": {"pixels": 3}, "compress": True},
        {"device": DEVICE},
    ],
    ids=str,
)
def test_frames_read_as_plain_arrays_do(options):
    plain, framed = (Trails(relive.Buffer(60, **o), stacked_fields).buffer for o in ({}, options))
    for buffer in (plain, framed):
        for ends in ((True, False), (False, True)):
            buffer.add(stacked_fields(5001)["obs"], 0, 0, stacked_fields(5002)["obs"], 0, 0)
            buffer.add(stacked_fields(5002)["obs"], 0, 0, None, *ends)
    ids = np.r_[plain.ids(), -1]
    for read in ({"offsets": {"obs": HISTORY}}, {"offsets": {"obs/pixels": HISTORY}, "gamma": 1}):
        batch = framed.get(ids, **read)
        assert_same(on_host(batch) if "device" in options else batch, plain.get(ids, **read))


def varying_fields(place):
    obs = {"points": np.full((place % 4, 2), place, np.float32), "task": f"é{place}"}
    return {"obs": obs, "action": np.full(place % 3, place), "note": str(place)}


@pytest.mark.parametrize("mixed", [False, True])
def test_ragged_fields_and_text(mixed):
    trails = Trails(relive.Buffer(60, ragged=["obs/points", "action"], seed=0), varying_fields)
    source = trails.buffer
    if mixed:
        source = relive.Mixture({"a": (source, 1), "b": (copy.copy(source), 1)}, seed=0)
    drawn = source.sample(30, offsets=OFFSETS | {"note": CHUNK}, gamma=0.5)
    for batch in (drawn, drawn[3:9], drawn[drawn.reward % 2 == 0]):
        assert batch.action.shape[:2] == batch.note.shape == (batch.size, 6)
        for name, later in (("obs", 0), ("next_obs", 1)):
            seen = trails.shifted(batch.reward + later, HISTORY, is_obs=True)[0].ravel()
            assert batch[name]["task"].ravel().tolist() == [f"é{place}" for place in seen]
            assert batch[name]["points"].values[:, 0].tolist() == seen.repeat(seen % 4).tolist()
        steps = trails.shifted(batch.reward, CHUNK)[0].ravel()
        assert batch.action.values.tolist() == steps.repeat(steps % 3).tolist()
        assert batch.note.ravel().tolist() == list(map(str, steps))
    grid = trails.buffer.get([[80, -1]] * 3, offsets=OFFSETS)
    assert (grid.action.shape[:3], grid.obs["task"][0, 1].tolist()) == ((3, 2, 6), [""] * 4)
    assert isinstance(drawn.to_torch().action.values, torch.Tensor)


def test_such_a_batch_converts_and_takes_an_index():
    buffer = Trails(relive.Buffer(60, seed=0), nested_fields).buffer
    options = {"offsets": {"obs/state": HISTORY, "action": CHUNK}, "gamma": 0.5}
    batch = buffer.sample(8, **options)
    assert_same(on_host(batch.to_torch()), batch)
    assert_same(batch.to_tensordict()["is_pad", "obs/state"], batch.is_pad["obs/state"])
    masked_sum = jax.jit(lambda b: (b.action * ~b.is_pad["action"]).sum())
    assert masked_sum(batch.to_jax()) == (batch.action * ~batch.is_pad["action"]).sum()
    assert batch[2:5] == buffer.get(batch.id[2:5], **options)
    assert (batch[3].action.shape, batch[3].is_pad["next_obs/state"].shape) == ((6,), (4,))
    assert buffer.get(batch.id.reshape(2, 4), **options)[:, 1] == batch[1::4]
    with pytest.raises(IndexError, match="index its arrays"):
        batch[:, 0]


def test_locate_and_shift_take_tensors():
    buffer = Trails(relive.Buffer(60, seed=0, device=DEVICE)).buffer
    ids = buffer.sample(9).id
    assert_same(buffer.locate(ids), buffer.locate(on_host(ids)))
    assert_same(buffer.shift(ids, torch.arange(9)), buffer.shift(on_host(ids), range(9)))
