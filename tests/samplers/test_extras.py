"""Extras that a mixture's members don't share, that one number fills, or that are rewritten."""

import gymnasium as gym
import numpy as np
import pytest

import relive
from relive.integrations.gymnasium import record
from support.drawing import STEP_VIEWS, add_steps, draw, episodic
from support.helpers import assert_same, varying_buffer


def with_extras(device=None, **extras):
    buffer = episodic(0, 12, device=device)
    add_steps(buffer, 20, **extras)
    return buffer


@pytest.mark.parametrize("view", ["plain", "n-step", "sequences", "offsets"])
def test_a_mixture_draws_from_members_with_different_extras_if_they_are_left_out(view):
    a, b = with_extras(task=1, cost=0.5, only_a=1), with_extras(task=2, cost=np.zeros((20, 3)))
    mixture, options = relive.Mixture({"a": (a, 1), "b": (b, 1)}, seed=0), STEP_VIEWS[view]
    assert list(mixture.schema.extras) == ["task"]
    for fields, cause in (None, "cost"), (["obs", "action", "only_a"], "only_a"):
        with pytest.raises(relive.SchemaError, match=f"{cause}: members 'a' and 'b'.*fields="):
            draw(mixture, 8, options | {"fields": fields})
    assert a.stats().sampled == b.stats().sampled == 0
    batch = draw(mixture, 8, options | {"fields": ["obs", "action", "task"]})
    assert (batch.task.reshape(8, -1).max(1) == batch.source + 1).all()
    assert len(mixture.sample_episodes(2, fields=["task"])) == 2
    with pytest.raises(relive.SchemaError, match="only_a"):
        mixture.update(batch.id, only_a=5)
    assert set(a.column("only_a")) == {1}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("one", [int, np.int64, np.array])
def test_one_number_serves_all_rows_of_a_scalar_extra(device, one):
    buffer = with_extras(device, version=one(1), done=False)
    add_steps(buffer, 2, version=one(2), done=True)
    obs, never = np.float32([1, 2, 3]), np.zeros(3, bool)
    ids = buffer.extend(obs, [0, 0, 0], obs, obs + 1, never, never, version=one(3), done=False)
    assert buffer.update([[ids[0], -1], [0, 13]], version=one(4)) == 2
    assert buffer.column("version").tolist() == [4] + [1] * 6 + [2, 2, 4, 3, 3]
    assert buffer.column("done").tolist() == [False] * 7 + [True] * 2 + [False] * 3


def test_one_number_serves_nothing_else():
    buffer = with_extras(version=1, state=np.zeros((20, 2)))
    before = buffer.get(buffer.ids())
    for name, value in ("state", 1.0), ("reward", 1.0), ("action", 1), ("version", 0.5):
        with pytest.raises(relive.SchemaError, match=name):
            buffer.update([10, 11], **{name: value})
    with pytest.raises(relive.SchemaError, match="state"):
        add_steps(buffer, 2, version=1, state=0.0)
    assert_same(buffer.get(buffer.ids()), before)


@pytest.mark.parametrize("one", [int, np.array])
def test_a_vector_envs_recorder_takes_one_number_also_while_some_envs_reset(one):
    buffer = relive.Buffer(500)
    envs = record(gym.make_vec("CartPole-v1", 3, vectorization_mode="sync"), buffer)
    envs.reset(seed=0)
    expected = []
    for t in range(30):
        envs.attach(version=one(t))
        envs.step(np.array([0, 1, t % 2]))
        expected += [t] * (len(buffer) - len(expected))
    assert len(buffer) < 90
    assert buffer.column("version").tolist() == expected


def test_ragged_fields_and_text_are_rewritten_with_any_size(tmp_path):
    buffer, rng = varying_buffer(), np.random.default_rng(0)
    steps = buffer.get(buffer.ids())
    expected = {
        id: (tokens.tolist(), note)
        for id, tokens, note in zip(steps.id.tolist(), steps.action, steps.note, strict=True)
    }
    for round in range(60):
        ids = rng.integers(buffer.ids()[0] - 2, buffer.ids()[-1] + 1, 4).tolist()
        tokens = [rng.integers(99, size=rng.choice([0, 1, 3, 3000]), dtype=np.int16) for _ in ids]
        notes = ["é\0" * rng.integers(4) for _ in ids]
        buffer.update(ids, action=tokens, note=notes)
        expected |= {id: (a.tolist(), b) for id, a, b in zip(ids, tokens, notes, strict=True)}
        if round % 2:
            obs = {"points": np.zeros((round % 3, 2), np.float32), "mission": str(round)}
            expected[buffer.add(obs, [round], 0, obs, True, False, note="new")] = [round], "new"
        if round % 20 == 19:
            buffer.save(tmp_path / "folder", incremental=True)
            assert relive.Buffer.load(tmp_path / "folder").get(buffer.ids()) == (
                buffer.get(buffer.ids())
            )
        stored = zip(buffer.column("action"), buffer.column("note"), strict=True)
        assert [(a.tolist(), b) for a, b in stored] == [expected[id] for id in buffer.ids()]


def test_rewriting_a_ragged_field_again_and_again_takes_bounded_memory():
    buffer, tokens = varying_buffer(), [np.zeros(50_000, np.int16)]
    for _ in range(400):
        buffer.update([18], action=tokens)
    assert buffer.nbytes < 400 * 100_000 / 4


def test_a_ragged_update_takes_a_batchs_own_rows_and_refuses_bad_ones():
    buffer = varying_buffer()
    before = buffer.get([10, 11])
    for values in {"action": [[1]]}, {"action": [[1], [0.5]]}, {"note": ["a", 3]}, {"note": "ab"}:
        with pytest.raises(relive.SchemaError, match=next(iter(values))):
            buffer.update([10, 11], reward=[0, 0], **values)
    assert buffer.get([10, 11]) == before
    mixture = relive.Mixture({"a": (buffer, 1), "b": (varying_buffer(), 1)}, seed=0)
    batch = mixture.sample(2)
    assert mixture.update(batch.id, action=before.action, note=before.note) == 2
    row = batch.source.argmin()
    assert_same(buffer.get(batch.local_id[row]).action[0], before.action[row])
