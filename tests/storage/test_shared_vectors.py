"""A vector of a few hundred bytes is stored once, but is neither compressed nor left in a file."""

import os

import numpy as np
import pytest

import relive
from relive._core import stacks
from support.helpers import assert_same

STEPS, CAPACITY = 130, 50


def observations(with_pixels):
    rng = np.random.default_rng(0)
    state = {"state": rng.random((STEPS + 1, 105), np.float32)}
    return (
        state | {"pixels": rng.integers(4, size=(STEPS + 1, 1100), dtype="u1")}
        if with_pixels
        else state
    )


def wrapped(with_pixels=True, **options):
    buffer, states = relive.Buffer(CAPACITY, seed=0, **options), observations(with_pixels)
    obs, next_obs = ({key: rows[at] for key, rows in states.items()} for at in np.s_[:-1, 1:])
    at = np.arange(STEPS)
    buffer.extend(obs, at, at, next_obs, at % 17 == 16, at < 0)
    return buffer


def everything(buffer):
    return buffer.get(buffer.ids(), n_step=3, gamma=0.5), buffer.sample(40)


def test_its_draws_are_the_steps_that_were_added():
    buffer, states = wrapped(), observations(True)["state"]
    for n_step in (1, 3):
        batch = buffer.sample(100, n_step=n_step, gamma=0.5)
        assert_same(batch.obs["state"], states[batch.id])
        assert_same(batch.next_obs["state"], states[batch.id + batch.steps])


def test_a_step_of_ant_takes_little_more_than_one_observation():
    buffer, states = relive.Buffer(20_000), np.random.default_rng(0).random((30_001, 105), "f")
    at = np.arange(30_000)
    buffer.extend(states[:-1], states[1:, :8], at, states[1:], at < 0, at % 1000 == 999)
    in_two_arrays = (2 * 105 + 8 + 3) * 4
    assert buffer.nbytes / len(buffer) < 0.65 * in_two_arrays


def test_it_is_not_compressed():
    with pytest.warns(relive.ReliveWarning, match="compress=True has no effect"):
        wrapped(with_pixels=False, compress=True)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("compress", [False, True])
def test_a_checkpoint_that_has_it_twice_loads(incremental, compress, tmp_path, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setattr(stacks, "SHARED_LEAF", 1024)
        wrapped().save(path := tmp_path / "a", incremental=incremental)
    loaded = relive.Buffer.load(path, compress=compress)
    loaded.save(path, incremental=incremental)
    for buffer in (loaded, relive.Buffer.load(path), relive.Buffer.load(path, compress=False)):
        assert_same(everything(buffer), everything(wrapped()))


@pytest.mark.parametrize("with_pixels", [False, True])
def test_it_is_read_into_memory_from_a_file_that_is_opened_in_place(with_pixels, tmp_path):
    wrapped(with_pixels).save(path := tmp_path / "a")
    with relive.Buffer.load(path, in_place=True) as buffer:
        buffer.save(tmp_path / "b")
        for same in (buffer, relive.Buffer.load(tmp_path / "b")):
            assert_same(everything(same), everything(wrapped(with_pixels)))
        os.truncate(path, 0)
        batch = buffer.sample(9, fields=["obs/state"])
        assert_same(batch.obs["state"], observations(False)["state"][batch.id])
